"""The one dispatch point: `apply` hands each op to the current mode, and notes it for autodiff."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, Protocol

import numpy as np

from dualopt.eager import autocast, capturing, generator
from dualopt.eager.op import Op
from dualopt.eager.origins import OneOfSeveral, Origin, undifferentiable
from dualopt.eager.tensor import Memory, Tensor, tick
from dualopt.eager.tracking import creating_graph, tracking
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOATS
from dualopt.kernels.places import device_at
from dualopt.kernels.settings import Scope, Setting


class Mode(Protocol):
    """All that differs between running ops and recording them."""

    def run(
        self, op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any], on: Device | None
    ) -> Tensor:
        """Return the result of an op."""

    def run_all(
        self, op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any], on: Device | None
    ) -> tuple[Tensor, ...]:
        """Return the results of an op that has several."""

    def write(self, op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any]) -> None:
        """Do an op that changes tensors."""

    def last_write(self, memory: Memory) -> int:
        """Return when an op of this mode last changed some memory."""

    def gradients(self, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        """Return the gradient that each tensor has got since it was last cleared."""

    def set_gradient(self, tensor: Tensor, gradient: Tensor) -> None:
        """Give a tensor a gradient."""

    def clear_gradients(self, tensors: Sequence[Tensor], *, set_to_zero: bool) -> None:
        """Take the tensors' gradients away."""

    def note_read(self, gradient: Tensor) -> None:
        """Note that `.grad` has given the user a gradient."""

    def replace_gradient(self, tensor: Tensor, gradient: Tensor) -> None:
        """Make `.grad` the very tensor that the user has set it to."""

    def require(self, gradient: Tensor, why: str, if_any: Sequence[Tensor] = ()) -> None:
        """Have a program raise in a run that lacks a gradient, unless it lacks all of `if_any`."""

    def cleared_gradient(self, tensor: Tensor) -> Tensor | None:
        """Return what `.grad` reads as for a tensor with no gradient."""

    def check_loss(self, loss: Tensor) -> None:
        """Raise unless the reverse walk can start from `loss` in this mode."""

    def shares(
        self, origin: Origin, pending: dict[Origin, Tensor]
    ) -> Iterable[tuple[Tensor, Tensor]]:
        """Visit an op in the reverse walk: return its `contributions`."""

    def end_walk(
        self, loss: Tensor, reached: list[Tensor], began: int, used_up: Sequence[Origin]
    ) -> None:
        """Note that the reverse walk has run from `loss`, and that it is done with some origins."""

    def end_grad(
        self, inputs: Sequence[Tensor], leaves: list[Tensor], began: int, used_up: Sequence[Origin]
    ) -> None:
        """Note that a walk has returned the gradients of `inputs`, in a graph with these leaves."""

    def check_hookable(self, tensor: Tensor) -> None:
        """Raise unless a tensor can be given a hook here."""

    def call_hook(self, hook: Callable[[Tensor], Tensor], gradient: Tensor) -> Tensor:
        """Return what a user's hook makes of a gradient."""

    def reached_from(self, loss: Tensor) -> list[Tensor] | None:
        """Return the leaves that the reverse walk reached from `loss`, if it has run."""

    def note_parameter(self, parameter: Tensor, initialize: Callable[[Tensor], None]) -> None:
        """Note how a new parameter got its values."""


class Tape(Protocol):
    """Is shown each op of a function whose values are to be computed again."""

    def run(
        self, op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any], on: Device | None
    ) -> tuple[Tensor, ...]:
        """Have the current mode run an op, and return its results."""


def common_device(name: str, inputs: Sequence[Tensor]) -> Device:
    """Return the one device on which an op's inputs lie."""
    found = None
    for tensor in inputs:
        device = tensor._device
        if device is not found and device is not None:
            if found is not None:
                raise ValueError(
                    f"{name} got tensors on {found.place.name} and on {device.place.name}. "
                    "Copy one over with to_tensor(x, place=...)."
                )
            found = device
    return found or device_at(None)


_array_of = attrgetter("_data")


