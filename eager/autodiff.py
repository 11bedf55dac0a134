"""The one reverse walk."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.autocast import policy
from dualopt.eager.dispatch import Mode, mode
from dualopt.eager.hooks import run_hooks, run_leaf_hooks
from dualopt.eager.leaves import add_earlier, add_share, fitting
from dualopt.eager.ops.creation import clone, ones_like
from dualopt.eager.origins import Origin
from dualopt.eager.takers import Take, Taker, look_ahead, takers
from dualopt.eager.tensor import Tensor, tick
from dualopt.eager.tracking import Walk, running_walk, tracking, walking
from dualopt.kernels.interrupts import to_the_end
from dualopt.kernels.settings import Scope


def walking_as(settings: Walk) -> Scope:
    """Begin a walk. It casts no op: a gradient has the precision that its forward op had."""
    return Scope((tracking, settings.creates_graph), (policy, None), (walking, settings))


class _Pending(dict[Origin, Tensor]):
    """The sums of the shares so far. A sum is whole when it is popped, and then meets its hooks."""

    def __init__(self, asked: dict[object, Tensor | None]) -> None:
        self._asked = asked

    def pop(self, origin: Origin, /) -> Tensor:  # type: ignore[override]
        gradient = dict.pop(self, origin)
        if origin.hooks or origin.retains:
            gradient = run_hooks(origin, gradient)
        if origin in (asked := self._asked):
            # A tensor that has escaped from a region gets a sum inside it, and one outside.
            asked[origin] = gradient if (earlier := asked[origin]) is None else earlier + gradient
        return gradient


def propagate(
    seeds: Iterable[tuple[Tensor, Tensor]],
    to_leaf: Callable[[Tensor, Tensor], None],
    since: int = 0,
) -> list[Origin]:
    """Carry tensors' gradients back, hand over each share of a leaf's, and return the ops visited.

    Ops are visited latest first, which fixes the order in which contributions are added. Inside a
    running walk, this is a part of that walk and keeps its settings.

    Args:
        since: A tensor that was computed at or before this time counts as a leaf.
    """
    with walking_as(Walk()) if walking.get() is None else Scope():
        return _propagate(seeds, to_leaf, mode.get(), since=since)


def _propagate(
    seeds: Iterable[tuple[Tensor, Tensor]],
    to_leaf: Callable[[Tensor, Tensor], None],
    current: Mode,
    arrive: Callable[[int], None] | None = None,
    since: int = 0,
) -> list[Origin]:
    """Do `propagate`. `arrive` gets the time of each op before it is visited, and at last 0."""
    running = running_walk()
    pending, skipped, ends = _Pending(running.asked), running.skipped, running.ends
    latest: list[tuple[int, Origin]] = []
    visited: list[Origin] = []
    contributions = seeds
    while True:
        for tensor, gradient in contributions:
            origin = tensor._origin
            if origin is None or origin.time <= since:
                to_leaf(tensor, gradient)
            elif origin in skipped:
                pass
            elif origin in pending:
                pending[origin] = pending[origin] + gradient
            else:
                pending[origin] = gradient
                heapq.heappush(latest, (-origin.time, origin))
            del gradient  # or it would outlive the update that takes it
        if arrive is not None:
            arrive(latest[0][1].time if latest else 0)
        if not latest:
            return visited
        if (origin := heapq.heappop(latest)[1]) in ends:
            if origin in pending:  # or another result of its op has spoken for it
                pending.pop(origin)
            contributions = ()
        else:
            visited.append(origin)
            contributions = current.shares(origin, pending)


def first_gradients(
    outputs: Sequence[Tensor], seeds: Sequence[Tensor | None]
) -> list[tuple[Tensor, Tensor]]:
    """Pair each output with a gradient of its own memory: a copy of its seed, or ones."""
    pairs = zip(outputs, seeds, strict=True)
    return [(x, ones_like(x) if seed is None else clone(seed)) for x, seed in pairs]


def walk(
    losses: Sequence[Tensor], seeds: Sequence[Tensor | None], *, retain_graph: bool
) -> list[Tensor]:
    """Add the gradient of `losses` to each leaf that they depend on, and return those leaves.

    No leaf is touched until all new gradients exist, so a failure changes all of them or none.
    The exception is a leaf with a taker, which gets its gradient as early as can be.
    """
    current, began = mode.get(), tick()
    for loss in losses:
        current.check_loss(loss)
        if loss.stop_gradient:
            raise RuntimeError(
                "this loss depends on nothing that needs a gradient: all its inputs have "
                "stop_gradient=True, or it was computed under no_grad()."
            )
    leaves: dict[Tensor, Tensor] = {}
    retained: dict[Tensor, Tensor] = {}
    taken: list[Tensor] = []
    add = partial(add_share, leaves)
    with walking_as(Walk(retained=retained)):
        first = first_gradients(losses, seeds)
        if wanting := takers.current():
            with _handing_over(losses, wanting, leaves, taken) as arrive:
                visited = _propagate(first, add, current, arrive)
        else:
            visited = _propagate(first, add, current)
        run_leaf_hooks(leaves)
        add_earlier(leaves, current)

    def deposit() -> None:
        for tensor, gradient in (*leaves.items(), *retained.items()):
            current.set_gradient(tensor, gradient)
        for loss in losses:
            current.end_walk(loss, [*taken, *leaves], began, () if retain_graph else visited)

    to_the_end(deposit)
    return [*taken, *leaves]


@contextmanager
def _handing_over(
    losses: Sequence[Tensor],
    wanting: list[Taker],
    leaves: dict[Tensor, Tensor],
    taken: list[Tensor],
) -> Iterator[Callable[[int], None]]:
    """Yield the call that moves to their takers the `leaves` that only ops after some time use."""
    ahead, current = look_ahead(losses), mode.get()
    due: list[tuple[Tensor, Take]] = []

    def arrive(time: int) -> None:
        while due and ahead.leaves[due[-1][0]] > time:
            leaf, take = due.pop()
            if leaf in leaves:
                run_leaf_hooks(whole := {leaf: leaves.pop(leaf)})
                add_earlier(whole, current)
                current.clear_gradients([leaf], set_to_zero=False)
                taken.append(leaf)
                take(leaf, whole.pop(leaf))

    with ExitStack() as blocks:
        for taker in wanting:
            if own := list(filter(taker.wants, ahead.leaves)):
                take = blocks.enter_context(taker.taking(own, scaled=ahead.scaled))
                due += [(leaf, take) for leaf in own]
        due.sort(key=lambda item: ahead.leaves[item[0]])
        yield arrive


@checked
def backward(loss: Tensor, grad_tensor: Any = None, retain_graph: bool = False) -> None:
    """Add this tensor's gradient to the `.grad` of each leaf that it depends on.

    Args:
        grad_tensor: The gradient with respect to this tensor; ones by default.
        retain_graph: Whether to keep what a second `backward()` through the same ops needs.
    """
    seed = None if grad_tensor is None else fitting(loss, grad_tensor)
    walk([loss], [seed], retain_graph=retain_graph)


def ensure_backward(loss: Tensor) -> list[Tensor]:
    """Run the reverse walk from `loss` unless it has run from there, and return its leaves."""
    reached = mode.get().reached_from(loss)
    return walk([loss], [None], retain_graph=False) if reached is None else reached
