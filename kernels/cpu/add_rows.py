"""Adding values into the rows that they name, on the CPU: a line for each, on one thread."""

from functools import cache

from dualopt.kernels.calls import Call, holding
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import INT64, DType
from dualopt.kernels.ir.lines import LineKernel
from dualopt.kernels.ir.nodes import Level, Slot, node
from dualopt.kernels.ir.trace import Value, store, where, word
from dualopt.kernels.launch import Array


def _at(slot: Slot, offset: Value, level: Level) -> Value:
    return Value(node("at", slot.dtype, offset.node, attr=slot, level=level))


@cache
def _kernel(dtype: DType) -> LineKernel:
    slots = Slot("target", dtype), Slot("rows", INT64), Slot("values", dtype), Slot("width", INT64)
    line, width = Value(node("line", INT64, level=Level.BLOCK)), word(slots[3])
    row = _at(slots[1], line, Level.BLOCK)
    target = _at(slots[0], row * width, Level.ELEMENT)
    added = store(target, target + _at(slots[2], line * width, Level.ELEMENT))
    return LineKernel("add_rows", (added,), length=where(row < 0, 0, width).node, words=slots)


def bind_add_rows(device: Device, target: Array, rows: Array, values: Array) -> Call:
    """Return the call of `Device.add_rows`."""
    arrays = [target, rows, values]
    # Lines of no declared width are never shared among threads, which would race for a row.
    launcher = device.line_launcher(_kernel(values.dtype), len(rows), 0)
    return holding(launcher(*device.starts(arrays), values.shape[1]), arrays)
