"""The flow: how a program that branches or loops is run, as stretches with choices between them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from dualopt.eager.op import Op
from dualopt.eager.tensor import Tensor
from dualopt.graph.absent import is_absent
from dualopt.graph.control.branches import COND, COND_GRAD
from dualopt.graph.control.forms import check_predicate
from dualopt.graph.control.loops import WHILE_LOOP, WHILE_LOOP_GRAD
from dualopt.graph.control.stretches import Slot, Stretch, Transient
from dualopt.graph.instruction import Block, Instruction
from dualopt.graph.layouts import copy_alike
from dualopt.graph.passes.prune import prune
from dualopt.graph.passes.routine import Routine
from dualopt.graph.passes.specialize import check_readable
from dualopt.graph.plan import Timing
from dualopt.graph.program import Program
from dualopt.graph.variable import Tape, Variable
from dualopt.graph.workspace import Workspace
from dualopt.kernels.launch import Array


class _Visit(NamedTuple):
    """One run of a block, with the values that its gradient needs. A tape is a list of these."""

    block: int
    values: dict[Tensor, Any]
    """Tensors and tapes, and arrays for what was copied since its memory is used again."""


class _Run:
    """The values of the variables in one run."""

    def __init__(self, flow: Flow, values: dict[Tensor, Any], timings: list[Timing] | None) -> None:
        self.device, self._slots = flow.device, flow.slots
        self.values, self._timings = values, timings

    def __getitem__(self, tensor: Tensor) -> Any:
        return self.values[tensor] if isinstance(tensor, Variable) else tensor

    def through(self, nodes: Sequence[Stretch | _Control]) -> None:
        for node in nodes:
            if isinstance(node, Stretch):
                node.run(self.values, self._timings)
            else:
                node.run(self)

    def holds(self, predicate: Tensor, step: Instruction) -> bool:
        if (value := self[predicate]).size != 1:
            with step.blamed():
                check_predicate(value)
        return bool(self.device.download(value._data).item())

    def assign(self, variables: Sequence[Tensor], sources: Iterable[Tensor]) -> None:
        """Give variables copies of values, all at once: a loop may swap its own."""
        held = [self.values.get(variable) for variable in variables]
        overwritten = {tensor._memory for tensor in held if tensor is not None}
        arrays: dict[Tensor, Array] = {}
        for variable, old, new in zip(
            variables, held, list(map(self.__getitem__, sources)), strict=True
        ):
            if new is old or is_absent(new):
                self.values[variable] = new
            else:
                is_doomed = new._memory in overwritten
                arrays[variable] = self.device.copy(new._data) if is_doomed else new._data
        for variable, array in arrays.items():
            self.values[variable] = self._slots[variable].fill(array)

    def kept(self, value: Any) -> Any:
        """Return what still has a variable's values after the next iteration of a loop."""
        if isinstance(value, list):
            return [_Visit(at, {x: self.kept(v) for x, v in own.items()}) for at, own in value]
        is_transient = isinstance(value, Tensor) and isinstance(value._memory, Transient)
        return copy_alike(self.device, value._data) if is_transient else value

    def restore(self, visit: _Visit) -> None:
        for variable, value in visit.values.items():
            is_copy = not isinstance(value, Tensor | list)
            self.values[variable] = (
                self._slots[variable].fill(value, alike=True) if is_copy else value
            )


class _Control(ABC):
    """An op with blocks, made ready to run. `needed` is as for a `Stretch`."""

    def __init__(self, step: Instruction, needed: set[Tensor], flow: Flow) -> None:
        self.step = step
        self.tape = next((x for x in step.results if isinstance(x, Tape) and x in needed), None)
        self.saved = [[x for x in block.variables if x in needed] for block in step.blocks]
        """For each block, what its gradient reads: nothing else can see into it."""
        self.wanted = [
            at
            for at, x in enumerate(step.results)
            if not isinstance(x, Tape) and (x in needed or step.arguments)
        ]
        self.results = [step.results[at] for at in self.wanted]
        self.yields = list(map(self._yields, step.blocks))
        needed.update(step.inputs, *self.yields)
        self.blocks = [flow.nodes(block.steps, needed) for block in step.blocks]

    def _yields(self, block: Block) -> Sequence[Tensor]:
        return block.results if block.arguments else [block.results[at] for at in self.wanted]

    def visit(self, run: _Run, block: int) -> _Visit:
        return _Visit(block, {variable: run[variable] for variable in self.saved[block]})

    @abstractmethod
    def run(self, run: _Run) -> None: ...


class _Branches(_Control):
    def run(self, run: _Run) -> None:
        predicates = self.step.inputs
        true = (at for at, predicate in enumerate(predicates) if run.holds(predicate, self.step))
        run.through(self.blocks[at := next(true, len(predicates))])
        run.assign(self.results, self.yields[at])
        if self.tape is not None:
            run.values[self.tape] = [self.visit(run, at)]


