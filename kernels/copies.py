"""Bound calls that move values without arithmetic: copies, fills and exact conversions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dualopt.kernels.calls import NOTHING, Call, in_turn
from dualopt.kernels.device import Device, binder
from dualopt.kernels.dtypes import UINT8, UINT16, UINT32, UINT64, DType
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import bind_pointwise, unchanged

_BITS = {dtype.itemsize: dtype for dtype in (UINT8, UINT16, UINT32, UINT64)}


def runs_on_host_now(device: Device) -> bool:
    """Return whether a call is for one eager run on the CPU, where NumPy saves compiling."""
    return device.is_host and binder.get() is None


def as_bits(x: Any) -> Any:
    """Return a view of an array or a NumPy number as unsigned integers, which keeps NaNs' bits."""
    return x.view(_BITS[x.dtype.itemsize])


def bind_copy(device: Device, out: Array, x: Any) -> Call:
    """Return the call that fills `out`, of any strides, with an array or a NumPy number.

    `x` is broadcast, and converted as by a formula. It must not overlap `out`.
    """
    if not out.size:
        return NOTHING
    if x.dtype != out.dtype:
        return bind_pointwise(device, unchanged, out, x)
    if runs_on_host_now(device):
        return partial(out.__setitem__, ..., x)
    return bind_pointwise(device, unchanged, as_bits(out), as_bits(x))


def bind_fill(device: Device, out: Array, value: float) -> Call:
    """Return the call that fills `out` with a number."""
    return bind_copy(device, out, np.array(value).astype(out.dtype)[()])


def dense(device: Device, x: Array, dtype: DType | None = None) -> tuple[Array, Call]:
    """Return `x` as a C-contiguous array, in scratch if need be, and the call that fills that."""
    if x.flags.c_contiguous and (dtype is None or dtype == x.dtype):
        return x, NOTHING
    copy = device.scratch(x.shape, x.dtype if dtype is None else dtype)
    return copy, bind_copy(device, copy, x)


def bind_into(device: Device, out: Array, dtype: DType, bind: Callable[[Array], Call]) -> Call:
    """Return the call of `bind(array)`, which fills an array of `dtype`, to end up in `out`."""
    if out.dtype == dtype:
        return bind(out)
    wide = device.scratch(out.shape, dtype)
    return in_turn(bind(wide), bind_copy(device, out, wide))
