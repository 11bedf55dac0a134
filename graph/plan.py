"""The plan of a run: for one set of feed shapes and fetches, calls bound to their buffers."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dualopt.eager import generator
from dualopt.eager.dispatch import mark_written
from dualopt.eager.shapes import Shape
from dualopt.eager.tensor import Scalar, Tensor
from dualopt.graph.passes import optimize
from dualopt.graph.passes.buffers import reuse_buffers
from dualopt.graph.plan_cache import PlanCache
from dualopt.graph.program import Instruction, Program
from dualopt.graph.variable import Variable
from dualopt.kernels.device import Call, Device
from dualopt.kernels.dtypes import UINT8
from dualopt.kernels.launch import Array
from dualopt.kernels.locks import fork_safe


class Workspace:
    """The one buffer that an executor's plans share, and the lock under which they take turns."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.lock = fork_safe(threading.RLock())
        self._buffer = device.empty((0,), UINT8)
        self._users: weakref.WeakSet[Plan] = weakref.WeakSet()

    def lend(self, user: Plan, size: int) -> Array:
        """Return at least `size` bytes. If the buffer has to grow, earlier users lose it."""
        if size > self._buffer.size:
            self.release()
            self._buffer = self.device.zeros((size,), UINT8)
        self._users.add(user)
        return self._buffer

    def release(self) -> None:
        """Free the buffer."""
        with self.lock:
            while self._users:
                self._users.pop()._bound = None
            self._buffer = self.device.empty((0,), UINT8)


class _Bound(NamedTuple):
    inputs: list[Array]
    calls: list[Call]
    outputs: list[Array]
    followers: PlanCache[Plan]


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
        self._workspace = workspace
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
        self.steps = [step for step in routine.steps if step.result not in routine.views]
        """The steps that cost a call."""
        self._written = list(routine.written)
        # A run takes a draw for each random op recorded, pruned or not, as eager mode would.
        random = (step.time for step in program._instructions if step.op.random)
        self._draws = {recorded: draw for draw, recorded in enumerate(random)}
        self._keys: list[int] = []
        self._bound: _Bound | None = None

    def is_current(self) -> bool:
        """Return whether its tensors keep their arrays, and its updates write the same ones."""
        routine = self.routine
        return all(t._data is array for t, array in self._arrays.items()) and routine.written == {
            routine.memory(tensor) for step in routine.steps for tensor in step.targets
        }

    def _bind(self) -> _Bound:
        routine, device = self.routine, self._workspace.device
        buffer = self._workspace.lend(self, self.layout.size)
        arrays: dict[Tensor | None, Array] = {
            tensor: device.carve(buffer, offset, tensor._shape, tensor._dtype)
            for tensor, offset in self.layout.offsets.items()
        }

        def array(tensor: Tensor) -> Array:
            if isinstance(tensor, Variable):
                return arrays[tensor]
            return self._arrays.get(tensor, tensor._data)

        calls = []
        for step in routine.steps:
            with step.blamed():
                inputs = [array(tensor) for tensor in step.inputs]
                if step.result in routine.views:
                    assert step.op.view is not None and step.result is not None
                    view = step.op.view(device, step.result._shape, *inputs, **step.attrs)
                    arrays[step.result] = view
                else:
                    calls.append(self._call(step, device, arrays.get(step.result), *inputs))
        feeds = [arrays[feed] for feed in routine.feeds.values()]
        self._bound = _Bound(feeds, calls, list(map(array, routine.fetches)), PlanCache())
        return self._bound

    @property
    def followers(self) -> PlanCache[Plan]:
        """The plans that read the fetched buffers in place. They are dropped when those move."""
        return (self._bound or self._bind()).followers

    def _call(self, step: Instruction, *arguments: Any) -> Call:
        if step.op.bind is not None:
            return step.op.bind(*arguments, **step.attrs)
        assert step.op.forward is not None
        call = partial(step.op.forward, *arguments, **step.attrs)
        if step.op.random:
            return partial(_with_key, call, self._keys, self._draws[step.time])
        return call

    @np.errstate(all="ignore")
    def run(
        self,
        feeds: Iterable[Array],
        deliver: Callable[[Array], Any],
        seconds: list[float] | None = None,
    ) -> list[Any]:
        """Run once, and return what `deliver` makes of each fetched buffer.

        Args:
            feeds: In the order of the shapes that the plan was made for.
            seconds: A list to which the time of each of `steps` is appended.
        """
        device = self._workspace.device
        with self._workspace.lock:
            inputs, calls, outputs, _ = self._bound or self._bind()
            for target, array in zip(inputs, feeds, strict=True):
                device.write(target, array)
            if self._draws:
                self._keys[:] = generator.current().keys(len(self._draws))
            mark_written(self._written)
            if seconds is not None:
                calls = [partial(_timed, call, device, seconds) for call in calls]
            try:
                for call in calls:
                    call()
            except Exception as error:
                self.steps[calls.index(call)].blame(error)
                raise
            return [deliver(array) for array in outputs]


def _with_key(call: Callable[..., None], keys: list[int], draw: int) -> None:
    call(key=keys[draw])


def _timed(call: Call, device: Device, seconds: list[float]) -> None:
    began = time.perf_counter()
    call()
    device.wait()
    seconds.append(time.perf_counter() - began)