class _BranchesBackward(_Control):
    def run(self, run: _Run) -> None:
        (visit,) = run[self.step.inputs[0]]
        run.restore(visit)
        run.through(self.blocks[visit.block])
        run.assign(self.results, self.yields[visit.block])


class _Loop(_Control):
    def run(self, run: _Run) -> None:
        (condition, body), ((predicate,), results) = self.blocks, self.yields
        arguments, tape = self.step.arguments, list[_Visit]()
        run.assign(arguments, self.step.inputs)
        run.through(condition)
        while run.holds(predicate, self.step):
            run.through(body)
            if self.tape is not None:
                tape += run.kept([self.visit(run, 1)])
            run.assign(arguments, results)
            run.through(condition)
        run.assign(self.results, arguments)
        if self.tape is not None:
            run.values[self.tape] = tape


class _LoopBackward(_Control):
    def run(self, run: _Run) -> None:
        (tape, *first), arguments = self.step.inputs, self.step.arguments
        run.assign(arguments, first)
        for visit in reversed(run[tape]):
            run.restore(visit)
            run.through(self.blocks[0])
            run.assign(arguments, self.yields[0])
        run.values.update(zip(self.results, map(run.__getitem__, arguments), strict=True))


_CONTROLS: dict[Op, Callable[..., _Control]] = {
    COND: _Branches,
    COND_GRAD: _BranchesBackward,
    WHILE_LOOP: _Loop,
    WHILE_LOOP_GRAD: _LoopBackward,
}


class Flow:
    """A program with blocks, made ready for a device. It is used like a `Plan`.

    Args:
        workspace: Lends its device and its lock. Each stretch has a buffer of its own.
        feeds: The variables that a run is given arrays for.
        kept: Variables whose values a `follower` may need, those in blocks included.
        known: The values of variables which are neither fed nor computed.
        alike: Whether feeds keep their layouts.
    """

    def __init__(
        self,
        program: Program,
        workspace: Workspace,
        feeds: Sequence[Variable],
        fetches: Sequence[Tensor],
        *,
        kept: Sequence[Tensor] = (),
        known: Mapping[Tensor, Any] | None = None,
        alike: bool = False,
    ) -> None:
        self.device = device = workspace.device
        self._feeds, self._fetches, self._kept = feeds, fetches, kept
        self._alike, self._lock = alike, workspace.lock
        self.slots: dict[Tensor, Slot] = defaultdict(lambda: Slot(device))
        self.routine = prune(Routine(device, program._feeds, program._instructions, fetches))
        self.absent: set[int] = set()
        """The positions of the fetches that were absent gradients in the last run."""
        self.left: dict[Tensor, Any] = {}
        """The values that the last run left of `kept`."""
        self._known = {} if known is None else known
        self._written = program._backward.written
        self._nodes = self.nodes(program._instructions, needed := {*fetches, *kept})
        unfed = (feed for feed in program._feeds.values() if feed not in set(feeds))
        self._outside = [
            x
            for x in (*program._captured(), *fetches)
            if x in needed and not isinstance(x, Variable)
        ]
        for tensor in (*(feed for feed in unfed if feed in needed), *self._outside):
            check_readable(tensor, device, [feed.name for feed in feeds])

    def nodes(self, steps: Sequence[Instruction], needed: set[Tensor]) -> list[Stretch | _Control]:
        """Return what runs these steps. `needed` is as for a `Stretch`."""
        nodes: list[Stretch | _Control] = []
        groups = [list(group) for _, group in groupby(steps, lambda step: step.blocks)]
        for group in reversed(groups):
            if not (step := group[0]).blocks:
                stretch = Stretch(group, needed, self._written, self.device)
                nodes += [] if stretch.is_idle else [stretch]
            elif step.acts or not needed.isdisjoint(step.results):
                nodes.append(_CONTROLS[step.op](step, needed, self))
        return nodes[::-1]

    def is_current(self) -> bool:
        """Return whether its tensors are still on its device. Each stretch checks the rest."""
        return all(tensor._device in (self.device, None) for tensor in self._outside)

    def run(
        self,
        feeds: Iterable[Array],
        deliver: Callable[[Array], Any],
        timings: list[Timing] | None = None,
    ) -> list[Any]:
        """Run once, and return what `deliver` makes of each fetched array."""
        with self._lock:
            run = _Run(self, dict(self._known), timings)
            for feed, array in zip(self._feeds, feeds, strict=True):
                run.values[feed] = self.slots[feed].fill(array, alike=self._alike)
            self.left.clear()
            run.through(self._nodes)
            self.left.update((x, run.values[x]) for x in self._kept if x in run.values)
            fetched = list(map(run.__getitem__, self._fetches))
            self.absent = {at for at, tensor in enumerate(fetched) if is_absent(tensor)}
            return [deliver(tensor._data) for tensor in fetched]
