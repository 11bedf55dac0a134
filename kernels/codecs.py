"""Storage codecs: how the float32 or float64 values that a kernel works on lie in memory."""

from dataclasses import dataclass
from typing import Protocol

from dualopt.kernels import halves
from dualopt.kernels.dtypes import FLOAT32, HALVES, UINT16, UINT32, DType, compute_dtype
from dualopt.kernels.ir import Level, Slot, Store
from dualopt.kernels.trace import Operand, Value, isnan, load, store, typed, where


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


@dataclass(frozen=True)
class Mastered:
    """A half-precision array with a float32 master, in the slot `master`, that follows it."""

    rounded: Plain
    master: str

    def read(self) -> Value:
        """Return the master, or the array's own value where that was written from outside."""
        master = Plain(self.master, FLOAT32).read()
        in_step = halves.rounds_to(master, self.rounded.stored(), self.rounded.dtype)
        return where(in_step, master, self.rounded.read())

    def write(self, value: Operand) -> list[Store]:
        """Return the stores that keep `value` in the master and, rounded, in the array."""
        return [*Plain(self.master, FLOAT32).write(value), *self.rounded.write(value)]


@dataclass(frozen=True)
class StochasticBfloat16:
    """A bfloat16 array that rounds up with the odds that leave no bias, by 32 random bits."""

    plain: Plain
    noise: Value

    def read(self) -> Value:
        """Return the element's value."""
        return self.plain.read()

    def write(self, value: Operand) -> list[Store]:
        """Return the store that keeps `value`, rounded."""
        x = typed(value, FLOAT32)
        rounded = (x.view(UINT32) + (self.noise >> 16)) >> 16
        return [store(self.plain.stored(), where(isnan(x), 0x7FC0, rounded))]