@np.errstate(all="ignore")
def _compute(op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any], device: Device) -> Tensor:
    assert op.infer is not None
    arrays = tuple(map(_array_of, inputs))
    try:
        shape, dtype = op.infer(*arrays, **attrs)
    except ValueError as error:
        raise ValueError(f"{op.name}: {error}") from None
    if op.view and (view := op.view(device, shape, *arrays, **attrs)) is not None:
        return Tensor(view, device, inputs[0]._memory)
    if op.random:
        attrs = {**attrs, "key": generator.current().keys(1)[0]}
    assert op.forward is not None
    out = device.empty(shape, dtype)
    op.forward(device, out, *arrays, **attrs)
    return Tensor(out, device)


@np.errstate(all="ignore")
def _compute_all(
    op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any], device: Device
) -> tuple[Tensor, ...]:
    arrays = tuple(map(_array_of, inputs))
    specs = op.specs(arrays, attrs)
    if (views := op.views(device, [shape for shape, _ in specs], arrays, attrs)) is not None:
        return tuple([Tensor(view, device, inputs[0]._memory) for view in views])
    if op.random:
        attrs = {**attrs, "key": generator.current().keys(1)[0]}
    assert op.forward is not None
    outs = tuple([device.empty(shape, dtype) for shape, dtype in specs])
    op.forward(device, outs, *arrays, **attrs)
    return tuple([Tensor(out, device) for out in outs])


class _Eager:
    """The mode that runs each op at once."""

    def run(
        self, op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any], on: Device | None
    ) -> Tensor:
        device = on or common_device(op.name, inputs)
        if device.is_host:  # always active, and even an empty `with` shows on small tensors
            return _compute(op, inputs, attrs, device)
        with device.active():
            return _compute(op, inputs, attrs, device)

    def run_all(
        self, op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any], on: Device | None
    ) -> tuple[Tensor, ...]:
        device = on or common_device(op.name, inputs)
        if device.is_host:
            return _compute_all(op, inputs, attrs, device)
        with device.active():
            return _compute_all(op, inputs, attrs, device)

    def write(self, op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any]) -> None:
        assert op.forward is not None and op.writes is not None
        # An update has a tensor for each parameter, so each pass over them shows.
        device, now = inputs[0]._device if inputs else None, tick()
        arrays = [tensor._data for tensor in inputs if tensor._device is device]
        if device is None or len(arrays) < len(inputs):
            arrays, device = list(map(_array_of, inputs)), common_device(op.name, inputs)
        for tensor in op.writes(*inputs, **attrs):
            tensor._memory.written = now
        if device.is_host:
            return op.forward(device, None, *arrays, **attrs)
        with device.active():
            return op.forward(device, None, *arrays, **attrs)

    last_write = staticmethod(attrgetter("written"))  # called for each operand of a reverse walk

    def gradients(self, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        return [t._grad if type(t._cleared) is bool else self._written_zeros(t) for t in tensors]

    def _written_zeros(self, tensor: Tensor) -> Tensor | None:
        """The zeros that a cleared `.grad` reads as become a gradient once they are written to."""
        zeros = tensor._cleared
        return zeros if isinstance(zeros, Tensor) and zeros._memory.written else None

    def set_gradient(self, tensor: Tensor, gradient: Tensor) -> None:
        tensor._grad, tensor._cleared = gradient, False

    def clear_gradients(self, tensors: Sequence[Tensor], *, set_to_zero: bool) -> None:
        for tensor in tensors:
            if tensor._grad is not None or tensor._cleared is not False:
                tensor._grad, tensor._cleared = None, bool(set_to_zero)

    def note_read(self, gradient: Tensor) -> None:
        pass

    def replace_gradient(self, tensor: Tensor, gradient: Tensor) -> None:
        self.set_gradient(tensor, gradient)

    def require(self, gradient: Tensor, why: str, if_any: Sequence[Tensor] = ()) -> None:
        pass

    def cleared_gradient(self, tensor: Tensor) -> Tensor | None:
        if tensor._cleared is True:
            device = tensor._device
            tensor._cleared = Tensor(device.zeros(tensor._shape, tensor._dtype), device)
        return None if isinstance(tensor._cleared, bool) else tensor._cleared

    def check_loss(self, loss: Tensor) -> None:
        _ = loss._data  # a variable has none, and says so

    def shares(
        self, origin: Origin, pending: dict[Origin, Tensor]
    ) -> Iterable[tuple[Tensor, Tensor]]:
        return origin.contributions(pending, self)

    def end_walk(
        self, loss: Tensor, reached: list[Tensor], began: int, used_up: Sequence[Origin]
    ) -> None:
        if loss._origin is not None:
            loss._origin.reached = reached
        for origin in used_up:
            origin.free()

    def end_grad(
        self, inputs: Sequence[Tensor], leaves: list[Tensor], began: int, used_up: Sequence[Origin]
    ) -> None:
        for origin in used_up:
            origin.free()

    def check_hookable(self, tensor: Tensor) -> None:
        pass

    def call_hook(self, hook: Callable[[Tensor], Tensor], gradient: Tensor) -> Tensor:
        return hook(gradient)

    def reached_from(self, loss: Tensor) -> list[Tensor] | None:
        return None if loss._origin is None else loss._origin.reached

    def note_parameter(self, parameter: Tensor, initialize: Callable[[Tensor], None]) -> None:
        pass


def mark_written(memories: Sequence[Memory]) -> None:
    """Note that these are being changed now, so that a later reverse walk refuses older uses."""
    now = tick()
    for memory in memories:
        memory.written = now


EAGER: Mode = _Eager()
mode: Setting[Mode] = Setting("mode", EAGER)
taping: Setting[Tape | None] = Setting("taping", None)


def in_mode(chosen: Mode) -> Scope:
    """Hand the ops of the body to `chosen`."""
    return Scope((mode, chosen), (capturing.watcher, None))


def results_of(
    current: Mode, op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any], on: Device | None
) -> tuple[Tensor, ...]:
    """Have a mode run any op, with no cast and no note for autodiff."""
    if op.several:
        return current.run_all(op, inputs, attrs, on)
    return (current.run(op, inputs, attrs, on),)


