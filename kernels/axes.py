"""Passes over values with shapes: broadcasting becomes offsets, and a sum along an axis a store.

A pass sees its shape as rows of the last axis. A row's sum folds each of its blocks, and adds those
first to last. A column's sum adds each band of rows first to last, and then the bands.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from dualopt.kernels.dtypes import INT64
from dualopt.kernels.ir.nodes import BAND, ROW_SIZE, Kernel, Level, Node, Slot, Store, node
from dualopt.kernels.ir.reductions import fold
from dualopt.kernels.ir.shaped import Extent, Shape, Shaped, size_of
from dualopt.kernels.ir.trace import Value, block, load, row, store, where, word
from dualopt.kernels.launch import count_blocks
from dualopt.kernels.pipeline import Pass

_ROWS, _MATRIX_ROWS = Slot("rows", INT64), Slot("matrix rows", INT64)
_ROW_BLOCKS = Slot("row blocks", INT64)
_SHORTEST_BAND = 64  # the bands' sums then take a thirty-second of a float32 tensor's bytes


@dataclass(frozen=True)
class Summed(Shaped):
    """A slot in which a store leaves partial sums of values of its extent, not the values."""

    axis: Literal[-1, -2] | None


def _band(shape: Shape) -> int:
    """Return how many rows make a band. None crosses from one matrix of a stack into the next."""
    if math.prod(shape[:-2]) == 1:
        return _SHORTEST_BAND
    rows = max(shape[-2], 1)
    return next((n for n in range(_SHORTEST_BAND, rows) if rows % n == 0), rows)


def _quotient(a: Value, b: Value) -> Value:
    return Value(node("div", INT64, a.node, b.node))


def _at(slot: Slot, position: Value) -> Value:
    """Return the one item that a block has in a slot's array."""
    return load(slot, Level.BLOCK, position - block())


def _along(slot: Slot, own_row: Value) -> Value:
    """Return the item in the element's column of some row of a slot's array."""
    return load(slot, Level.ELEMENT, (own_row - row()) * word(ROW_SIZE))


def _add_to_band(slot: Slot, term: Value) -> Store:
    band = _quotient(row(), word(BAND))
    total = _along(slot, band)
    return store(total, where(row() == band * word(BAND), term, total + term))


def _as_walked(extent: Shape, within: Shape) -> Shape:
    """Return an extent as a pass over `within` sees it. It walks a single column as one row."""
    return (*extent[:-2], extent[-1], extent[-2]) if within[-1] == 1 else extent


def _is_along_rows(axis: int, within: Shape) -> bool:
    return (axis == -1) != (within[-1] == 1)


def partial_sums(extent: Shape, axis: int) -> tuple[int, int, int]:
    """Return the shape of the partial sums along an axis, whose middle axis is still to add up."""
    shape = _as_walked(extent, extent)
    if _is_along_rows(axis, extent):
        return 1, count_blocks(shape[-1]), math.prod(shape[:-1])
    return math.prod(shape[:-2]), -(-shape[-2] // _band(shape)), shape[-1]


def adding_up(partials: Slot, shape: tuple[int, int, int], result: Slot) -> Pass:
    """Return the pass that finishes a sum along an axis."""
    kernel = Kernel("add_up", (_add_to_band(result, load(partials, Level.ELEMENT)),), by_rows=True)
    words = {ROW_SIZE.name: max(shape[2], 1), BAND.name: max(shape[1], 1)}
    return Pass(kernel, math.prod(shape), words)


def _read(n: Node, within: Shape) -> Value:
    slot = Slot(n.attr.name, n.dtype)
    if n.attr.extent == within:
        return load(slot, Level.ELEMENT)
    extent, shape = _as_walked(n.attr.extent, within), _as_walked(within, within)
    matrix = _quotient(row(), word(_MATRIX_ROWS))
    if extent[-1] == shape[-1] > 1:
        return _along(slot, matrix)
    return _at(slot, row() if extent[-2] == shape[-2] else matrix)


def _written(given: Store) -> Store:
    slot, value = given.target.attr, Value(given.value)
    if not isinstance(slot, Shaped):
        return given
    plain = Slot(slot.name, slot.dtype)
    if not isinstance(slot, Summed):
        return store(load(plain, Level.ELEMENT), value)
    if slot.axis is None:
        return store(load(plain, Level.BLOCK), fold("sum", value))
    assert slot.extent is not None
    if not _is_along_rows(slot.axis, slot.extent):
        return _add_to_band(plain, value)
    within_row = block() - row() * word(_ROW_BLOCKS)
    return store(_at(plain, within_row * word(_ROWS) + row()), fold("sum", value))


def lowered(kernel: Kernel, extent: Extent, whole: Extent) -> Pass:
    """Return the pass for a kernel whose stores have one extent, on tensors of shape `whole`."""
    shape = whole if extent is None else extent
    loads = [n for n in kernel.nodes if isinstance(n.attr, Shaped)]
    broadcasts = any(n.attr.extent != shape for n in loads)
    along_axis = any(getattr(s.target.attr, "axis", None) for s in kernel.stores)
    if loads:
        assert shape is not None
        kernel = kernel.substituted({n: _read(n, shape).node for n in loads})
    kernel = replace(kernel, stores=tuple(map(_written, kernel.stores)))
    if shape is None or not (broadcasts or along_axis):
        return Pass(kernel, size_of(extent))
    shape = _as_walked(shape, shape)
    words = {
        ROW_SIZE: shape[-1],
        _ROW_BLOCKS: count_blocks(shape[-1]),
        _ROWS: math.prod(shape[:-1]),
        _MATRIX_ROWS: shape[-2],
        BAND: _band(shape),
    }
    given = {slot.name: max(value, 1) for slot, value in words.items()}
    return Pass(replace(kernel, by_rows=True), size_of(extent), given)
