"""Stacks: parameters of one shape go through a rule's matrix functions together.

Each stack does its whole update before the next begins, so all work in the same memory.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from dualopt.graph.plan import Plan
from dualopt.graph.segments import Piece, as_call
from dualopt.graph.workspace import Workspace
from dualopt.kernels.calls import Call, InTurn, Joinable, parts
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import BOOL
from dualopt.kernels.launch import Array, Column, Words
from dualopt.kernels.pipeline import Applier, Apply, Pipeline
from dualopt.optimizer.language.matrices import MatrixFunction

# Bytes for a stack's variables. Only a GPU needs tall stacks to fill it.
_ROOM_ON_GPU, _ROOM_ON_CPU = 384 << 20, 64 << 20


class Stacks:
    """The programs of a step's matrix functions, and the memory that they share.

    Args:
        pipelines: Each of the step's pipelines, with its number of parameters.
    """

    def __init__(self, device: Device, pipelines: Sequence[tuple[Pipeline, int]]) -> None:
        self._device = device
        # One pipeline's functions lie apart, since a kernel may read the results of all.
        self._workspaces: dict[int, Workspace] = defaultdict(partial(Workspace, device))
        self._plans: dict[tuple[int, MatrixFunction, int], Plan] = {}
        self._held: list[Array] = []
        self._heights = {id(own): self._height(own, count) for own, count in pipelines}
        self._plans.clear()
        for pipeline, count in pipelines:
            for span in self.spans(pipeline, count):
                for at, step in enumerate(pipeline.applies):
                    self._plan(at, step.function, span.stop - span.start)
        # A workspace that grew later would leave the earlier calls with a buffer of their own.
        for (at, _, _), plan in sorted(self._plans.items(), key=lambda kv: -kv[1].layout.size):
            self._workspaces[at].lend(plan, plan.layout.size)

    def _plan(self, at: int, function: MatrixFunction, height: int) -> Plan:
        if (key := (at, function, height)) not in self._plans:
            program, results, _ = function.record(height)
            shapes = {name: feed._shape for name, feed in program._feeds.items()}
            self._plans[key] = Plan(program, self._workspaces[at], shapes, results)
        return self._plans[key]

    def _height(self, pipeline: Pipeline, count: int) -> int:
        """Return how many parameters make a stack. Stacks are as even as they can be."""
        applies = enumerate(pipeline.applies)
        if not (each := sum(self._plan(at, step.function, 1).layout.size for at, step in applies)):
            return count
        most = max((_ROOM_ON_CPU if self._device.is_host else _ROOM_ON_GPU) // each, 1)
        return -(-count // -(-count // most))

    def spans(self, pipeline: Pipeline, count: int) -> Iterator[slice]:
        """Yield the entries of each stack. Without matrix functions, all make one."""
        height = self._heights.get(id(pipeline), count)
        return (slice(at, min(at + height, count)) for at in range(0, count, height))

    def applier(self, pipeline: Pipeline, height: int) -> Applier:
        """Return what binds a pipeline's functions for one stack."""

        def bind(step: Apply) -> tuple[Mapping[str, Column], Call]:
            plan = self._plan(pipeline.applies.index(step), step.function, height)
            feeds, results = plan.buffers
            asked = self._device.zeros((height,), BOOL)
            arrays = {step.asked: asked, **dict(zip(step.inputs, feeds, strict=True))}
            arrays |= {slot: results[at] for at, slot in step.outputs.items()}
            self._held.append(asked)
            call = InTurn(_calls(plan))
            if not step.function.always:
                call = InTurn([partial(self._if_asked, asked, call)])
            return {slot.name: self._starts(array) for slot, array in arrays.items()}, call

        return bind

    def _starts(self, stack: Array) -> Words:
        assert stack.flags.c_contiguous
        offsets: Words = np.arange(len(stack)) * (stack.nbytes // len(stack))
        return self._device.address(stack) + offsets

    def _if_asked(self, asked: Array, call: Call) -> None:
        if self._device.download(asked).any():
            call()

    def is_current(self) -> bool:
        """Return whether the programs would be planned as they were."""
        return all(plan.is_current() for plan in self._plans.values())


def _calls(plan: Plan) -> Iterator[Call]:
    for call, step in plan.pieces:
        for part in parts(call):
            yield part if isinstance(part, Joinable) else as_call([Piece(part, step)])
