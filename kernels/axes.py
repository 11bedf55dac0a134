"""Passes over values with shapes: broadcasting becomes offsets, and a sum along an axis a store.

A pass sees its shape as rows of the last axis. A row's sum folds each of its blocks, and adds those
first to last. A column's sum adds each band of rows first to last, and then the bands.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from dualopt.kernels.dtypes import INT64
from dualopt.kernels.ir.access import FIRST, block, load, row, store, word
from dualopt.kernels.ir.nodes import BAND, ROW_SIZE, Kernel, Level, Node, Slot, Store
from dualopt.kernels.ir.reductions import fold
from dualopt.kernels.ir.shaped import Extent, Shape, Shaped, size_of
from dualopt.kernels.ir.trace import Value, quotient, where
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


def _at(slot: Slot, position: Value) -> Value:
    """Return the one item that a block has in a slot's array."""
    return load(slot, Level.BLOCK, position - block())


def _along(slot: Slot, own_row: Value) -> Value:
    """Return the item in the element's column of some row of a slot's array."""
    return load(slot, Level.ELEMENT, (own_row - row()) * word(ROW_SIZE))


def _add_to_band(slot: Slot, term: Value, earlier_bands: Value | None = None) -> Store:
    band = quotient(row(), word(BAND))
    total = _along(slot, band if earlier_bands is None else band + earlier_bands)
    return store(total, where(row() == band * word(BAND), term, total + term))


@dataclass(frozen=True)
class Walk:
    """How a pass goes over an extent.

    Attributes:
        on_shard: Whether it visits only a run of the first axis. The arrays in `Shaped` slots are
            whole all the same, so it reads and writes its own part of them.
    """

    extent: Shape
    on_shard: bool = False

    @property
    def is_turned(self) -> bool:
        """Whether it walks a single column as one row."""
        return self.extent[-1] == 1 and not self.on_shard

    def seen(self, extent: Shape) -> Shape:
        """Return an extent as the pass sees it."""
        return (*extent[:-2], extent[-1], extent[-2]) if self.is_turned else extent

    @property
    def shape(self) -> Shape:
        """Its own extent, as it sees it."""
        return self.seen(self.extent)

    def is_along_rows(self, axis: int) -> bool:
        """Return whether the terms of a sum along an axis lie in one row."""
        return (axis == -1) != self.is_turned

    @property
    def row(self) -> Value:
        """The number of a block's row in the whole tensor."""
        return row() + _first_row() if self.on_shard else row()


def _first_row() -> Value:
    return quotient(word(FIRST), word(ROW_SIZE))


def partial_sums(walk: Walk, axis: int) -> tuple[int, int, int]:
    """Return the shape of the partial sums along an axis, whose middle axis is still to add up."""
    shape = walk.shape
    if walk.is_along_rows(axis):
        return 1, count_blocks(shape[-1]), math.prod(shape[:-1])
    return math.prod(shape[:-2]), -(-shape[-2] // _band(shape)), shape[-1]


def adding_up(partials: Slot, shape: tuple[int, int, int], result: Slot) -> Pass:
    """Return the pass that finishes a sum along an axis."""
    kernel = Kernel("add_up", (_add_to_band(result, load(partials, Level.ELEMENT)),), by_rows=True)
    words = {ROW_SIZE.name: max(shape[2], 1), BAND.name: max(shape[1], 1)}
    return Pass(kernel, math.prod(shape), words)


def _read(n: Node, walk: Walk) -> Value:
    slot = Slot(n.attr.name, n.dtype)
    if n.attr.extent == walk.extent:
        return load(slot, Level.ELEMENT, word(FIRST) if walk.on_shard else 0)
    extent, shape = walk.seen(n.attr.extent), walk.shape
    matrix = quotient(walk.row, word(_MATRIX_ROWS))
    if extent[-1] == shape[-1] > 1:
        return _along(slot, matrix)
    return _at(slot, walk.row if extent[-2] == shape[-2] else matrix)


def _written(given: Store, walk: Walk) -> Store:
    slot, value = given.target.attr, Value(given.value)
    if not isinstance(slot, Shaped):
        return given
    plain = Slot(slot.name, slot.dtype)
    if not isinstance(slot, Summed):
        return store(load(plain, Level.ELEMENT), value)
    if slot.axis is None:
        return store(load(plain, Level.BLOCK), fold("sum", value))
    if not walk.is_along_rows(slot.axis):
        # A shard of a stack has whole matrices. That of one matrix counts its own bands.
        in_stack = walk.on_shard and len(walk.extent) > 2
        return _add_to_band(plain, value, quotient(_first_row(), word(BAND)) if in_stack else None)
    within_row = block() - row() * word(_ROW_BLOCKS)
    return store(_at(plain, within_row * word(_ROWS) + walk.row), fold("sum", value))


def lowered(kernel: Kernel, extent: Extent, whole: Extent, *, split: bool) -> Pass:
    """Return the pass for a kernel whose stores have one extent, on tensors of shape `whole`."""
    shape = whole if extent is None else extent
    walk = Walk(shape or (), split and extent is None)
    loads = [n for n in kernel.nodes if isinstance(n.attr, Shaped)]
    broadcasts = any(n.attr.extent != shape for n in loads)
    along_axis = any(getattr(s.target.attr, "axis", None) for s in kernel.stores)
    if loads:
        kernel = kernel.substituted({n: _read(n, walk).node for n in loads})
    kernel = replace(kernel, stores=tuple(_written(s, walk) for s in kernel.stores))
    if shape is None or not (broadcasts or along_axis):
        return Pass(kernel, size_of(extent))
    shape = walk.shape
    words = {
        ROW_SIZE: shape[-1],
        _ROW_BLOCKS: count_blocks(shape[-1]),
        _ROWS: math.prod(shape[:-1]),
        _MATRIX_ROWS: shape[-2],
        BAND: _band(shape),
    }
    given = {slot.name: max(value, 1) for slot, value in words.items()}
    return Pass(replace(kernel, by_rows=True), size_of(extent), given)
