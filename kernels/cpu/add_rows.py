"""Adding values into the rows that they name, on the CPU: a line for each, on one thread."""

from functools import cache

from dualopt.kernels.calls import Call, holding, in_turn
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import INT64, DType
from dualopt.kernels.ir.access import index, store, word
from dualopt.kernels.ir.lines import LineKernel, item_at, line
from dualopt.kernels.ir.nodes import Level, Slot, node
from dualopt.kernels.ir.trace import Value, maximum, minimum, where
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import bind_pointwise


@cache
def _adding(dtype: DType) -> LineKernel:
    slots = Slot("target", dtype), Slot("rows", INT64), Slot("values", dtype), Slot("width", INT64)
    row, width = item_at(slots[1], line(), Level.BLOCK), word(slots[3])
    target = item_at(slots[0], row * width, Level.ELEMENT)
    added = store(target, target + item_at(slots[2], line() * width, Level.ELEMENT))
    return LineKernel("add_rows", (added,), length=where(row < 0, 0, width).node, words=slots)


def _in_order(device: Device, kernel: LineKernel, arrays: list[Array], *numbers: int) -> Call:
    """Return the call that does a line for each row of the last array, first to last."""
    count, width = arrays[-1].shape
    # Lines of no declared width are never shared among threads, which would race for a row.
    launcher = device.line_launcher(kernel, count, 0)
    return holding(launcher(*device.starts(arrays), width, *numbers), arrays)


def bind_add_rows(device: Device, target: Array, rows: Array, values: Array) -> Call:
    """Return the call of `Device.add_rows`."""
    return _in_order(device, _adding(values.dtype), [target, rows, values])


def _key(row: Value, count: Value) -> Value:
    """No two keys are equal, so any sort keeps a row's repeats in their order."""
    return row * count + index()


@cache
def _summing(dtype: DType) -> LineKernel:
    """Each line takes over the sum of the line before it, if that has the same row."""
    arrays = Slot("named", INT64), Slot("sums", dtype), Slot("keys", INT64), Slot("values", dtype)
    numbers = tuple(Slot(name, INT64) for name in ("width", "count", "size", "padding"))
    (named, sums, keys, values), (width, count, size, padding) = arrays, map(word, numbers)

    def row_at(place: Value) -> Value:
        return Value(node("div", INT64, item_at(keys, place, Level.BLOCK).node, count.node))

    row, before, after = row_at(line()), maximum(line() - 1, 0), minimum(line() + 1, count - 1)
    repeats = (before != line()) & (row_at(before) == row)
    is_last = (after == line()) | (row_at(after) != row)
    kept = (row != size) & (row != padding)
    source = item_at(keys, line(), Level.BLOCK) - row * count
    earlier = item_at(sums, where(repeats, before, line()) * width, Level.ELEMENT)
    total = where(repeats, earlier, 0) + item_at(values, source * width, Level.ELEMENT)
    stores = (
        store(earlier, 0),
        store(item_at(sums, line() * width, Level.ELEMENT), where(kept, total, 0)),
        store(item_at(named, line(), Level.BLOCK), where(kept & is_last, row, size)),
    )
    return LineKernel("sum_rows", stores, length=width.node, words=(*arrays, *numbers))


def bind_sum_rows(
    device: Device, named: Array, sums: Array, rows: Array, values: Array, size: int, padding: int
) -> Call:
    """Return the call of `Device.sum_rows`."""
    count, keys = len(rows), device.scratch(rows.shape, INT64)
    arrays = [named, sums, keys, values]
    summing = _in_order(device, _summing(values.dtype), arrays, count, size, padding)
    return in_turn(bind_pointwise(device, _key, keys, rows, count), keys.sort, summing)
