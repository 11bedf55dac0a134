"""Codecs that keep a half-precision parameter from losing small updates."""

from dataclasses import dataclass

from dualopt.kernels.codecs import halves
from dualopt.kernels.codecs.plain import Plain
from dualopt.kernels.dtypes import FLOAT32, UINT32
from dualopt.kernels.ir.nodes import Store
from dualopt.kernels.ir.trace import Operand, Value, isnan, store, typed, where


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
