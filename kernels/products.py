"""Matrix products by a device's array library, which computes half precision in float32."""

from __future__ import annotations

import operator
from functools import partial
from typing import TYPE_CHECKING

from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.dtypes import BOOL, FLOAT32, HALVES
from dualopt.kernels.launch import Array

if TYPE_CHECKING:
    from dualopt.kernels.device import Device


def _for_blas(x: Array) -> Array:
    """Return matrices whose rows or columns are dense. For others NumPy has a far slower loop."""
    (rows, columns), (down, across) = x.shape[-2:], x.strides[-2:]
    if 1 in (rows, columns):  # the stride of an axis of size 1 means nothing
        return x if (across if rows == 1 else down) == x.itemsize else x.copy(order="C")
    dense_rows = across == x.itemsize and down >= columns * across
    dense_columns = down == x.itemsize and across >= rows * down
    return x if dense_rows or dense_columns else x.copy(order="C")


def _apart(device: Device, x: Array, y: Array) -> Array:
    """Return `y`, copied if it may be `x` transposed: for that, BLAS has a routine of other bits.

    The copy has the bits of a `y` that lay elsewhere, so it cannot matter whether the two share.
    """
    mirrored = (x.shape[-2], *x.strides[-2:]) == (y.shape[-1], *y.strides[:-3:-1])
    if not (mirrored and min(x.shape[-2:]) > 1 and device.xp.may_share_memory(x, y)):
        return y
    by_rows = y.strides[-1] == y.itemsize
    return y.copy(order="C") if by_rows else y.swapaxes(-1, -2).copy(order="C").swapaxes(-1, -2)


def _multiply(device: Device, out: Array, x: Array, y: Array) -> None:
    if out.dtype in HALVES:
        wide = device.empty(out.shape, FLOAT32)
        _multiply(device, wide, x.astype(FLOAT32), y.astype(FLOAT32))
        out[...] = wide
        return
    if x.ndim > 2 and y.ndim == 2 and out.size and x.size and out.flags.c_contiguous:
        x, out = x.reshape(-1, x.shape[-1]), out.reshape(-1, out.shape[-1])  # one large product
    x = _for_blas(x)
    device.matmul(x, _apart(device, x, _for_blas(y)), out)


def _is_packed(x: Array) -> bool:
    return bool(x.flags.c_contiguous or x.flags.f_contiguous)


def _add(device: Device, out: Array, bias: Array) -> Call:
    from dualopt.kernels.pointwise import bind_pointwise  # noqa: PLC0415 - it imports `Device`

    if out.dtype == BOOL or (out.size < device.library_limit and out.dtype not in HALVES):
        return partial(device.xp.add, out, bias, out=out)
    return bind_pointwise(device, operator.add, out, out, bias)


def library_product(device: Device, out: Array, x: Array, y: Array, bias: Array | None) -> Call:
    """Return the call that `Device.product` describes. It needs the host, and may allocate."""
    if bias is not None:
        return in_turn(library_product(device, out, x, y, None), _add(device, out, bias))
    plain = out.ndim == 2 and x.dtype not in HALVES and _is_packed(x) and _is_packed(y)
    if plain and not device.xp.may_share_memory(x, y):
        return partial(device.matmul, x, y, out)
    return partial(_multiply, device, out, x, y)
