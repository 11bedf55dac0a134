"""A trace: one recording of a function, when it still holds, and how a call goes through it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from operator import attrgetter
from typing import Any

from dualopt.eager import capturing
from dualopt.eager.dispatch import EAGER, common_device, in_mode, mark_written
from dualopt.eager.ops.operands import as_tensor
from dualopt.eager.shapes import FreeDim
from dualopt.eager.tensor import Revision, Tensor
from dualopt.graph.recording import data
from dualopt.graph.variable import Variable, source_of
from dualopt.jit.arguments import Arguments, Input
from dualopt.jit.frames import Frame, Frames, Staged
from dualopt.jit.layouts import copy_alike
from dualopt.jit.nests import flatten, rebuild
from dualopt.jit.recorder import Capturer, has_had_gradient
from dualopt.jit.reverse import Call, Reverse, used_up
from dualopt.kernels.launch import Array

_is_frozen = attrgetter("stop_gradient")
_memory_of = attrgetter("_memory")
_kind = attrgetter("_dtype", "_device")


def _declare(arguments: Arguments, stand_ins: dict[Tensor, Tensor]) -> Iterator[Any]:
    """Yield the leaves with a feed in the place of each `Input`, and note what it stands for."""
    feeds: dict[int, Variable] = {}
    for leaf in arguments.leaves:
        if isinstance(leaf, Input) and leaf.position not in feeds:
            feed = data(leaf.name or f"x{leaf.position}", leaf.shape, leaf.dtype)
            feed.stop_gradient = leaf.stop_gradient
            feeds[leaf.position], stand_ins[feed] = feed, arguments.tensors[leaf.position]
        yield feeds[leaf.position] if isinstance(leaf, Input) else leaf


def _in_place(array: Array) -> Array:
    return array


class Trace:
    """A function's program for one signature and one state of what it looks at."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        stand_ins: dict[Tensor, Tensor] = {}
        recorder, results = Capturer(stand_ins), list[Any]()
        with in_mode(recorder):
            capturing.watcher.set(recorder)
            args, kwargs = rebuild(arguments.outline, _declare(arguments, stand_ins))
            self._outline = flatten(function(*args, **kwargs), results)
            self._results = [as_tensor(x) if isinstance(x, FreeDim) else x for x in results]
            self._outgoing = recorder.outgoing()
        self.program, self._constants = recorder.main, arguments.leaves
        self._arguments = list(stand_ins)
        self._note_assumptions(recorder)
        self._note_traffic(recorder)
        self.device = common_device("a to_static function", [*arguments.tensors, *self._captured])

    def _note_assumptions(self, recorder: Capturer) -> None:
        if any(t.stop_gradient != was for t, was in recorder.frozen_when_written.items()):
            raise RuntimeError(
                "a to_static function froze or unfroze a parameter after a step on it, which its "
                "later runs would not repeat. Do that outside it, or use detach()."
            )
        self._captured = self.program._captured()
        self._frozen = list(map(_is_frozen, self._captured))
        self._kinds, self._revision = list(map(_kind, self._captured)), Revision.number
        counts = [(owner, name, getattr(owner, name)) for owner, name in recorder.counters.values()]
        self._assumed = [(vars(o), name, x) for o, name, x in (*counts, *recorder.read.values())]
        self._left = [(vars(owner), name, x) for owner, name, x in recorder.left.values()]
        self._incoming = list(recorder.incoming)
        self._without_gradient = [feed is None for feed in recorder.incoming.values()]
        self._read_as_zeros = recorder.read_as_zeros
        asked = (*recorder.incoming, *recorder.read_as_zeros)
        self._arguments_have_gradients = any(isinstance(leaf, Variable) for leaf in asked)

    def _note_traffic(self, recorder: Capturer) -> None:
        """Note what a run is fed, and what it fetches: results first, and saved values last."""
        self._feeds = list(self.program._feeds.values())
        written = self.program._backward.written
        self._changed = [at for at, feed in enumerate(self._feeds) if feed._memory in written]
        self._exclusive = {*written, *(leaf._memory for leaf in self._outgoing)}
        self._cleared = recorder.cleared
        variables = (x for x in self._results if isinstance(x, Variable))
        given = set(self._arguments)
        self._outputs = [x for x in dict.fromkeys(variables) if x not in given]
        self._reverse = Reverse(self.program, self._outputs)
        changed = (self._feeds[at] for at in self._changed)
        copied = (*self._outputs, *self._outgoing.values(), *changed)
        self._fetches = [*map(source_of, copied), *self._reverse.saved]
        self._copies = len(copied)

    def _outside(self, leaves: list[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return leaves with this call's tensors in the places of the arguments' variables."""
        if not self._arguments_have_gradients:
            return leaves
        actual = dict(zip(self._arguments, tensors, strict=True))
        return list(map(actual.get, leaves, leaves))

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        """Return whether the function would record the same again."""
        if self._revision != Revision.number:
            if list(map(_kind, self._captured)) != self._kinds:
                return False
            self._revision = Revision.number
        for attributes, name, value in self._assumed:
            if attributes[name] != value:
                return False
        if self._read_as_zeros:
            leaves = self._outside(list(self._read_as_zeros), tensors)
            if list(map(has_had_gradient, leaves)) != list(self._read_as_zeros.values()):
                return False
        found = EAGER.gradients(self._outside(self._incoming, tensors))
        return [g is None for g in found] == self._without_gradient and self._frozen == list(
            map(_is_frozen, self._captured)
        )

    def _fed(self, tensors: list[Tensor]) -> list[Tensor]:
        fed = tensors
        if len(self._feeds) > len(tensors):
            found = EAGER.gradients(self._outside(self._incoming, tensors))
            fed = [*tensors, *(gradient for gradient in found if gradient is not None)]
        memories, shared = list(map(_memory_of, fed)), False
        for at in self._changed:
            shared |= memories.count(memories[at]) > 1
            if not self.device.is_writable(fed[at]._data):
                raise ValueError("the to_static function writes to an argument that is read-only")
        if shared or not self._exclusive.isdisjoint(memories):
            raise ValueError(
                "an argument shares memory with another tensor that the to_static function "
                "changes, and the program would not see that. Pass a clone() of it."
            )
        return fed

    def staged(self, frame: Frame, tensors: list[Tensor]) -> Staged:
        """Return the plan that a call would run."""
        arrays = [tensor._data for tensor in self._fed(tensors)]
        with self.device.active():
            return frame.staged(self.program, self._feeds, arrays, self._fetches)

    def run(self, frames: Frames, tensors: list[Tensor], seconds: list[float] | None = None) -> Any:
        """Do what a call of the function does, and return what it returns."""
        device, fed = self.device, self._fed(tensors)
        arrays, frame = [tensor._data for tensor in fed], frames.take()
        with device.active():
            staged = frame.staged(self.program, self._feeds, arrays, self._fetches)
            fetched = staged.run(arrays, _in_place, seconds)
            copies = [Tensor(copy_alike(device, a), device) for a in fetched[: self._copies]]
        actual = dict(zip(self._arguments, tensors, strict=True))
        self._leave(copies[len(self._outputs) :], fed, actual)
        if self._reverse.usable:
            call = Call(self._reverse, frames, frame, staged, fetched[self._copies :], dict(actual))
        else:
            frames.give_back(frame)
        for at, variable, tensor in zip(count(), self._outputs, copies):
            actual[variable] = tensor
            if not variable.stop_gradient:
                tensor._origin = call.origin_of(at) if at in self._reverse.usable else used_up()
                tensor.stop_gradient = False
        results = [actual[x] if isinstance(x, Variable) else x for x in self._results]
        return rebuild(self._outline, iter(results))

    def _leave(self, values: list[Tensor], fed: list[Tensor], actual: dict[Tensor, Tensor]) -> None:
        """Leave attributes, gradients and arguments as an eager call does."""
        for attributes, name, value in self._left:
            attributes[name] = value
        for leaf, zeros in self._cleared.items():
            tensor = actual.get(leaf, leaf)
            tensor._cleared = has_had_gradient(tensor) if zeros is None else zeros
            tensor._grad = None
        if not values:
            return
        for leaf, gradient in zip(self._outgoing, values, strict=False):
            EAGER.set_gradient(actual.get(leaf, leaf), gradient)
        for at, value in zip(self._changed, values[len(self._outgoing) :], strict=True):
            mark_written([fed[at]._memory])
            self.device.write(fed[at]._data, value._data)
