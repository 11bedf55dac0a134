"""Sums and norms in one fixed order, whatever the device, vector width or thread count.

A block of 256 values is folded in halves. A tensor's block sums are folded in the same way, 256 at
a time, until one is left. Tensors are added first to last. All of it is done in float64.
"""

from __future__ import annotations

from typing import NamedTuple

from dualopt.kernels.dtypes import FLOAT64
from dualopt.kernels.ir.access import whole_size
from dualopt.kernels.ir.nodes import Level, Slot, node
from dualopt.kernels.ir.trace import Operand, TraceError, Value, isfinite, sqrt, typed, where

_HUGE = 2.0**400
_SHRINK = 2.0**-600


def fold(kind: str, x: Value) -> Value:
    """Return the "sum" of a block's floats, or the "min" or "max" of its integers."""
    if x.dtype.kind not in {"sum": "f", "min": "iu", "max": "iu"}.get(kind, ""):
        raise TraceError(
            "a fold is the 'sum' of floats or the 'min' or 'max' of integers, "
            f"got {kind!r} of {x.dtype.name}"
        )
    return line_fold(kind, x)


def line_sum(x: Value) -> Value:
    """Return the sum of floats along a line."""
    return fold("sum", x)


def line_max(x: Value) -> Value:
    """Return the largest float along a line. A NaN may or may not be passed over."""
    return line_fold("max", x)


def line_fold(kind: str, x: Value) -> Value:
    """Return the "sum", "min" or "max" along a line. Only floats and unsigned integers add up."""
    return Value(node(f"block_{kind}", x.dtype, x.node, level=Level.BLOCK))


def combined(kind: str, a: Value, b: Value) -> Value:
    """Return one step of `line_fold`."""
    if kind == "sum":
        return a + b
    return where(a < b, a, b) if kind == "min" else where(a < b, b, a)


def total(x: Operand) -> Value:
    """Return the sum of `x` over the whole tensor, in float64."""
    return Value(node("tensor_sum", FLOAT64, typed(x, FLOAT64).node, level=Level.TENSOR))


def mean(x: Operand) -> Value:
    """Return the mean of `x` over the whole tensor, in float64."""
    return total(x) / whole_size()


def serial_sum(slot: Slot) -> Value:
    """Return the sum of the tensor's elements in `slot`, added first to last."""
    return Value(node("serial_sum", slot.dtype, attr=slot))


class Squares(NamedTuple):
    """A sum of squares that cannot overflow.

    No square of a float32 overflows a float64. Squares of float64 values can, so the huge ones
    are also summed at a smaller scale, and that sum is used if the plain one is infinite.
    """

    plain: Value
    shrunk: Value

    @classmethod
    def of(cls, x: Value) -> Squares:
        """Sum the squares of `x` over the whole tensor."""
        wide = x.astype(FLOAT64)
        if x.dtype != FLOAT64:
            return cls(total(wide * wide), typed(0, FLOAT64))
        shrunk = where(abs(x) > _HUGE, x, 0) * _SHRINK
        return cls(total(x * x), total(shrunk * shrunk))

    def root(self) -> Value:
        """Return the norm, which is finite only if every element is."""
        rescued = ~isfinite(self.plain) & (self.plain > 0) & (self.shrunk > 0)
        return where(rescued, sqrt(self.shrunk) / _SHRINK, sqrt(self.plain))


def norm(x: Value) -> Value:
    """Return the Euclidean norm of `x` over the whole tensor, in float64."""
    return Squares.of(x).root()
