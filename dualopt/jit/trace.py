"""A trace: one recording of a function, and how a call goes through it."""

from collections.abc import Callable, Container, Sequence
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Any

import numpy as np

from dualopt.eager import capturing
from dualopt.eager.dispatch import EAGER, common_device, in_mode, mark_written
from dualopt.eager.ops.operands import as_tensor
from dualopt.eager.regions import used_up
from dualopt.eager.shapes import FreeDim
from dualopt.eager.sparse import Parts, parts_of, rows_of
from dualopt.eager.tensor import Memory, Tensor
from dualopt.graph.layouts import copy_alike
from dualopt.graph.nests import flatten, rebuild
from dualopt.graph.plan import Timing
from dualopt.graph.variable import Variable, foreign, source_of
from dualopt.jit.arguments import Arguments
from dualopt.jit.assumptions import IncomingGradients, UsedTensors
from dualopt.jit.attributes import Attribute
from dualopt.jit.changes import Changes
from dualopt.jit.feeds import carry, declare, feed_form
from dualopt.jit.frames import Frame, Frames, Runnable
from dualopt.jit.guards import Guard, Guards
from dualopt.jit.hooks import HookDuties
from dualopt.jit.recorder import Capturer
from dualopt.jit.reverse import Failed, ForwardRun, Reverse
from dualopt.kernels.launch import Array
from dualopt.nn.layer import watching_layers

_memory_of = attrgetter("_memory")


def _in_place(array: Array) -> Array:
    return array


def _sharing_error() -> ValueError:
    return ValueError(
        "an argument shares memory with another tensor that the to_static function uses, "
        "and it changes one of them, which the other would not see. Pass a clone() of it."
    )


