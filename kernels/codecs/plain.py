"""What a codec is, and the plain one, which keeps one item for each element."""

from dataclasses import dataclass
from typing import Protocol

from dualopt.kernels.codecs import halves
from dualopt.kernels.dtypes import HALVES, UINT16, DType, compute_dtype
from dualopt.kernels.ir.nodes import Level, Slot, Store
from dualopt.kernels.ir.trace import Operand, Value, load, store, typed


class Codec(Protocol):
    """A way to read an element from its slots, and to write it back."""

    def read(self) -> Value:
        """Return the element's value."""

    def write(self, value: Operand) -> list[Store]:
        """Return the stores that keep `value` as the element."""


@dataclass(frozen=True)
class Plain:
    """One item of `dtype` for each element, from `offset` on. Half precision reads as float32."""

    name: str
    dtype: DType
    offset: Operand = 0

    @property
    def slot(self) -> Slot:
        """The slot of the array."""
        return Slot(self.name, UINT16 if self.dtype in HALVES else self.dtype)

    def stored(self) -> Value:
        """Return the item as it lies in memory."""
        return load(self.slot, Level.ELEMENT, self.offset)

    def encode(self, value: Operand) -> Value:
        """Return the item that stands for `value`."""
        rounded = typed(value, compute_dtype(self.dtype))
        return halves.narrow(rounded, self.dtype) if self.dtype in HALVES else rounded

    def read(self) -> Value:
        """Return the element's value."""
        return halves.widen(self.stored(), self.dtype) if self.dtype in HALVES else self.stored()

    def write(self, value: Operand) -> list[Store]:
        """Return the store that keeps `value`, rounded."""
        return [store(self.stored(), self.encode(value))]


def rounded(value: Operand, dtype: DType) -> Value:
    """Return what `value` reads as once it has been stored as `dtype`."""
    item = Plain("", dtype).encode(value)
    return halves.widen(item, dtype) if dtype in HALVES else item
