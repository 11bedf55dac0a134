"""Stacks: parameters of one shape go through a rule's matrix functions together.

Each stack does its whole update before the next begins, so all work in the same memory.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from dualopt.graph.plan import Plan
from dualopt.graph.segments import Piece, as_call
from dualopt.graph.workspace import Workspace
from dualopt.kernels.calls import NOTHING, Call, InTurn, Joinable, parts
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import BOOL, UINT8
from dualopt.kernels.ir.nodes import Slot
from dualopt.kernels.launch import Array, Column, Words
from dualopt.kernels.pipeline import Applier, Apply, Pipeline
from dualopt.kernels.places import making_on
from dualopt.optimizer.language.matrices import MatrixFunction
from dualopt.optimizer.state.placement import Peers
from dualopt.optimizer.step.gathering import Gathering, Split

# Bytes for a stack's variables. Only a GPU needs tall stacks to fill it.
_ROOM_ON_GPU, _ROOM_ON_CPU = 384 << 20, 64 << 20


class Stacks:
    """The programs of a step's matrix functions, and the memory that they share.

    Args:
        pipelines: Each of the step's pipelines, its number of parameters, and how those are split.
    """

    def __init__(
        self,
        device: Device,
        pipelines: Sequence[tuple[Pipeline, int, Split | None]],
        workspaces: Mapping[int, Workspace],
    ) -> None:
        self._device = device
        # One pipeline's functions lie apart, since a kernel may read the results of all.
        self._workspaces = workspaces
        self._plans: dict[tuple[int, MatrixFunction, int], Plan] = {}
        self._held: list[Array] = []
        self._gatherings: dict[tuple[int, int], Gathering] = {}
        pipelines = [own for own in pipelines if own[0].applies]
        self._heights = {id(own[0]): self._height(*own) for own in pipelines}
        self._plans.clear()
        dealt: Counter[Peers] = Counter()
        for pipeline, count, split in pipelines:
            for span in self.spans(pipeline, count):
                height = span.stop - span.start
                if split is not None:
                    gathering = Gathering(split, pipeline.applies, height, dealt[split.peers])
                    self._gatherings[id(pipeline), span.start] = gathering
                    dealt[split.peers] += height
                    height = gathering.count
                for at, step in enumerate(pipeline.applies if height else ()):
                    self._plan(at, step.function, height)
        # A workspace that grew later would leave the earlier calls with a buffer of their own.
        for (at, _, _), plan in sorted(self._plans.items(), key=lambda kv: -kv[1].layout.size):
            self._workspaces[at].lend(plan, plan.layout.size)
        if self._gatherings:
            self._staging = device.zeros((max(g.nbytes for g in self._gatherings.values()),), UINT8)

    def _plan(self, at: int, function: MatrixFunction, height: int) -> Plan:
        if (key := (at, function, height)) not in self._plans:
            with making_on(self._device):  # for the function's constants, such as `eye`
                program, results, _ = function.record(height)
            shapes = {name: feed._shape for name, feed in program._feeds.items()}
            self._plans[key] = Plan(program, self._workspaces[at], shapes, results)
        return self._plans[key]

    def _height(self, pipeline: Pipeline, count: int, split: Split | None) -> int:
        """Return how many parameters make a stack. Stacks are as even as they can be."""
        room = _ROOM_ON_CPU if self._device.is_host else _ROOM_ON_GPU
        if split is not None:
            return max(room // max(split.room_for_one(pipeline.applies), 1), 1) * split.peers.size
        applies = enumerate(pipeline.applies)
        if not (each := sum(self._plan(at, step.function, 1).layout.size for at, step in applies)):
            return count
        return -(-count // -(-count // max(room // each, 1)))

    def spans(self, pipeline: Pipeline, count: int) -> Iterator[slice]:
        """Yield the entries of each stack. Without matrix functions, all make one."""
        height = self._heights.get(id(pipeline), count)
        return (slice(at, min(at + height, count)) for at in range(0, count, height))

    def applier(self, pipeline: Pipeline, span: slice) -> Applier:
        """Return what binds a pipeline's functions for one stack."""
        device, height = self._device, span.stop - span.start
        gathering = self._gatherings.get((id(pipeline), span.start))

        def bind(step: Apply) -> tuple[Mapping[str, Column], Call]:
            self._held.append(asked := device.zeros((height,), BOOL))
            arrays, call = self._bound(pipeline, step, gathering.count if gathering else height)
            if gathering is not None:
                before, after = gathering.exchanges(device, self._staging, step, arrays)
                arrays = gathering.staged(device, self._staging, step)
                if step.function.always:
                    call = InTurn([before, call, after])
                else:
                    call = gathering.if_asked(device, asked, before, call, after)
            elif not step.function.always:
                call = InTurn([partial(self._if_asked, asked, call)])
            arrays[step.asked] = asked
            return {slot.name: self._starts(array) for slot, array in arrays.items()}, call

        return bind

    def _bound(self, pipeline: Pipeline, step: Apply, count: int) -> tuple[dict[Slot, Array], Call]:
        """Return a function's arrays for so many matrices, and the call that runs it."""
        if not count:
            return {}, NOTHING
        plan = self._plan(pipeline.applies.index(step), step.function, count)
        feeds, results = plan.buffers
        arrays = dict(zip(step.inputs, feeds, strict=True))
        arrays |= {slot: results[at] for at, slot in step.outputs.items()}
        return arrays, InTurn(_calls(plan))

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