class Trace:
    """A function's program for one signature and one state of what it looks at.

    Args:
        carried: Attributes whose tensors the function replaces in each call, as a running mean
            or a recurrent state. They are fed like arguments, so that one program serves.
    """

    def __init__(
        self, function: Callable[..., Any], arguments: Arguments, carried: Sequence[Attribute]
    ) -> None:
        stand_ins: dict[Tensor, Tensor] = {}
        recorder, results = Capturer(stand_ins), list[Any]()
        distinct = {(id(a.owner), a.name): a for a in carried}
        self._carried = [a for a in distinct.values() if feed_form(a) is not None]
        with in_mode(recorder):
            try:
                args, kwargs = rebuild(arguments.outline, declare(arguments, stand_ins))
                forms = [carry(attribute, recorder, stand_ins) for attribute in self._carried]
                with watching_layers():
                    capturing.watcher.set(recorder)
                    self._outline = flatten(function(*args, **kwargs), results)
                capturing.watcher.set(None)
                changes = recorder.attributes.undo()
            except BaseException:  # an interrupt may come during the first undo too
                recorder.attributes.undo()
                raise
            self._changes = Changes(recorder.attributes, *changes)
            self._results = [as_tensor(x) if isinstance(x, FreeDim) else x for x in results]
            self._outgoing = recorder.outgoing()
            self._outgoing_parts = Parts(list(self._outgoing.values()))
            self._sparse_left = [x for x in dict.fromkeys(self._variables_left()) if rows_of(x)]
            self._sparse_parts = Parts(self._sparse_left)
        self.program, self.call = recorder.main, arguments._replace(tensors=[])
        self._arguments = list(stand_ins)
        recorder.values.check_shared(self.program._backward.written)
        guards = [*forms, *recorder.guards()]
        self._unsure = recorder.values.unsure(self.program._backward.written)
        read = {tensor._memory for tensor in recorder.values.guards}
        rebound = (a for a, held in recorder.attributes.rebound if held._memory not in read)
        self.rebound = [*self._carried, *rebound]
        """The attributes that a later trace should carry."""
        captured = self.program._captured()
        self._used = UsedTensors(recorder, [*captured, *self._outgoing], stand_ins)
        self._incoming = IncomingGradients(recorder, self._arguments)
        self._note_traffic(recorder)
        self._guards = Guards([*guards, *self._reverse.guards])
        usable = bool(self._reverse.usable)
        self._hook_duties = HookDuties(recorder, self._arguments, is_differentiable=usable) or None
        self._read_after_write = read | self._used_after_write(captured) if self._changed else set()
        self.device = common_device("a to_static function", [*stand_ins.values(), *captured])
        self.needs_only_values = self._needs_only_values()
        """Whether `run_on_values` can serve a call, and `holds` looks at no argument."""

    def _needs_only_values(self) -> bool:
        touched = {*self._variables_left(), *self._clearings.leaves}
        return (
            not (self._carried or self._used.flipped or self._incoming.of_arguments)
            and not (self._reverse.usable or self._reverse.failures or self._hook_duties)
            and touched.isdisjoint(self._arguments)
            and (len(self._feeds), len(self._fetches)) == (len(self._arguments), len(self._outputs))
        )

    def _variables_left(self) -> list[Variable]:
        """Return the variables that the function returned, or put in attributes."""
        return [x for x in (*self._results, *self._changes.variables) if isinstance(x, Variable)]

    def _note_traffic(self, recorder: Capturer) -> None:
        """Note what a run is fed, and what it fetches: results, gradients and changed arguments."""
        self._feeds = list(self.program._feeds.values())
        written = self.program._backward.written
        self._changed = [at for at, feed in enumerate(self._feeds) if feed._memory in written]
        self._exclusive = {*written, *(leaf._memory for leaf in self._outgoing)}
        self._clearings = recorder.clearings
        unfetched = {*self._arguments, *self._sparse_left}
        left = dict.fromkeys([*self._variables_left(), *self._sparse_parts.tensors])
        self._outputs = [x for x in left if x not in unfetched]
        for variable in self._variables_left():
            if variable._source not in self.program._variables:
                raise ValueError(f"to_static cannot keep or return a value: {foreign(variable)}")
        self._reverse = Reverse(self.program, self._outputs)
        changed = (self._feeds[at] for at in self._changed)
        copied = (*self._outputs, *self._outgoing_parts.tensors, *changed)
        self._fetches = list(map(source_of, copied))

    def _used_after_write(self, captured: list[Tensor]) -> set[Memory]:
        """Return the memory that a run may read once it has written to a feed."""
        changed = {self._feeds[at]._memory for at in self._changed}
        used = [*self._fetches, *(captured if self._reverse.usable else ())]
        written = False
        for step in self.program._instructions:
            writes = not changed.isdisjoint(map(_memory_of, step.targets))
            if written or (writes and step.blocks):
                used += step.reads
            written = written or writes
        return set(map(_memory_of, used))

    def _with_carried(self, tensors: list[Tensor]) -> list[Tensor]:
        return [*tensors, *map(Attribute.get, self._carried)] if self._carried else tensors

    def broken_guard(self) -> Guard | None:
        """Return an assumption about an attribute or a value that no longer holds, if any."""
        return self._guards.broken()

    def holds(self, tensors: list[Tensor]) -> bool:
        """Return whether the function would record the same again."""
        return (
            self._used.hold()
            and self._guards.broken() is None
            and self._incoming.hold(self._with_carried(tensors))
        )

    def _fed(self, tensors: list[Tensor]) -> list[Tensor]:
        fed = tensors
        if len(self._feeds) > len(tensors):
            found = self._incoming.current(tensors)
            fed = [*tensors, *(part for g in found if g is not None for part in parts_of(g))]
        memories, shared = list(map(_memory_of, fed)), False
        for at in self._changed:
            shared |= memories.count(memories[at]) > 1 or memories[at] in self._read_after_write
            if not self.device.is_writable(fed[at]._data):
                raise ValueError("the to_static function writes to an argument that is read-only")
        if shared or not self._exclusive.isdisjoint(memories):
            raise _sharing_error()
        return fed

    def _staged(self, frame: Frame, arrays: list[Array]) -> Runnable:
        return frame.staged(self.program, self._feeds, arrays, self._fetches, self._reverse.saved)

    def staged(self, frame: Frame, tensors: list[Tensor]) -> Runnable:
        """Return the plan that a call would run."""
        arrays = [tensor._data for tensor in self._fed(self._with_carried(tensors))]
        with self.device.active():
            return self._staged(frame, arrays)

    def run(
        self, frames: Frames, tensors: list[Tensor], timings: list[Timing] | None = None
    ) -> Any:
        """Do what a call of the function does, and return what it returns."""
        tensors = self._with_carried(tensors)
        device, fed = self.device, self._fed(tensors)
        actual = dict(zip(self._arguments, tensors, strict=True))
        end = None if self._hook_duties is None else self._hook_duties.begin(actual)
        for (
            tensor,
            frozen,
        ) in self._used.flipped.items():  # before the run, whose updates look at them
            actual.get(tensor, tensor).stop_gradient = frozen
        arrays, frame = [tensor._data for tensor in fed], frames.take()
        with device.active():
            staged = self._staged(frame, arrays)
            fetched = self._run(staged, arrays, _in_place, actual, timings)
            copies = [Tensor(copy_alike(device, a), device) for a in fetched[: len(self._fetches)]]
        first = len(self._outputs)
        self._leave(copies[first:], fed, actual, {at - first for at in staged.absent})
        if self._reverse.usable:
            call = ForwardRun(self._reverse, frames, frame, staged, dict(actual))
        else:
            frames.give_back(frame)
        for at, variable, tensor in zip(count(), self._outputs, copies):
            actual[variable] = tensor
            if at in self._reverse.usable:
                call.adopt(at, tensor)
            elif at in self._reverse.failures:
                Failed(self._reverse.failures[at]).adopt(at, tensor)
            elif not variable.stop_gradient:
                tensor._origin, tensor.stop_gradient = used_up(), False
        if end is not None:
            end()
        return self._finish(actual)

    def run_on_values(self, frames: Frames, args: Sequence[Any]) -> Any:
        """Do as `run`, where `needs_only_values`. A host array goes straight to its buffer."""
        device, arrays = self.device, []
        for x in args:
            if type(x) is np.ndarray:
                arrays.append(np.asarray(x, order="C"))
            elif x._memory in self._exclusive:
                raise _sharing_error()
            else:
                arrays.append(x._data)
        frame = frames.take()
        actual: dict[Tensor, Tensor] = {}
        with device.active():
            staged = self._staged(frame, arrays)
            copies = self._run(staged, arrays, partial(copy_alike, device), actual)
        frames.give_back(frame)
        for at, variable in enumerate(self._outputs):
            tensor = actual[variable] = Tensor(copies[at], device)
            if not variable.stop_gradient:
                tensor._origin, tensor.stop_gradient = used_up(), False
        return self._finish(actual)

    def _run(
        self,
        staged: Runnable,
        arrays: list[Array],
        deliver: Callable[[Array], Array],
        actual: dict[Tensor, Tensor],
        timings: list[Timing] | None = None,
    ) -> list[Array]:
        """Run the program, and clear the gradients that it has cleared."""
        fetched = self._clearings.around(partial(staged.run, arrays, deliver, timings), actual)
        for at in staged.absent:
            if at < len(self._outputs):  # its zeros have no memory, and the caller may write
                fetched[at] = self.device.copy(fetched[at])
        return fetched

    def _finish(self, actual: dict[Tensor, Tensor]) -> Any:
        """Change attributes as the function did, and return its results."""
        if self._sparse_left:
            parts = map(actual.__getitem__, self._sparse_parts.tensors)
            actual.update(zip(self._sparse_left, self._sparse_parts.joined(parts), strict=True))
        self._changes.make(actual)
        for guard in self._unsure:
            if guard.read() != guard.value:
                raise RuntimeError(
                    f"this to_static function used {guard.what}, as it was before the step that "
                    "changed it. The call has run with that old value. Read it after the call."
                )
        results = [actual[x] if isinstance(x, Variable) else x for x in self._results]
        return rebuild(self._outline, iter(results))

    def _leave(
        self,
        values: list[Tensor],
        fed: list[Tensor],
        actual: dict[Tensor, Tensor],
        absent: Container[int],
    ) -> None:
        """Leave new gradients and changed arguments as an eager call does."""
        if not values:
            return
        gradients = self._outgoing_parts.present(values, absent)
        for leaf, gradient in zip(self._outgoing, gradients, strict=True):
            if gradient is not None:
                EAGER.set_gradient(actual.get(leaf, leaf), gradient)
        changed = values[len(self._outgoing_parts.tensors) :]
        for at, value in zip(self._changed, changed, strict=True):
            mark_written([fed[at]._memory])
            self.device.write(fed[at]._data, value._data)
