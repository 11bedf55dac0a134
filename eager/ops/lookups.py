"""Reading the rows that integer tensors name, and adding a gradient back into them.

A *row* is what is left of an array at one position in its leading axes. These calls survive an
index that is out of range, since a GPU raises the error later.
"""

import math
from functools import partial

import numpy as np

from dualopt.eager.shapes import Shape
from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.copies import as_bits, bind_fill, bind_into, dense, runs_on_host_now
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import INT64, compute_dtype
from dualopt.kernels.ir.access import index
from dualopt.kernels.ir.trace import Value, typed, where
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import bind_pointwise
from dualopt.kernels.tables import Table, Whole
from dualopt.kernels.take_rows import bind_take_rows


def _out_of_range(size: int, found: int) -> Exception:
    return IndexError(f"index {found} is out of range for an axis of size {size}")


def bind_index_checks(device: Device, shape: Shape, indices: tuple[Array, ...]) -> Call:
    """Return the call that checks indices into the leading axes of `shape`."""
    pairs = zip(shape, indices, strict=False)
    return in_turn(*(device.range_check(i, -n, n, partial(_out_of_range, n)) for n, i in pairs))


def _wrapped(at: Value, size: Value) -> Value:
    return where(at < 0, at + size, at)


def _looked_up(table: Table, *indices: Value) -> Value:
    leading = tuple(map(_wrapped, indices, table.shape))
    return table[leading if len(leading) == len(table.shape) else (*leading, index())]


def _take_now(out: Array, x: Array, indices: tuple[Array, ...]) -> None:
    out[...] = x[indices]


def _are_runs(out: Array, x: Array, indices: tuple[Array, ...]) -> bool:
    """Return whether whole rows of a matrix are looked up, and nothing has gaps."""
    is_plain = (x.ndim, len(indices), indices[0].dtype) == (2, 1, INT64)
    return is_plain and all(array.flags.c_contiguous for array in (out, x, *indices))


def bind_rows(device: Device, out: Array, x: Array, *indices: Array) -> Call:
    """Return the call that fills `out` with `x[indices]`. A bad index reads the nearest row."""
    if not x.size or not out.size:
        return bind_fill(device, out, 0)
    leading, copy = len(indices), in_turn()
    if device.is_host and out.size >= device.library_limit and _are_runs(out, x, indices):
        return bind_take_rows(device, as_bits(out), as_bits(x), indices[0])
    if runs_on_host_now(device):
        return partial(_take_now, out, x, indices)
    if x.ndim == leading:
        return bind_pointwise(device, _looked_up, as_bits(out), Whole(as_bits(x)), *indices)
    along = out.ndim - (x.ndim - leading)
    if x.ndim > leading + 1:
        x, copy = dense(device, x)
        x, out = x.reshape(*x.shape[:leading], -1), out.reshape(*out.shape[:along], -1)
    operands = (as_bits(out), Whole(as_bits(x)), *(i[..., None] for i in indices))
    return in_turn(copy, bind_pointwise(device, _looked_up, *operands, along=along))


def _row_number(*operands: Value) -> Value:
    """Given indices and then their axes' sizes, return the flat position, or -1 if it has none."""
    row, count = typed(0, INT64), len(operands) // 2
    for given, size in zip(operands[:count], operands[count:], strict=True):
        at = _wrapped(given, size)
        row = where((row < 0) | (at < 0) | (at >= size), -1, row * size + at)
    return row


def bind_row_sums(device: Device, out: Array, g: Array, *indices: Array, to: Shape) -> Call:
    """Return the call that fills each row of `out` with the sum of the rows of `g` that name it."""
    if not g.size or not out.size:
        return bind_fill(device, out, 0)
    leading, wide = len(indices), compute_dtype(out.dtype)
    rows = device.scratch(np.broadcast_shapes(*(i.shape for i in indices)), INT64)
    numbering = bind_pointwise(device, _row_number, rows, *indices, *to[:leading])
    (values, copy), width = dense(device, g, wide), math.prod(to[leading:])

    def bind(sums: Array) -> Call:
        matrices = sums.reshape(-1, width), rows.reshape(-1), values.reshape(-1, width)
        return in_turn(bind_fill(device, sums, 0), device.add_rows(*matrices))

    return in_turn(numbering, copy, bind_into(device, out, wide, bind))


def _row_or_size(row: Value, size: Value) -> Value:
    return where((row < 0) | (row >= size), size, row)


def bind_sparse_sums(
    device: Device, out: tuple[Array, Array], g: Array, ids: Array, *, size: int, padding: int = -1
) -> Call:
    """Return the call that fills `out` with distinct ids, and the sum of each one's rows of `g`.

    The sums have the bits of `bind_row_sums`. Nothing tells the host how many ids are distinct, so
    there is a place for each that was given: a spare one has the id `size`, and zeros. The id
    `padding`, and any outside `[0, size)`, gets no sum.
    """
    named, sums = out
    if not sums.size:
        return bind_fill(device, named, size)
    rows, wide = device.scratch(ids.shape, INT64), compute_dtype(sums.dtype)
    numbering = bind_pointwise(device, _row_or_size, rows, ids, size)
    values, copy = dense(device, g, wide)

    def bind(target: Array) -> Call:
        given = rows.reshape(-1), values.reshape(sums.shape)
        return device.sum_rows(named, target, *given, size, padding)

    return in_turn(numbering, copy, bind_into(device, sums, wide, bind))
