"""The routine, which passes work on: a program with its device and its fetches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from dualopt.eager.tensor import Memory, Tensor
from dualopt.graph.instruction import Instruction
from dualopt.graph.program import Program
from dualopt.graph.variable import Variable
from dualopt.kernels.device import Device
from dualopt.kernels.locks import cached_property


@dataclass(frozen=True)
class Routine:
    """Steps to run. Specializing makes its sizes numbers, and fills the later fields."""

    device: Device
    feeds: Mapping[str, Variable]
    steps: Sequence[Instruction]
    fetches: Sequence[Tensor]
    views: frozenset[Tensor] = frozenset()
    """The results that lie in their first input's memory."""
    twins: Mapping[Tensor, Tensor] = field(default_factory=dict)
    """For each of the program's variables, a tensor with the sizes that it has here."""
    skipped: frozenset[int] = frozenset()
    """The times of the backward ops that do not run, since their gradients are absent."""

    @cached_property
    def _viewed(self) -> dict[Tensor, Memory]:
        viewed: dict[Tensor, Memory] = {}
        for step in self.steps:
            if self.is_view(step):
                memory = viewed.get(step.inputs[0], step.inputs[0]._memory)
                viewed.update(dict.fromkeys(step.results, memory))
        return viewed

    def is_view(self, step: Instruction) -> bool:
        """Return whether a step's results are views, so that it costs a run nothing."""
        return bool(step.results) and step.results[0] in self.views

    def memory(self, tensor: Tensor) -> Memory:
        """Return the memory in which a tensor lies: its own, or that of which it is a view."""
        return self._viewed.get(tensor, tensor._memory)

    @cached_property
    def written(self) -> set[Memory]:
        """The memory that some step changes in place."""
        return {self.memory(tensor) for step in self.steps for tensor in step.targets}

    @cached_property
    def epochs(self) -> list[int]:
        """For each step, the number of writes so far. Within an epoch no tensor changes."""
        return list(accumulate(int(not step.results) for step in self.steps))

    def rewritten(self, rewrite: Callable[[int, Instruction], Sequence[Tensor] | None]) -> Routine:
        """Return the routine without the steps for whose results `rewrite` gives other tensors.

        It is called in order, with each step's position and the step on its new inputs.
        """
        instead: dict[Tensor, Tensor] = {}
        steps = []
        for at, given in enumerate(self.steps):
            step = given
            if any(tensor in instead for tensor in given.inputs):
                step = replace(given, inputs=tuple(instead.get(t, t) for t in given.inputs))
            if step.results and (others := rewrite(at, step)) is not None:
                instead.update(zip(step.results, others, strict=True))
            else:
                steps.append(step)
        return replace(self, steps=steps, fetches=[instead.get(t, t) for t in self.fetches])

    def as_program(self) -> Program:
        """Return the steps as a program."""
        program = Program()
        program._feeds = dict(self.feeds)
        program._variables = set(self.feeds.values())
        program._backward.has_blocks = any(step.blocks for step in self.steps)
        program._backward.written = {
            t._memory: step.time for step in self.steps for t in step.targets
        }
        for step in self.steps:
            program._append(step)
        return program
