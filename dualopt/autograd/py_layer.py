"""`PyLayer`: a function with a gradient of the user's own."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import Mode, apply
from dualopt.eager.leaves import fitting
from dualopt.eager.ops.creation import cast, clone, zeros_like
from dualopt.eager.ops.training import PY_LAYER
from dualopt.eager.origins import attached, changed_error, still_wanted, undifferentiable
from dualopt.eager.regions import Region, Shares, has_gradient
from dualopt.eager.tensor import Tensor, exports, tick
from dualopt.eager.tracking import creating_graph, running_walk, tracked
from dualopt.graph.absent import ZEROS_IF_ABSENT
from dualopt.graph.nests import flatten, mapped, rebuild, tensors_in
from dualopt.kernels.dtypes import FLOATS

_Slot: TypeAlias = Tensor | Sequence[Tensor]
"""An argument or a result that has a gradient: a tensor, or a list of them."""


class PyLayerContext:
    """What `forward` leaves for `backward`. It takes any attribute of yours too."""

    def __init__(self) -> None:
        self._saved: tuple[Any, ...] = ()
        self._non_differentiable: set[Tensor] = set()
        self._materializes = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `saved_tensor`. A change to one before `backward` is an error."""
        self._saved = tensors

    def saved_tensor(self) -> tuple[Any, ...]:
        """Return what `save_for_backward` was given."""
        return self._saved

    def mark_non_differentiable(self, *args: Tensor) -> None:
        """Give these results `stop_gradient=True`. `backward` still has an argument for each."""
        self._non_differentiable.update(args)

    def mark_not_inplace(self, *args: Tensor) -> None:
        """Say that an input which is returned keeps its own gradient. That is always so."""

    @checked
    def set_materialize_grads(self, value: bool) -> None:
        """Choose whether `backward` gets zeros for an unused result, as by default, or None."""
        self._materializes = bool(value)

    @checked
    def set_grad_in_dtype_consistent(self, flag: bool) -> None:
        """Say that each gradient has its tensor's dtype. That is always so."""
        if not flag:
            raise ValueError("a gradient always has its tensor's dtype. Cast it in backward().")


def _is_sequence(item: Any) -> bool:
    return isinstance(item, list | tuple)


