"""Codecs that keep a half-precision parameter from losing small updates."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from dualopt.kernels.codecs import halves
from dualopt.kernels.codecs.plain import Plain
from dualopt.kernels.dtypes import FLOAT32, INT32, UINT32
from dualopt.kernels.ir.access import load, store
from dualopt.kernels.ir.nodes import Level, Slot, Store
from dualopt.kernels.ir.trace import Operand, Value, clip, isnan, typed, where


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

    def follow(self, value: Value) -> list[Store]:
        """Return the store of the master alone. A tie moves to where it rounds to the array."""
        nudged = (value.view(UINT32) + 1).view(FLOAT32)
        in_step = halves.rounds_to(value, self.rounded.stored(), self.rounded.dtype)
        return Plain(self.master, FLOAT32).write(where(in_step, value, nudged))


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
        return [store(self.plain.stored(), halves.narrow_at_random(value, self.noise))]


@dataclass(frozen=True)
class Compact:
    """A bfloat16 array, which is the upper half of its master, and a signed remainder.

    With an int16 remainder the master is any float32. The array is the nearest bfloat16, with ties
    away from zero: ties to even would need 65,537 remainders. With an int8 the master has 24 bits.

    Attributes:
        noise: 32 random bits, whose highest 8 round a master to 24 bits without bias.
    """

    rounded: Plain
    remainder: Slot
    noise: Value | int = 0x80000000

    @property
    def _dropped(self) -> int:
        return 16 - 8 * self.remainder.dtype.itemsize

    def rounding_by(self, noise: Callable[[], Value]) -> Self:
        """Return the codec that rounds at random, if it rounds at all."""
        return replace(self, noise=noise()) if self._dropped else self

    def read(self) -> Value:
        """Return the master. It is within half a step of a weight that was written from outside."""
        upper = self.rounded.stored().astype(UINT32) << 16
        lower = load(self.remainder, Level.ELEMENT).astype(INT32).view(UINT32) << self._dropped
        master = (upper + lower).view(FLOAT32)
        return where(isnan(master), upper.view(FLOAT32), master)  # below zero or beyond infinity

    def write(self, value: Operand) -> list[Store]:
        """Return the stores that keep `value`."""
        x = typed(value, FLOAT32)
        bits = x.view(UINT32) + (self.noise >> 24) if self._dropped else x.view(UINT32)
        bits = where(isnan(x), 0x7FC00000, bits)
        return [
            store(self.rounded.stored(), (bits + 0x8000) >> 16),
            store(load(self.remainder, Level.ELEMENT), bits >> self._dropped),
        ]

    def follow(self, value: Value) -> list[Store]:
        """Return the store of the remainder alone, for a value that rounds to the array."""
        bits = value.view(UINT32) + (1 << self._dropped >> 1)
        lower = (bits - (self.rounded.stored().astype(UINT32) << 16)).view(INT32)
        lower = clip(lower, -0x8000, 0x7FFF).view(UINT32) >> self._dropped
        return [store(load(self.remainder, Level.ELEMENT), lower)]
