"""Origins: the nodes of the graph that the reverse walk follows, one for each computed tensor."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from dualopt.eager.op import Op
from dualopt.eager.tensor import Tensor, tick
from dualopt.eager.tracking import Walk, running_walk
from dualopt.kernels.dtypes import FLOATS

if TYPE_CHECKING:
    from dualopt.eager.dispatch import Mode


class FreedGraphError(RuntimeError):
    """A reverse walk has come to an origin that an earlier one has used up."""


class Dropped(Protocol):
    """The way back to values that an origin has let go of, to save memory."""

    @property
    def reads(self) -> Sequence[Tensor]:
        """The tensors from which they are computed again."""

    def restored(self, held: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return an origin's inputs and results, with values in those that have none."""


@dataclass(slots=True, eq=False)
class Origin:
    """The op that made a tensor. `result` is that tensor detached, so that there is no cycle."""

    op: Op
    inputs: tuple[Tensor, ...]
    attrs: dict[str, Any]
    wanted: list[bool]
    result: Tensor | None
    time: int
    reached: list[Tensor] | None = None
    """The leaves that a reverse walk from here has given gradients."""
    hooks: dict[int, Callable[[Tensor], Any]] | None = None
    retains: tuple[weakref.ref[Tensor], int] | None = None
    """The tensor itself, if it is to keep its gradient, and since when."""
    dropped: Dropped | None = None

    def contributions(
        self, pending: dict[Origin, Tensor], current: Mode
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Pop the result's gradient from `pending`, and yield inputs with their shares of it."""
        op, result, walk = self.op, self.result, running_walk()
        self._check(current, result)
        assert op.gradient is not None and result is not None
        gradient, skipped = pending.pop(self), walk.skipped
        inputs: Sequence[Tensor] = self.inputs
        if self.dropped is not None:
            *inputs, result = self.dropped.restored((*inputs, result))
        if walk.creates_graph:
            result = attached(result, self)
        for k, x in enumerate(self.inputs):
            if self.wanted[k] and not x.stop_gradient and not (skipped and node_of(x) in skipped):
                yield x, op.gradient(k, gradient, result, *inputs, **self.attrs)

    def sources(self) -> list[Tensor]:
        """Return the tensors to which `contributions` may give a share."""
        pairs = zip(self.wanted, self.inputs, strict=False)  # once it is freed, it has no inputs
        return [tensor for wanted, tensor in pairs if wanted and not tensor.stop_gradient]

    def uses(self) -> Sequence[Tensor]:
        """Return those, and the other tensors that `contributions` may read, beside the results."""
        return self.inputs if self.dropped is None else (*self.inputs, *self.dropped.reads)

    def check_whole(self, asker: str) -> None:
        """Raise unless all shares of the result's gradient come together here, for `asker`."""

    def _check(self, current: Mode, *results: Any) -> None:
        """Raise unless the op's inputs and these results are still there, as they were."""
        if self.result is None:
            raise FreedGraphError(
                "backward() has already run through this graph, and freed it. "
                "Pass retain_graph=True to the earlier call to keep it."
            )
        for tensor in (*self.inputs, *results) if self.op.reads_values else ():
            if current.last_write(tensor._memory) > self.time:
                raise changed_error(tensor, self.op.name)

    def held(self) -> Sequence[Tensor]:
        """Return the inputs, and then the results."""
        assert self.result is not None
        return (*self.inputs, self.result)

    def drop(self, held: Sequence[Tensor], dropped: Dropped) -> None:
        """Hold these in the place of `held()`."""
        self.inputs, self.result, self.dropped = tuple(held[:-1]), held[-1], dropped

    def free(self) -> None:
        """Let go of what the gradient needs."""
        self.inputs, self.result, self.dropped = (), None, None


class OneOfSeveral(Origin):
    """The origin of one of an op's results. The first that the walk visits speaks for them all."""

    __slots__ = ("__weakref__", "_results", "_siblings")
    _results: tuple[Tensor, ...]
    _siblings: list[tuple[weakref.ref[Origin], int]]
    """The origin of each result that has a gradient, and its time."""

    @classmethod
    def note(
        cls,
        op: Op,
        inputs: tuple[Tensor, ...],
        attrs: dict[str, Any],
        wanted: list[bool],
        results: Sequence[Tensor],
    ) -> None:
        """Give an op's results their origins."""
        detached = tuple([result.detach() for result in results])
        siblings: list[tuple[weakref.ref[Origin], int]] = []
        for at, result in enumerate(results[: len(results) - op.saves]):
            origin = cls(op, inputs, attrs, wanted, detached[at], tick())
            origin._results, origin._siblings = detached, siblings
            siblings.append((weakref.ref(origin), origin.time))
            if result._dtype in FLOATS:
                result._origin, result.stop_gradient = origin, False

    def contributions(
        self, pending: dict[Origin, Tensor], current: Mode
    ) -> Iterator[tuple[Tensor, Tensor]]:
        if self not in pending:
            return
        grads: list[Tensor | None] = [None] * len(self._siblings)
        for at, (reference, _) in enumerate(self._siblings):
            if (origin := reference()) is not None and origin in pending:
                origin._check(current, *(self._results if origin is self else ()))
                grads[at] = pending.pop(origin)
        assert self.op.gradients is not None
        walk = running_walk()
        wanted = still_wanted(self.wanted, self.inputs, walk)
        if True not in wanted:
            return
        held = self.held() if self.dropped is None else self.dropped.restored(self.held())
        inputs, results = held[: len(wanted)], held[len(wanted) :]
        if walk.creates_graph:
            results = [self._attached(at, result) for at, result in enumerate(results)]
        found = self.op.gradients(wanted, grads, results, *inputs, **self.attrs)
        for tensor, is_wanted, gradient in zip(self.inputs, wanted, found, strict=True):
            if is_wanted and gradient is not None:
                yield tensor, gradient

    def _attached(self, at: int, result: Tensor) -> Tensor:
        """Return a result with its origin, which is made anew if nothing has held on to it."""
        if at >= len(self._siblings) or result._dtype not in FLOATS:
            why = f"the gradient of {self.op.name} has none of its own"
            return undifferentiable(result, self.sources(), why)
        reference, time = self._siblings[at]
        if (origin := reference()) is None:
            origin = type(self)(self.op, self.inputs, self.attrs, self.wanted, result, time)
            origin._siblings, origin._results = self._siblings, self._results
            origin.result, origin.dropped = self._results[at], self.dropped
            self._siblings[at] = weakref.ref(origin), time
        return attached(result, origin)

    def held(self) -> Sequence[Tensor]:
        return (*self.inputs, *self._results)

    def drop(self, held: Sequence[Tensor], dropped: Dropped) -> None:
        count = len(self.inputs)
        at = next(k for k, (_, time) in enumerate(self._siblings) if time == self.time)
        self.inputs, self._results = tuple(held[:count]), tuple(held[count:])
        self.result, self.dropped = self._results[at], dropped

    def free(self) -> None:
        super().free()
        self._results = ()


_NOTHING = Op("undifferentiable")


class _Refusal(Origin):
    """The origin of a part of a gradient that depends on its inputs in a way that is not known."""

    def contributions(
        self, pending: dict[Origin, Tensor], current: Mode
    ) -> Iterator[tuple[Tensor, Tensor]]:
        raise NotImplementedError(f"this gradient cannot be differentiated: {self.attrs['why']}")


def undifferentiable(tensor: Tensor, inputs: Sequence[Tensor], why: str) -> Tensor:
    """Return a function of `inputs` in a form that raises an error if a gradient reaches it."""
    wanted = [not x.stop_gradient and x._dtype in FLOATS for x in inputs]
    if True not in wanted or tensor._dtype not in FLOATS:
        return tensor
    return attached(tensor, _Refusal(_NOTHING, tuple(inputs), {"why": why}, wanted, None, tick()))


def attached(tensor: Tensor, origin: Origin) -> Tensor:
    """Return a tensor with the values of `tensor`, whose gradient goes to `origin`."""
    twin = tensor.detach()
    twin._origin, twin.stop_gradient = origin, False
    return twin


def node_of(tensor: Tensor) -> Origin | Tensor:
    """Return where a tensor's gradient is added up: at its origin, or at itself if it is a leaf."""
    return tensor if tensor._origin is None else tensor._origin


def graph_behind(tensors: Iterable[Tensor], since: int = 0) -> tuple[list[Tensor], list[Origin]]:
    """Return the leaves and the origins that gradients of some tensors can reach.

    Args:
        since: A tensor that was computed at or before this time counts as a leaf.
    """
    leaves, origins, waiting = dict[Tensor, None](), dict[Origin, None](), list(tensors)
    while waiting:
        if (origin := (tensor := waiting.pop())._origin) is None or origin.time <= since:
            leaves[tensor] = None
        elif origin not in origins:
            origins[origin] = None
            waiting += origin.sources()
    return list(leaves), list(origins)


def still_wanted(wanted: Sequence[bool], inputs: Sequence[Tensor], walk: Walk) -> list[bool]:
    """Return which inputs are to get a share, of those that needed one in the forward pass."""
    return [
        was and not x.stop_gradient and not (walk.skipped and node_of(x) in walk.skipped)
        for was, x in zip(wanted, inputs, strict=True)
    ]


def described(tensor: Tensor) -> str:
    """Return what a message calls a tensor."""
    return getattr(tensor, "name", None) or f"a tensor of shape {tensor.shape}"


def changed_error(tensor: Tensor, user: str) -> RuntimeError:
    """Return the error for a tensor that was written between a forward and a backward pass."""
    return RuntimeError(
        f"{described(tensor)} was changed, by a step or a write, after {user} used it and before "
        "backward(). Its gradient would come from the new values. Call backward() first, or run "
        "the forward pass again."
    )