def _is_slot(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return bool(item) and all(isinstance(part, Tensor) for part in item)
    return isinstance(item, Tensor)


def _slots(items: Iterable[Any]) -> list[_Slot]:
    """Lists are copied, since their owner may change them."""
    return [x if isinstance(x, Tensor) else list(x) for x in items if _is_slot(x)]


class _Application(Region):
    """One call of a `PyLayer`."""

    def __init__(
        self,
        layer: type["PyLayer"],
        context: PyLayerContext,
        inputs: list[_Slot],
        outputs: list[_Slot],
        *,
        is_opaque: bool,
    ) -> None:
        super().__init__()
        self._layer, self._context, self._is_opaque = layer, context, is_opaque
        self._inputs, self._outputs, self._time = inputs, outputs, tick()
        self._wanted = list(map(has_gradient, tensors_in(inputs)))

    def sources(self) -> list[Tensor]:
        pairs = zip(self._wanted, tensors_in(self._inputs), strict=True)
        return [x for wanted, x in pairs if wanted and not x.stop_gradient]

    def uses(self) -> Sequence[Tensor]:
        return [*self.sources(), *tensors_in(vars(self._context))]

    def _in_graph(self, kept: Any) -> Any:
        """Return something that the context holds, with the gradient that it should have."""
        if not isinstance(kept, Tensor) or not kept.stop_gradient:
            return kept
        if any(kept is x for x in tensors_in(self._inputs)):
            return kept
        for at, output in enumerate(tensors_in(self._outputs)):
            if output is kept and at in self._origins and (origin := self._origins[at]()):
                return attached(kept, origin)
        why = (
            f"{self._layer.__name__}.backward uses a tensor that forward computed, and that is "
            "not a result in use. Save the inputs, and compute it again in backward"
        )
        return undifferentiable(kept, self.sources(), why)

    def _context_for_graph(self) -> PyLayerContext:
        context = copy.copy(self._context)
        for name, value in vars(self._context).items():
            if tensors_in(value):
                setattr(context, name, mapped(self._in_graph, value))
        return context

    def _paired(self, result: Any) -> list[Any]:
        """Return what `backward` gave as one item for each input tensor."""
        name, slots = f"{self._layer.__name__}.backward", self._inputs
        items = list(result) if isinstance(result, list | tuple) else [result]
        is_bare = isinstance(result, list | tuple) and not any(map(_is_sequence, items))
        if is_bare and len(slots) == 1 and _is_sequence(slots[0]):
            items = [items]
        if len(items) != len(slots):
            raise ValueError(
                f"{name} must return {len(slots)} gradient(s), one for each argument of forward "
                f"that is a tensor or a list of them, got {len(items)}"
            )
        found: list[Any] = []
        for slot, item in zip(slots, items, strict=True):
            if isinstance(slot, Tensor):
                found.append(item)
            elif item is None or (isinstance(item, list | tuple) and len(item) == len(slot)):
                found += item or [None] * len(slot)
            else:
                raise ValueError(f"{name} must return a list for a list of {len(slot)} tensors")
        return found

    def _fitted(self, at: int, x: Tensor, share: Any) -> Tensor:
        what = f"{self._layer.__name__}.backward, for input {at}"
        if not isinstance(share, Tensor) or share._dtype not in FLOATS:
            given = share.dtype if isinstance(share, Tensor) else type(share).__name__
            raise TypeError(f"{what}: a gradient is a tensor of floats or None, got {given}")
        try:  # a copy, since the user may hold on to it, and a leaf's gradient is written to
            return fitting(x, clone(share) if share._dtype == x._dtype else cast(share, x._dtype))
        except ValueError as error:
            raise ValueError(f"{what}: {error}") from None

    def _given(self, output: Tensor, seed: Tensor | None, current: Mode) -> Tensor | None:
        """Return a copy of a result's gradient: others may share it, and `backward` may write."""
        if seed is None:
            return zeros_like(output) if self._context._materializes else None
        if not self._context._materializes:
            why = (
                f"{self._layer.__name__}.backward would get None only in some runs, since a branch "
                "or a loop uses the result. Do without set_materialize_grads(False)"
            )
            current.require(seed, why)
        return apply(ZEROS_IF_ABSENT, seed, dtype=seed._dtype)

    def shares(self, seeds: Mapping[int, Tensor], current: Mode) -> Shares:
        name, inputs = self._layer.__name__, tensors_in(self._inputs)
        for tensor in tensors_in(self._context._saved):
            if current.last_write(tensor._memory) > self._time:
                raise changed_error(tensor, name)
        outline = flatten(self._outputs, outputs := list[Tensor]())
        grads = [self._given(y, seeds.get(at), current) for at, y in enumerate(outputs)]
        context, before = (
            self._context_for_graph() if creating_graph() else self._context,
            exports.count,
        )
        found = self._paired(self._layer.backward(context, *rebuild(outline, iter(grads))))
        wanted = still_wanted(self._wanted, inputs, running_walk())
        shares = [
            (x, self._fitted(at, x, share))
            for at, (x, share) in enumerate(zip(inputs, found, strict=True))
            if wanted[at] and share is not None
        ]
        if not (creating_graph() and (self._is_opaque or exports.count != before)):
            return shares
        why = f"{name} takes values out of tensors, as with numpy() or item()"
        causes = [*inputs, *seeds.values()]
        return [(x, undifferentiable(share, [*causes, share], why)) for x, share in shares]


class PyLayer:
    """A function with a gradient of your own: define `forward` and `backward`, and call `apply`.

    A program records the ops of both. So there, they cannot take values out of tensors.

    >>> class RoundThrough(dualopt.autograd.PyLayer):
    ...     @staticmethod
    ...     def forward(ctx, x):
    ...         ctx.save_for_backward(x)
    ...         return x.round()
    ...
    ...     @staticmethod
    ...     def backward(ctx, dy):
    ...         (x,) = ctx.saved_tensor()
    ...         return dualopt.where(x.abs() <= 1, dy, 0)
    >>> x = dualopt.to_tensor([0.3, 1.7], stop_gradient=False)
    >>> RoundThrough.apply(x).sum().backward()
    >>> x.grad.tolist()
    [1.0, 0.0]
    """

    @staticmethod
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        """Return a tensor, or a tuple of results. It runs under `no_grad`."""
        raise NotImplementedError("a PyLayer must define forward(ctx, ...), as a staticmethod")

    @staticmethod
    def backward(ctx: Any, *args: Any) -> Any:
        """Given each result's gradient, return that of each tensor argument, or None for it."""
        raise NotImplementedError("a PyLayer must define backward(ctx, ...), as a staticmethod")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Call `forward`, and have the backward pass call `backward`."""
        arguments = [*args, *kwargs.values()]
        if any(map(has_gradient, tensors_in([x for x in arguments if not _is_slot(x)]))):
            raise TypeError(
                f"{cls.__name__}.apply got a tensor that needs a gradient inside a dict or a mixed "
                "list. Pass it by itself, or in a list of tensors."
            )
        inputs, context, before = _slots(arguments), PyLayerContext(), exports.count
        with tracked(False):
            result = cls.forward(context, *args, **kwargs)
            items = list(result) if isinstance(result, list | tuple) else [result]
            outputs = _slots(items)
            if not outputs or len(tensors_in(outputs)) != len(tensors_in(items)):
                raise TypeError(
                    f"{cls.__name__}.forward must return a tensor, or a tuple whose tensors stand "
                    f"by themselves or in lists, got {type(result).__name__}"
                )
            marked = [apply(PY_LAYER, y, name=cls.__name__) for y in tensors_in(outputs)]
        call = _Application(cls, context, inputs, outputs, is_opaque=exports.count != before)
        for at, y in enumerate(tensors_in(outputs) if call.sources() else ()):
            if y._dtype in FLOATS and y not in context._non_differentiable:
                call.adopt(at, marked[at])
        each = iter(marked)
        return mapped(lambda x: next(each) if isinstance(x, Tensor) else x, result)
