"""Stretches: the straight runs of ops between branches and loops, and the values that join them.

A stretch is planned for the very tensors that it reads, and reads them where they lie. Its results
stay in its own buffer. So from run to run each stretch meets the same tensors, and finds its plan.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from dualopt.eager.op import Op
from dualopt.eager.tensor import Memory, Revision, Tensor
from dualopt.graph.instruction import Instruction
from dualopt.graph.layouts import Arranged, arrangement
from dualopt.graph.passes.prune import prune
from dualopt.graph.passes.routine import Routine
from dualopt.graph.plan import Plan, Timing
from dualopt.graph.plan_cache import PlanCache
from dualopt.graph.program import Program
from dualopt.graph.recent import Recent
from dualopt.graph.variable import Variable
from dualopt.graph.workspace import Workspace
from dualopt.kernels.calls import NOTHING
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Array

WRITTEN_LATER = Op(
    "written_later",
    bind=lambda *arrays: NOTHING,
    writes=lambda *tensors: tensors,
    partly=lambda present: {},
)
"""Does nothing, but keeps the passes from sharing or folding what another stretch will change."""


class Transient(Memory):
    """Memory that is filled anew in each run of a stretch, or iteration of a loop."""


class Slot:
    """A place for a variable's values that stays the same, whichever block computed them."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._places: Recent[tuple[Tensor, Arranged | None]] = Recent()

    def fill(self, array: Array, *, alike: bool = False) -> Tensor:
        """Return a tensor with a copy of an array: C-contiguous, or laid out `alike`."""
        device, how = self._device, arrangement(array) if alike else None
        if (place := self._places.find(key := (array.shape, array.dtype, how))) is None:
            arranged = None if how is None else Arranged(device, array.shape, array.dtype, how)
            own = device.empty(array.shape, array.dtype) if arranged is None else arranged.array
            place = self._places.keep(key, (Tensor(own, device, Transient()), arranged))
        tensor, arranged = place
        if arranged is None:
            device.write(tensor._data, array)
        else:
            arranged.fill(array)
        return tensor


def _conversions(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor._memory.conversions for tensor in tensors]


class _Part(Plan):
    """A stretch's plan, whose results are the same tensors in each run."""

    def __init__(
        self,
        program: Program,
        workspace: Workspace,
        fetches: Sequence[Tensor],
        known: Mapping[Tensor, Tensor],
    ) -> None:
        super().__init__(program, workspace, {}, fetches, known)
        self._given = list(known.values())  # it is found by their ids, which must stay theirs
        self._given_at = _conversions(self._given)
        self._results: list[Tensor] | None = None
        self._own: dict[Memory, Transient] = {}

    def is_current(self) -> bool:
        return _conversions(self._given) == self._given_at and super().is_current()

    def unbind(self) -> None:
        """Have the plans that read the results dropped, or they would keep the old buffer alive."""
        super().unbind()
        for memory in self._own.values():
            memory.conversions += 1
        self._results, self._own = None, {}
        Revision.number += 1

    def results(self, timings: list[Timing] | None) -> list[Tensor]:
        """Run once."""
        self.run((), id, timings)
        if self._results is None:
            routine = self.routine
            self._own = {tensor._memory: Transient() for tensor in self.layout.offsets}
            memories = (self._own.get(m, m) for m in map(routine.memory, routine.fetches))
            self._results = [
                Tensor(array, routine.device, memory) if isinstance(fetch, Variable) else fetch
                for fetch, array, memory in zip(
                    routine.fetches, self.buffers[1], memories, strict=True
                )
            ]
        return self._results


class Stretch:
    """Ops with no branch or loop among them.

    Args:
        needed: The variables that later ops need. Those that this one needs are added.
        written: The memory that any op of the whole program changes.
    """

    def __init__(
        self,
        steps: Sequence[Instruction],
        needed: set[Tensor],
        written: dict[Memory, int],
        device: Device,
    ) -> None:
        self._gives = [result for step in steps for result in step.results if result in needed]
        own = {result for step in steps for result in step.results}
        live = prune(Routine(device, {}, steps, self._gives)).steps
        read = dict.fromkeys(tensor for step in live for tensor in step.needs)
        self._reads = [t for t in read if isinstance(t, Variable) and t not in own]
        needed.update(read)
        self.is_idle = not live and not any(step.op.random for step in steps)
        self._program = Program()
        self._program._instructions, self._program._backward.written = list(steps), written
        if lent := tuple(result for result in self._gives if result._memory in written):
            self._program._append(Instruction(WRITTEN_LATER, lent, {}, (), steps[-1].line, 0, ()))
        self._workspace = Workspace(device)
        self._plans: PlanCache[_Part] = PlanCache()

    def run(self, values: dict[Tensor, Any], timings: list[Timing] | None) -> None:
        """Read variables from `values`, and add those that later ops need."""
        given = list(map(values.__getitem__, self._reads))
        if (plan := self._plans.find(self._program, key := tuple(map(id, given)))) is None:
            known: dict[Tensor, Tensor] = dict(zip(self._reads, given, strict=True))
            plan = _Part(self._program, self._workspace, self._gives, known)
            self._plans.keep(self._program, key, plan)
        values.update(zip(self._gives, plan.results(timings), strict=True))
