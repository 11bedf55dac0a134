"""Ops that change a tensor in place. Autodiff does not follow them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dualopt.eager import capturing
from dualopt.eager.dispatch import EAGER, apply, apply_write, in_mode
from dualopt.eager.op import Op
from dualopt.eager.ops.creation import checked_cast, clone, constant, place_of, refuse_raw_bits
from dualopt.eager.ops.indexing import getitem, positions_along
from dualopt.eager.ops.layout import EXPAND, reshape_to
from dualopt.eager.ops.operands import Operand, as_tensor
from dualopt.eager.ops.ranges import check_array, may_overflow
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import is_grad_enabled, no_grad
from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.copies import as_bits, bind_copy, runs_on_host_now
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOATS
from dualopt.kernels.ir import trace
from dualopt.kernels.ir.trace import Value
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import bind_pointwise

_READ_ONLY = "this tensor's memory is read-only. Write to a clone() of it."


def _write_at(device: Device, target: Array, value: Array, positions: Array) -> None:
    device.wait()  # the positions mean nothing if their range check has failed
    changed, flat = device.copy(target), positions.reshape(-1)
    # Of repeated positions the last wins. A GPU would let any of them.
    order = device.xp.argsort(flat, kind="stable")
    last = device.xp.searchsorted(flat[order], flat, side="right") - 1
    changed.reshape(-1)[flat] = value.reshape(-1)[order[last]]
    target[...] = changed


def _unless_faulty(fault: Value, old: Value, new: Value) -> Value:
    return trace.where(fault == 0, new, old)


def _bind_write(
    device: Device, out: None, target: Array, value: Array, *positions: Array, guarded: bool = False
) -> Call:
    if not device.is_writable(target):
        raise ValueError(_READ_ONLY)
    if positions:
        return partial(_write_at, device, target, value, *positions)
    if not target.size or runs_on_host_now(device):
        return bind_copy(device, target, value)
    calls = []
    if not isinstance(value, np.generic) and device.xp.may_share_memory(target, value):
        given, value = value, device.scratch(value.shape, value.dtype)
        calls.append(bind_copy(device, value, given))
    if device.is_host or not guarded:
        return in_turn(*calls, bind_copy(device, target, value))
    old, fault = as_bits(target), device.fault[0, ...]
    return in_turn(*calls, bind_pointwise(device, _unless_faulty, old, fault, old, as_bits(value)))


WRITE = Op("write", bind=_bind_write, writes=lambda target, *rest: [target])
GUARDED_WRITE = Op("guarded_write", bind=partial(_bind_write, guarded=True), writes=WRITE.writes)
"""A write that, like an update, does nothing between a failed range check and its error."""


def _source(x: Tensor, value: Operand) -> Tensor:
    """Return what is to be written into `x` as a tensor, if no gradient would be lost by it."""
    if isinstance(value, Tensor):
        source = value
    else:
        refuse_raw_bits(value, x._dtype)
        source = constant(value, x._dtype, place_of(x))
    if is_grad_enabled() and not (x.is_leaf and source.stop_gradient):
        raise RuntimeError(
            "gradients do not flow through a write in place. Compute a new tensor, as with "
            "where() or concat(), or write under no_grad()."
        )
    return source


def _broadcast_for(source: Tensor, target: Tensor) -> Tensor:
    while source.ndim > target.ndim and source._shape[0] == 1:
        source = reshape_to(source, source._shape[1:])
    source = checked_cast(source, target._dtype)
    return source if source._shape == target._shape else apply(EXPAND, source, to=target._shape)


def assign(x: Operand, output: Tensor | None = None) -> Tensor:
    """Return a copy of `x`, or write `x` into `output`. In a program it writes on each run."""
    if output is None:
        return clone(as_tensor(x))
    source = _source(output, x)
    with no_grad():
        op = GUARDED_WRITE if may_overflow(source._dtype, output._dtype) else WRITE
        apply_write(op, (output, _broadcast_for(source, output)))
    return output


def guarded_assign(x: Tensor, output: Tensor) -> None:
    """Write `x` into `output`, of the same form, unless a range check's error is pending."""
    apply_write(GUARDED_WRITE, (output, x))


def setitem(x: Tensor, key: Any, value: Operand) -> None:
    """Write `value` into the elements that `x[key]` names."""
    source = _source(x, value)
    with no_grad():
        part = getitem(x, key)
        if part._memory is x._memory:
            assign(source, part)
        else:
            positions = getitem(reshape_to(positions_along(x.size, x), x._shape), key)
            apply_write(WRITE, (x, _broadcast_for(source, part), positions))


def check_value(x: Tensor, value: Any) -> None:
    """Raise unless `set_value` can put `value` into `x`."""
    data = x._data  # a variable has none, and says so
    given = value if isinstance(value, Tensor) else np.asarray(value)
    if tuple(given.shape) != x._shape:
        raise ValueError(f"the value has shape {tuple(given.shape)}, but the tensor has {x._shape}")
    if given.dtype not in FLOATS and given.dtype.kind not in "biu":
        raise TypeError(f"the value must hold real numbers, got {given.dtype}")
    if given.dtype in FLOATS and x._dtype not in FLOATS:
        raise TypeError(f"the value has dtype {given.dtype}, but the tensor has {x._dtype}")
    refuse_raw_bits(given, x._dtype)
    if may_overflow(given.dtype, x._dtype):
        check_array(np.asarray(given), x._dtype)
    if not x._device.is_writable(data):
        raise ValueError(_READ_ONLY)


def set_value(x: Tensor, value: Any) -> None:
    """Replace the elements with those of an array or tensor of the same shape, at once.

    A program does not record it: use `assign` for that. A `to_static` function does.
    """
    if capturing.watcher.get() is not None:
        with no_grad():
            assign(value, x)
        return
    check_value(x, value)
    with in_mode(EAGER), no_grad():
        elsewhere = isinstance(value, Tensor) and value._device is not x._device
        assign(value.numpy() if elsewhere else value, x)


def in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return the method that writes a function's result back into its first argument."""

    def method(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        for operand in (x.detach(), *args, *kwargs.values()):
            if isinstance(operand, Tensor):
                _source(x, operand)
        result = function(x.detach(), *args, **kwargs)
        if result._dtype in FLOATS and x._dtype not in FLOATS:
            raise TypeError(f"a {result.dtype} result cannot be written into {x.dtype} in place")
        return assign(result, x)

    method.__doc__ = f"Do `{function.__name__}` in place."
    return method