def apply(op: Op, *inputs: Tensor, on: Device | None = None, **attrs: Any) -> Tensor:
    """Run or record an op. `on` is the result's device, where the inputs do not decide it."""
    if (cast := autocast.policy.get()) is not None and op.computes:
        inputs = cast(op.name, inputs)
    if (tape := taping.get()) is None:
        result = mode.get().run(op, inputs, attrs, on)
    else:
        (result,) = tape.run(op, inputs, attrs, on)
    if not tracking.get():
        return result
    if op.gradient is None:
        return _without_gradient(op, inputs, result)
    wanted = [not x.stop_gradient and x._dtype in FLOATS for x in inputs]
    if True in wanted and result._dtype in FLOATS:
        result._origin = Origin(op, inputs, attrs, wanted, result.detach(), tick())
        result.stop_gradient = False
    return result


def apply_all(
    op: Op, *inputs: Tensor, on: Device | None = None, **attrs: Any
) -> tuple[Tensor, ...]:
    """Run or record an op that has several results."""
    if (cast := autocast.policy.get()) is not None and op.computes:
        inputs = cast(op.name, inputs)
    if (tape := taping.get()) is None:
        results = mode.get().run_all(op, inputs, attrs, on)
    else:
        results = tape.run(op, inputs, attrs, on)
    if not tracking.get():
        return results
    if op.gradients is None:
        return tuple([_without_gradient(op, inputs, result) for result in results])
    wanted = [not x.stop_gradient and x._dtype in FLOATS for x in inputs]
    if True in wanted:
        OneOfSeveral.note(op, inputs, attrs, wanted, results)
    return results


def _without_gradient(op: Op, inputs: Sequence[Tensor], result: Tensor) -> Tensor:
    """Keep a term of a second derivative from going missing."""
    if op.constant or not creating_graph():
        return result
    return undifferentiable(result, inputs, f"{op.name} has no gradient")


def apply_write(op: Op, inputs: Sequence[Tensor], **attrs: Any) -> None:
    """Run or record an op that changes tensors and has no result."""
    mode.get().write(op, inputs, attrs)
