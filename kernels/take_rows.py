"""Copying whole rows out of a matrix, which a formula's `Table` does element by element."""

from functools import cache

from dualopt.kernels.calls import Call, holding
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import INT64, DType
from dualopt.kernels.ir.access import store, word
from dualopt.kernels.ir.lines import LineKernel, item_at, line
from dualopt.kernels.ir.nodes import Level, Slot
from dualopt.kernels.ir.trace import clip, where
from dualopt.kernels.launch import Array


@cache
def _taking(bits: DType) -> LineKernel:
    arrays = Slot("out", bits), Slot("table", bits), Slot("rows", INT64)
    numbers = Slot("size", INT64), Slot("width", INT64)
    (out, table, rows), (size, width) = arrays, map(word, numbers)
    given = item_at(rows, line(), Level.BLOCK)
    row = clip(where(given < 0, given + size, given), 0, size - 1)
    target = item_at(out, line() * width, Level.ELEMENT)
    copy = store(target, item_at(table, row * width, Level.ELEMENT))
    return LineKernel("take_rows", (copy,), length=width.node, words=(*arrays, *numbers))


def bind_take_rows(device: Device, out: Array, table: Array, rows: Array) -> Call:
    """Return the call that fills `out` with `table[rows]`. A bad index reads the nearest row.

    All three are C-contiguous and not empty, and the first two hold unsigned integers.
    """
    size, width = table.shape
    launcher = device.line_launcher(_taking(table.dtype), rows.size, width)
    return holding(launcher(*device.starts(arrays := [out, table, rows]), size, width), arrays)
