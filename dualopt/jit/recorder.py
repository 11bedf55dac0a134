"""The mode in which a function is captured: it records ops, and all else that a call does."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from dualopt.eager.dispatch import EAGER, apply_write
from dualopt.eager.op import Op
from dualopt.eager.ops.creation import zeros_like
from dualopt.eager.origins import Origin
from dualopt.eager.parameter import Parameter, living_parameters
from dualopt.eager.sparse import Rows, from_rows, rows_of
from dualopt.eager.tensor import Tensor
from dualopt.graph.drafts import Draft
from dualopt.graph.instruction import Instruction
from dualopt.graph.nests import Outline, flatten, rebuild
from dualopt.graph.program import Program
from dualopt.graph.recorder import Recorder
from dualopt.graph.recording import data
from dualopt.graph.variable import Variable
from dualopt.jit.attributes import AttributeLog
from dualopt.jit.clearing import Clearings, has_had_gradient
from dualopt.jit.guards import Guard
from dualopt.jit.values import ValueLog
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Array


@dataclass(frozen=True, eq=False)
class _Effect:
    """A Python call, whose variables are the inputs of its op."""

    function: Callable[..., None]
    outline: Outline
    leaves: list[Any]

    def __call__(self, device: Device, arrays: Sequence[Array]) -> None:
        values = (Tensor(device.copy(array), device) for array in arrays)
        leaves = (next(values) if isinstance(x, Variable) else x for x in self.leaves)
        args, kwargs = rebuild(self.outline, leaves)
        self.function(*args, **kwargs)

    def __str__(self) -> str:
        return self.function.__qualname__


_ON_HOST = Op(
    "on_host",
    forward=lambda device, out, *arrays, effect: effect(device, arrays),
    writes=lambda *inputs, effect: (),
    trains=True,
)


class Capturer(Recorder):
    """Records a function. Gradients that eager code left flow in, and those it leaves flow out.

    Args:
        arguments: The tensor that each argument's variable stands for in this call.
    """

    def __init__(self, arguments: Mapping[Tensor, Tensor]) -> None:
        super().__init__(Program(), Program())
        self._arguments = arguments
        self.attributes, self.values = AttributeLog(), ValueLog()
        self.reads, self.writes = self.attributes.reads, self.attributes.writes
        self.lists, self.exposes = self.attributes.lists, self.attributes.exposes
        self.has_changed = self.attributes.has_changed
        self._depended: dict[tuple[int, str], tuple[object, str]] = {}
        self.frozen_before: dict[Tensor, bool] = {p: p.stop_gradient for p in living_parameters()}
        """Each parameter's `stop_gradient` as the call began, and others' when first used."""
        self.incoming: dict[Tensor, Tensor | None] = {}
        """For each leaf whose earlier gradient matters, the variable for it, if it had one."""
        self.incoming_rows: set[Tensor] = set()
        """Those of them whose earlier gradient is sparse."""
        self.clearings = Clearings()
        self._cleared: dict[Tensor, bool | None] = {}
        """Like `Clearings.certain`, for the path through the blocks that are open."""
        self.read_as_zeros: dict[Tensor, bool] = {}
        """The leaves whose `.grad` was read as eager code had cleared it, and whether as zeros."""
        self.frozen_when_written: dict[Tensor, bool] = {}
        self.walked: set[Tensor] = set()
        """The arguments whose hooks, if they had any, a reverse walk would have called."""
        self.told_apart: set[tuple[Tensor, Tensor]] = set()
        """Each argument and outside tensor that `grad` has taken for two different tensors."""
        self._zeros: dict[Tensor, Tensor] = {}
        self._hoisted: list[Instruction] = []
        """Ops that an open block asked for, and whose results must outlive it."""

    def depends(self, owner: object, name: str) -> None:
        self._depended[id(owner), name] = (owner, name)

    def has_written(self, tensor: Tensor) -> bool:
        return tensor._memory in self.main._backward.written

    def reads_values(self, tensor: Tensor, *, shares: bool = False) -> None:
        written, stepped = self.has_written(tensor), bool(self.frozen_when_written)
        self.values.reads(tensor, written=written, stepped=stepped, shares=shares)

    def guards(self) -> list[Guard]:
        """Return what the finished recording assumes of attributes and of values."""
        depended = (
            Guard(
                partial(getattr, owner, name),
                getattr(owner, name),
                f"{type(owner).__name__}.{name}",
            )
            for owner, name in self._depended.values()
        )
        return [*depended, *self.attributes.guards, *self.values.guards.values()]

    def run_all(
        self, op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any], on: Device | None
    ) -> tuple[Tensor, ...]:
        for tensor in inputs:
            self.frozen_before.setdefault(tensor, tensor.stop_gradient)
        return super().run_all(op, inputs, attrs, on)

    def defers(self, function: Callable[..., None], args: Any, kwargs: Any) -> None:
        leaves: list[Any] = []
        effect = _Effect(function, flatten((args, kwargs), leaves), leaves)
        apply_write(_ON_HOST, [x for x in leaves if isinstance(x, Variable)], effect=effect)

    def write(self, op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any]) -> None:
        super().write(op, inputs, attrs)
        if op.trains:
            targets = self.main._instructions[-1].targets
            self.frozen_when_written |= {t: t.stop_gradient for t in targets}

    def _outside(self, tensor: Tensor) -> Tensor | None:
        """Return the tensor whose eager gradient this one shares, if it lives outside the call."""
        return self._arguments.get(tensor) if isinstance(tensor, Variable) else tensor

    def gradients(self, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        known = self.main._backward.gradients
        for tensor in tensors:
            if tensor in known:
                continue
            if tensor in self._zeros and self.last_write(self._zeros[tensor]._memory):
                known[tensor] = self._zeros[tensor]
            elif tensor not in self._cleared and (outside := self._outside(tensor)) is not None:
                feed = self.incoming.setdefault(tensor)
                if feed is None and (gradient := EAGER.gradients([outside])[0]) is not None:
                    feed = self.incoming[tensor] = self._fed(tensor, gradient)
                if feed is not None:
                    known[tensor] = feed
        return super().gradients(tensors)

    def _fed(self, leaf: Tensor, gradient: Tensor) -> Tensor:
        """Return the variable for an eager gradient. A sparse one may have any count of rows."""
        name = f"gradient {len(self.main._feeds)}"
        if rows_of(gradient) is None:
            return data(name, leaf.shape, leaf.dtype)
        self.incoming_rows.add(leaf)
        ids = data(f"ids of {name}", [None], "int64")
        fed = from_rows(Rows(ids, data(name, [None, leaf.shape[1]], leaf.dtype)), leaf._shape)
        if self._open:
            self._hoisted.append(self.main._instructions.pop())
            self.main._left_out += 1
        return fed

    def clear_gradients(self, tensors: Sequence[Tensor], *, set_to_zero: bool) -> None:
        state, uncertain = self.main._backward, []
        for tensor in tensors:
            has_one = tensor in state.gradients
            self._cleared[tensor] = bool(set_to_zero) and (has_one or self._cleared.get(tensor))
            self._zeros.pop(tensor, None)
            if self._outside(tensor) is None:
                continue
            may_lack_it = state.has_blocks and has_one and set_to_zero
            if self._open or may_lack_it or tensor in self.clearings.reported:
                uncertain.append(tensor)
            else:
                self.clearings.certain[tensor] = self._cleared[tensor]
        if uncertain:
            self.clearings.record(uncertain, state.gradients, set_to_zero=bool(set_to_zero))
        super().clear_gradients(tensors, set_to_zero=set_to_zero)

    def cleared_gradient(self, tensor: Tensor) -> Tensor | None:
        zeros = self._cleared.get(tensor)
        if zeros is None and (outside := self._outside(tensor)) is not None:
            zeros = self.read_as_zeros[tensor] = has_had_gradient(outside)
        if zeros and tensor not in self._zeros:
            self._zeros[tensor] = zeros_like(tensor)
        return self._zeros.get(tensor)

    def outgoing(self) -> dict[Tensor, Tensor]:
        """Return the new gradient of each leaf that lives on outside the call."""
        self.gradients([*self._zeros, *self.clearings.reported])
        cleared = set(self.clearings.leaves)
        return {
            leaf: gradient
            for leaf, gradient in self.main._backward.gradients.items()
            if self._outside(leaf) is not None
            and (leaf in cleared or not self._is_unchanged(leaf, gradient))
        }

    def _is_unchanged(self, leaf: Tensor, gradient: Tensor) -> bool:
        """A write reaches eager code through a gradient's feed, but a sparse one has no such."""
        became_dense = leaf in self.incoming_rows and rows_of(gradient) is None
        return gradient is self.incoming.get(leaf) and not became_dense

    def end_walk(
        self, loss: Tensor, reached: list[Tensor], began: int, used_up: Sequence[Origin]
    ) -> None:
        self._refuse_computed("backward()", reached)
        self.walked.update(t for t in reached if t in self._arguments)
        super().end_walk(loss, reached, began, used_up)
        self._free(used_up)

    def end_grad(
        self, inputs: Sequence[Tensor], leaves: list[Tensor], began: int, used_up: Sequence[Origin]
    ) -> None:
        for tensor in inputs:
            if self._outside(tensor) is not None:  # an argument may have been computed from it
                self._refuse_computed("grad()", [leaf for leaf in leaves if leaf is not tensor])
            if tensor in self._arguments and not self._arguments[tensor].is_leaf:
                self.walked.add(tensor)
            for fed, held in (pair for x in leaves for pair in ((x, tensor), (tensor, x))):
                if fed in self._arguments and not isinstance(held, Variable | Parameter):
                    self.told_apart.add((fed, held))
        super().end_grad(inputs, leaves, began, used_up)
        self._free(used_up)

    def _refuse_computed(self, call: str, reached: list[Tensor]) -> None:
        if not all(self._arguments[t].is_leaf for t in reached if t in self._arguments):
            raise RuntimeError(
                f"{call} inside a to_static function reached an argument that was computed "
                "from parameters outside it. Compute that inside, or detach() it, or call "
                f"{call} outside."
            )

    def _free(self, used_up: Sequence[Origin]) -> None:
        for origin in () if self._open else used_up:  # another branch may walk there too
            origin.free()

    @contextmanager
    def block(self, *args: Any, **kwargs: Any) -> Iterator[Draft]:
        """Refuse what a block does to Python state: each run would repeat it, or none."""
        changed = self.attributes.changes_from_now()
        try:
            with super().block(*args, **kwargs) as draft:
                yield draft
        finally:
            while self._hoisted and not self._open:
                self.main._append(self._hoisted.pop())
        for what in changed():
            raise RuntimeError(
                f"a branch or a loop's body changes {what}, but its Python code runs only while it "
                "is recorded. Return the value from it, or keep it in a tensor and use assign()."
            )

    def _save_gradients(self) -> Callable[[], None]:
        cleared, zeros, put_back = dict(self._cleared), dict(self._zeros), super()._save_gradients()

        def put_all_back() -> None:
            put_back()
            self._cleared, self._zeros = cleared, zeros

        return put_all_back

    def _known_tensors(self) -> Iterable[Tensor]:
        return [*super()._known_tensors(), *self.frozen_before]

    def _with_gradients(self) -> Iterable[Tensor]:
        return [*super()._with_gradients(), *self._cleared, *self._zeros]

    def check_loop(self, since: int) -> None:
        super().check_loop(since)
        self.values.check_unwritten(since, self.main._backward.written)
