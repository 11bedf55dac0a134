"""The 4-bit codecs: two codes to a byte, the first in its low half, and a range for each block.

With so few codes, a value goes to one of its two neighbours with odds by its distance to each.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

from dualopt.kernels.codecs.blocks import Blockwise
from dualopt.kernels.codecs.codec import ArraySpec
from dualopt.kernels.codecs.logarithmic import OCTAVE, Logarithmic
from dualopt.kernels.codecs.noise import dither
from dualopt.kernels.dtypes import FLOAT32, INT32, UINT8, UINT32
from dualopt.kernels.ir.access import load, size
from dualopt.kernels.ir.nodes import Level, Nibbles, node
from dualopt.kernels.ir.reductions import fold
from dualopt.kernels.ir.trace import Operand, Value, maximum, minimum, sqrt, typed, where

RANGE4, SCALE = ".range4", ".scale"
"""Added to the name of an array of codes, each names what one codec keeps for its blocks."""

_ZERO, _STEPS = 8, 7


def _whole(x: Value) -> Value:
    """Return the integer part of a float that is in range."""
    return Value(node("cast", INT32, x.node))


@dataclass(frozen=True)
class _FourBit(Blockwise):
    def _codes(self) -> Value:
        return load(Nibbles(self.name, UINT8), Level.ELEMENT, (size() + size() % 2) * self.page)


@dataclass(frozen=True)
class FourBit(Logarithmic, _FourBit):
    """The logarithmic scale with 15 ranks, or 7 under a sign. A block's largest value is exact.

    A block spans up to 24 octaves. Under a sign it spans 6, and zero is the lowest neighbour.
    """

    width = 4

    @property
    def arrays(self) -> dict[str, ArraySpec]:
        """The codes, and each block's `top` and `gap`."""
        return {"": ArraySpec(UINT8, "pair"), RANGE4: self._for_blocks(INT32, 2)}

    def constant(self, value: float) -> dict[str, Any]:
        """Return a byte of codes, and a column of the ranges, of a tensor full of `value`."""
        code, ranges = self._full_of(value)
        return {"": 17 * code, RANGE4: ranges}

    def _stored(self) -> tuple[Value, ...]:
        return self._codes(), *self._of_block(RANGE4, INT32, 2)

    def _place(self, magnitude: Value, least: Value, most: Value) -> tuple[Value, Value, Value]:
        span = minimum(most - least, (6 if self.signed else 24) * OCTAVE)
        gap = maximum(span // (self._ranks - 1), 1)
        lowest = minimum(span, self._ranks - 1).view(INT32).astype(FLOAT32)
        below = (most - magnitude).view(INT32).astype(FLOAT32)
        below = below * (1 / gap.view(INT32).astype(FLOAT32))
        inside = below < lowest
        steps = _whole(where(inside, below, lowest)).view(UINT32)
        upper = most - steps * gap
        high, low = upper.view(FLOAT32), (upper - gap).view(FLOAT32)
        low = where(inside, low, 0) if self._flushes else low
        falls = high - magnitude.view(FLOAT32) > (high - low) * dither(self.noise)
        rank = self._ranks - steps - falls
        rank = rank if self._flushes else maximum(rank, 1)
        return where(magnitude == 0, 0, rank << 28), most, gap


@dataclass(frozen=True)
class RelativeFourBit(_FourBit):
    """A value over the root of another: code `c` stands for `(c - 8) * scale * sqrt(other)`.

    A first moment over the root of the second is near 1 for every element, however unequal their
    gradients, so 15 even levels serve.

    Attributes:
        other: The other quantity as it is stored now, and as it is about to be.
    """

    other: tuple[Operand, Operand] = (1.0, 1.0)

    @property
    def arrays(self) -> dict[str, ArraySpec]:
        """The codes, and each block's scale."""
        return {"": ArraySpec(UINT8, "pair"), SCALE: self._for_blocks(FLOAT32, 1)}

    def constant(self, value: float) -> dict[str, Any]:
        """Return the arrays' items for a tensor of zeros, which no other quantity decides."""
        assert value == 0
        return {"": 0, SCALE: 0}

    def over(self, now: Operand, next_: Operand) -> Self:
        """Return the codec for these values of the other quantity."""
        return replace(self, other=(now, next_))

    def _stored(self) -> tuple[Value, ...]:
        return self._codes(), *self._of_block(SCALE, FLOAT32, 1)

    def _times(self, other: Operand, code: Value, scale: Value) -> Value:
        steps = (code.astype(INT32) - _ZERO).astype(FLOAT32) * scale
        return steps.astype(self.dtype) * sqrt(typed(other, self.dtype))

    def read(self) -> Value:
        """Return the element's value."""
        return self._times(self.other[0], *self._stored())

    def _decode(self, code: Value, *block: Value) -> Value:
        return self._times(self.other[1], code, *block)

    def _encode(self, value: Operand) -> tuple[Value, ...]:
        root = sqrt(typed(self.other[1], self.dtype))
        ratio = where(root == 0, 0, typed(value, self.dtype) / root).astype(FLOAT32)
        top = fold("max", ratio.view(UINT32) & 0x7FFFFFFF).view(FLOAT32)
        scale = where(top < 2.0**-100, 0, top / _STEPS)
        code = ratio * where(scale == 0, 0, 1 / scale) + (dither(self.noise) + _ZERO)
        code = where(code > 1, code, 1)  # rounding errors stay in range, and NaN is in the scale
        return _whole(where(code < 15, code, 15)).astype(UINT8), scale
