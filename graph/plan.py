"""The plan of a run: for one set of feed shapes and fetches, calls bound to their buffers."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dualopt.eager import generator
from dualopt.eager.dispatch import mark_written
from dualopt.eager.shapes import Shape
from dualopt.eager.tensor import Scalar, Tensor
from dualopt.graph.absent import is_absent
from dualopt.graph.instruction import Instruction
from dualopt.graph.passes import optimize
from dualopt.graph.passes.buffers import reuse_buffers
from dualopt.graph.plan_cache import PlanCache
from dualopt.graph.program import Program
from dualopt.graph.segments import Piece, as_call, run_pieces, segmented
from dualopt.graph.variable import Variable
from dualopt.graph.workspace import StepBinder, Workspace
from dualopt.kernels.calls import Call
from dualopt.kernels.cuda.tf32 import uses_tf32
from dualopt.kernels.device import Device, binder
from dualopt.kernels.launch import Array
from dualopt.kernels.settings import Scope


class _Bound(NamedTuple):
    inputs: list[Array]
    pieces: list[Piece]
    """A call for each of the plan's steps."""
    segments: list[Piece]
    """The same work, with what needs no host in segments."""
    run: Call
    outputs: list[Array]
    followers: PlanCache[Plan]


class Timing(NamedTuple):
    """The time that each of a plan's steps took in one run."""

    plan: Plan
    seconds: list[float]


class Plan:
    """A program made ready for a device. Views are taken once, here, and cost a run nothing."""

    def __init__(
        self,
        program: Program,
        workspace: Workspace,
        shapes: Mapping[str, Shape],
        fetches: Sequence[Tensor],
        known: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        self._workspace, self._tf32 = workspace, uses_tf32()
        self._fetches = fetches  # plans are found by the fetches' ids, which must stay theirs
        outside = (*program._captured(), *fetches)
        before = {t: t._data for t in outside if not isinstance(t, Variable)}
        self.routine = routine = optimize(program, workspace.device, shapes, fetches, known or {})
        used = (*(t for step in routine.steps for t in step.inputs), *routine.fetches)
        # Calls are bound to the arrays that were planned for, whatever another thread converts.
        self._arrays = {t: t._data for t in used if not isinstance(t, Variable | Scalar)}
        if any(before.get(t, array) is not array for t, array in self._arrays.items()):
            raise RuntimeError(
                "another thread converted a tensor while a program that uses it was being planned. "
                "Convert models between runs."
            )
        self.layout = reuse_buffers(routine)
        self.steps = [step for step in routine.steps if not routine.is_view(step)]
        """The steps that cost a call."""
        self.absent = {at for at, fetch in enumerate(routine.fetches) if is_absent(fetch)}
        """The positions of the fetches that are absent gradients."""
        self._written = list(routine.written)
        # A run takes a draw for each random op recorded, pruned or not, as eager mode would.
        random = (step.time for step in program._instructions if step.op.random)
        drawing = (recorded for recorded in random if recorded not in routine.skipped)
        self._draws = {recorded: draw for draw, recorded in enumerate(drawing)}
        keys = np.zeros(len(self._draws), np.int64)
        self._keys = workspace.device.mirror(keys) if self._draws else None
        self._bound: _Bound | None = None

    def is_current(self) -> bool:
        """Return whether its tensors keep their arrays, and its updates write the same ones."""
        if self._tf32 != uses_tf32():
            return False
        routine = self.routine
        return all(t._data is array for t, array in self._arrays.items()) and routine.written == {
            routine.memory(tensor) for step in routine.steps for tensor in step.targets
        }

    def unbind(self) -> None:
        """Let go of the workspace's buffer, and of the graphs that work in it."""
        self._bound = None

    @np.errstate(all="ignore")
    def _bind(self) -> _Bound:
        routine, workspace, device = self.routine, self._workspace, self._workspace.device
        buffer = workspace.lend(self, self.layout.size)
        arrays: dict[Tensor, Array] = {
            tensor: device.carve(buffer, offset, tensor._shape, tensor._dtype)
            for tensor, offset in self.layout.offsets.items()
        }

        def array(tensor: Tensor) -> Array:
            if isinstance(tensor, Variable):
                return arrays[tensor]
            return self._arrays.get(tensor, tensor._data)

        pieces = []
        for step in routine.steps:
            gaps = (buffer[gap] for gap in self.layout.gaps[step])
            with step.blamed(), Scope((binder, StepBinder(workspace, step, gaps))):
                inputs = [array(tensor) for tensor in step.inputs]
                if routine.is_view(step):
                    shapes = [result._shape for result in step.results]
                    views = step.op.views(device, shapes, inputs, step.attrs)
                    arrays.update(zip(step.results, views or (), strict=True))
                else:
                    outs = tuple(arrays[result] for result in step.results)
                    pieces.append(Piece(self._call(step, outs, inputs), step))
        feeds = [arrays[feed] for feed in routine.feeds.values()]
        outputs = list(map(array, routine.fetches))
        segments = segmented(device, pieces)
        self._bound = _Bound(feeds, pieces, segments, as_call(segments), outputs, PlanCache())
        return self._bound

    def _call(self, step: Instruction, outs: tuple[Array, ...], inputs: list[Array]) -> Call:
        op, attrs = step.op, step.attrs
        out = outs if op.several else outs[0] if outs else None
        if op.random:
            assert self._keys is not None
            attrs = {**attrs, "key": self._keys.array[self._draws[step.time], ...]}
        if op.bind is not None:
            return op.bind(self._workspace.device, out, *inputs, **attrs)
        assert op.forward is not None
        return partial(op.forward, self._workspace.device, out, *inputs, **attrs)

    @property
    def followers(self) -> PlanCache[Plan]:
        """The plans that read the fetched buffers in place. They are dropped when those move."""
        return (self._bound or self._bind()).followers

    @property
    def buffers(self) -> tuple[list[Array], list[Array]]:
        """The arrays of the feeds and of the fetches, for one who makes the calls of `pieces`."""
        bound = self._bound or self._bind()
        return bound.inputs, bound.outputs

    @property
    def pieces(self) -> list[Piece]:
        """Each of `steps`, with its call."""
        return (self._bound or self._bind()).pieces

    @property
    def segments(self) -> list[Piece]:
        """What a run calls: segments, and between them the calls that need the host."""
        return (self._bound or self._bind()).segments

    def run(
        self,
        feeds: Iterable[Array],
        deliver: Callable[[Array], Any],
        timings: list[Timing] | None = None,
    ) -> list[Any]:
        """Run once, and return what `deliver` makes of each fetched buffer.

        Args:
            feeds: In the order of the shapes that the plan was made for.
            timings: A list to which this run's times are appended. The steps then run apart.
        """
        device = self._workspace.device
        with self._workspace.lock:
            inputs, pieces, _, run, outputs, _ = self._bound or self._bind()
            for target, array in zip(inputs, feeds, strict=True):
                device.write(target, array)
            if self._keys is not None:
                self._keys.host.view(np.uint64)[:] = generator.current().keys(len(self._draws))
                self._keys.push()
            mark_written(self._written)
            if timings is None:
                run()
            else:
                timings.append(Timing(self, seconds := list[float]()))
                run_pieces([Piece(partial(_timed, c, device, seconds), step) for c, step in pieces])
            return list(map(deliver, outputs))


def _timed(call: Call, device: Device, seconds: list[float]) -> None:
    began = time.perf_counter()
    call()
    device.wait()
    seconds.append(time.perf_counter() - began)
