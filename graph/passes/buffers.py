"""The pass that lays variables out in one buffer, sharing it where their lives do not overlap."""

from bisect import bisect_left, insort
from typing import NamedTuple

from dualopt.eager.tensor import Memory, Tensor
from dualopt.graph.instruction import Instruction
from dualopt.graph.passes.routine import Routine


class Layout(NamedTuple):
    """Where each feed, and each result that is not a view, starts in a buffer of `size` bytes."""

    offsets: dict[Tensor, int]
    size: int
    gaps: dict[Instruction, list[slice]]
    """For each step, the largest parts of the buffer in which nothing lies while it runs."""


class _Heap:
    """Hands out the smallest gap that fits, and joins the gaps that come to touch."""

    def __init__(self) -> None:
        self.top = 0
        self._by_size: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end], self._by_size[bisect_left(self._by_size, (end - start, start))]
        return end

    def take(self, size: int) -> int:
        at = bisect_left(self._by_size, (size, 0))
        fits = at < len(self._by_size)
        start = self._by_size[at][1] if fits else self._start_of.get(self.top, self.top)
        if start < self.top and (end := self._remove(start)) > start + size:
            self.give_back(start + size, end)
        self.top = max(self.top, start + size)
        return start

    def gaps(self) -> list[slice]:
        """Return the few largest gaps, and all that lies above the last variable."""
        end = self._start_of.get(self.top, self.top)
        inner = [slice(start, start + size) for size, start in self._by_size[-4:] if start < end]
        return [*inner, slice(end, None)]

    def give_back(self, start: int, end: int) -> None:
        if start in self._start_of:
            self._remove(start := self._start_of[start])
        if end in self._end_of:
            end = self._remove(end)
        self._end_of[start], self._start_of[end] = end, start
        insort(self._by_size, (end - start, start))


def _overwritable(routine: Routine, step: Instruction, dying: list[Memory]) -> Tensor | None:
    """Return an input whose place the result can take, since no element of it is read later."""
    result = step.results[0]
    for tensor in step.inputs if step.op.in_place else ():
        if (
            tensor._memory in dying  # which a view's own memory never is
            and (tensor._shape, tensor._dtype) == (result._shape, result._dtype)
            and all(t is tensor or routine.memory(t) is not tensor._memory for t in step.inputs)
        ):
            return tensor
    return None


def reuse_buffers(routine: Routine) -> Layout:
    """Give each variable a place from the step that makes it to the last that reads it."""
    last_use = {routine.memory(t): step for step in routine.steps for t in step.inputs}
    fetched = set(map(routine.memory, routine.fetches))
    heap, alignment = _Heap(), routine.device.alignment
    offsets: dict[Tensor, int] = {}
    gaps: dict[Instruction, list[slice]] = {}
    spans: dict[Memory, tuple[int, int]] = {}

    def place(tensor: Tensor, over: Tensor | None = None) -> None:
        size = -(-max(tensor.size * tensor._dtype.itemsize, 1) // alignment) * alignment
        offsets[tensor] = start = heap.take(size) if over is None else spans.pop(over._memory)[0]
        spans[tensor._memory] = (start, start + size)

    for feed in routine.feeds.values():
        place(feed)
    for step in routine.steps:
        read = dict.fromkeys(map(routine.memory, step.inputs))
        dying = [m for m in read if last_use[m] is step and m in spans and m not in fetched]
        made = () if routine.is_view(step) else step.results
        for at, result in enumerate(made):
            place(result, None if at else _overwritable(routine, step, dying))
        gaps[step] = heap.gaps()
        unread = [t._memory for t in made if t._memory not in last_use and t._memory not in fetched]
        for memory in (*dying, *unread):
            if memory in spans:
                heap.give_back(*spans.pop(memory))
    return Layout(offsets, heap.top, gaps)
