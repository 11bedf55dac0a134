"""Operands that a formula reads at positions which it computes, as a lookup or a window does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from dualopt.kernels.codecs import halves
from dualopt.kernels.codecs.plain import Plain
from dualopt.kernels.dtypes import HALVES, INT64, DType
from dualopt.kernels.ir.nodes import Level, node
from dualopt.kernels.ir.trace import Value, clip, typed
from dualopt.kernels.launch import Array


@dataclass(frozen=True)
class TableForm:
    """All that a kernel's code needs to know of a table."""

    dtype: DType
    ndim: int


class Whole(NamedTuple):
    """Marks an input of `bind_pointwise` that is not broadcast: the formula gets a `Table`.

    The array may have any strides, but it must not be empty.
    """

    array: Array

    @property
    def form(self) -> TableForm:
        """Its dtype and its number of axes."""
        return TableForm(self.array.dtype, self.array.ndim)

    def words(self, address: int) -> list[int]:
        """Return the words that a `Table` asks for, in that order."""
        array = self.array
        if not array.size:
            raise ValueError(f"a table of shape {array.shape} has no element to read")
        return [address, *array.shape, *(s // array.dtype.itemsize for s in array.strides)]


class Table:
    """An array in a formula. `table[i, j]` reads an element, and `shape` has its traced sizes.

    Each index is clamped to its axis, so no read leaves the array. Half precision reads as float32.
    """

    def __init__(self, name: str, form: TableForm, next_word: Callable[[str], Value]) -> None:
        self._dtype, self._item = form.dtype, Plain(name, form.dtype).slot.dtype
        self._slot = next_word(name).node.attr
        self.shape = tuple(next_word(f"{name} size") for _ in range(form.ndim))
        self._strides = tuple(next_word(f"{name} stride") for _ in range(form.ndim))

    def __getitem__(self, key: "Value | int | tuple[Value | int, ...]") -> Value:
        offset = typed(0, INT64)
        indices = key if isinstance(key, tuple) else (key,)
        for at, size, stride in zip(indices, self.shape, self._strides, strict=True):
            offset = offset + clip(typed(at, INT64), 0, size - 1) * stride
        level = max(offset.node.level, Level.BLOCK)
        op = "gather" if level is Level.ELEMENT else "at"
        item = Value(node(op, self._item, offset.node, attr=self._slot, level=level))
        return halves.widen(item, self._dtype) if self._dtype in HALVES else item
