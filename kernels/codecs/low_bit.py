"""The 8-bit codec: a byte for each value, and two integers for each block of 256.

Any `top` and `gap` decode, but it writes only grids that divide the octave evenly. Within an octave
a float is linear in its bits, so adding noise to the bits and cutting them off has no bias in the
value. A value that has not changed is still on the grid, and keeps its bits.
"""

from dataclasses import dataclass
from typing import Any

from dualopt.kernels.codecs.codec import ArraySpec
from dualopt.kernels.codecs.logarithmic import OCTAVE, Logarithmic
from dualopt.kernels.dtypes import FLOAT32, INT32, UINT8, UINT32
from dualopt.kernels.ir.access import load, size
from dualopt.kernels.ir.nodes import Level, Slot, node
from dualopt.kernels.ir.trace import Operand, Value, maximum, minimum, typed, where

RANGE = ".range"
"""Added to the name of an array of codes, it names the ranges."""

_WIDEST = 21
"""The logarithm of the widest gap, which is a quarter of an octave."""
_LAST_FINITE = 255 * OCTAVE - (2 << _WIDEST)
_NARROWEST_THIRDS = 16
"""A third is no whole number of bits. From this logarithm of a gap on, the error is negligible."""


def _shifted(op: str, bits: Operand, count: Value) -> Value:
    """Return a uint32 shifted by a traced count, which must be below 32."""
    return Value(node(op, UINT32, typed(bits, UINT32).node, count.node))


def _rounded_up(bits: Value, shift: Value) -> Value:
    return bits + (-bits & (_shifted("shl", 1, shift) - 1))


def _reaches(least: Value, most: Value, shift: Value, steps: int) -> Value:
    """Return whether some steps on the multiples of `2**shift` cover both extremes."""
    return _rounded_up(most, shift) - least <= _shifted("shl", steps, shift)


@dataclass(frozen=True)
class EightBit(Logarithmic):
    """A byte for each value in the slot `name`, and the ranges in `name + RANGE`.

    A block spans up to 63.5 octaves, or 31.5 under a sign.
    """

    width = 8

    @property
    def arrays(self) -> dict[str, ArraySpec]:
        """The codes, and the ranges."""
        return {"": ArraySpec(UINT8), RANGE: self._for_blocks(INT32, 2)}

    def constant(self, value: float) -> dict[str, Any]:
        """Return the code, and a column of the ranges, of a tensor that is full of `value`."""
        return dict(zip(self.arrays, self._full_of(value), strict=True))

    def _stored(self) -> tuple[Value, ...]:
        code = load(Slot(self.name, UINT8), Level.ELEMENT, size() * self.page)
        return code, *self._of_block(RANGE, INT32, 2)

    def _shift(self, least: Value, most: Value) -> Value:
        """Return the logarithm of the least power of two that, as a gap, reaches both extremes."""
        span = ((most - least) | self._ranks).view(INT32).astype(FLOAT32)
        shift = (span.view(UINT32) >> 23) - (126 + self._ranks.bit_length())
        return minimum(shift + ~_reaches(least, most, shift, self._ranks - 1), _WIDEST)

    def _place(self, magnitude: Value, least: Value, most: Value) -> tuple[Value, Value, Value]:
        shift, steps = self._shift(least, most), self._ranks - 1
        # With half the ranks it pays to cut two gaps in three, where that reaches both extremes.
        thirds = (shift >= _NARROWEST_THIRDS) & _reaches(least, most, shift + 1, steps // 3)

        def either(in_thirds: Operand, whole: Operand) -> Value:
            whole = typed(whole, UINT32)
            return where(thirds, in_thirds, whole) if self.signed else whole

        shift = either(shift + 1, shift)
        stride = _shifted("shl", 1, shift)
        # Rounding up would take the largest floats to infinity, and a NaN to zero.
        top = where(most > _LAST_FINITE, most, _rounded_up(most, shift))
        bottom = (top - either(steps // 3, steps) * stride).view(INT32)
        if self._flushes:
            vanishes = magnitude.view(INT32) < maximum(bottom, 1)
        else:
            vanishes, bottom = magnitude == 0, maximum(bottom, stride.view(INT32))
            magnitude = maximum(magnitude.view(INT32), bottom).view(UINT32)
        # A place has the rank in its highest byte, and below that the odds of the next rank.
        scale = _shifted("shl", either(3, 1), 24 - shift)
        place = magnitude * scale + ((self._ranks << 24) - top * scale)
        # In thirds a rank decodes up to 84 bits too high, and no noise may carry it further.
        mask = (1 << 24) - either(_shifted("shl", 256, 24 - shift), 1)
        place = place + (1 << 23 if self.noise is None else self.noise & mask)
        return where(vanishes, 0, place), top, either(stride // 3, stride)
