"""The 8-bit codec: a byte for each value, and two integers for each block of 256.

The bits of a float32's magnitude, read as an integer, are a piecewise-linear logarithm. A block's
codes lie evenly on that scale, from its largest magnitude down to its smallest non-zero one, so no
table is needed and small values keep their relative precision beside large ones.

With `n` = 255 codes, or 127 under a sign bit, code 0 is zero and code `c` has the magnitude whose
bits are `top - (n - c) * gap`. The ranges hold each block's `top`, and then each block's `gap`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dualopt.kernels.codecs.blocks import Blockwise
from dualopt.kernels.codecs.codec import ArraySpec
from dualopt.kernels.dtypes import FLOAT32, INT32, UINT8, UINT32
from dualopt.kernels.ir.nodes import Level, Slot, node
from dualopt.kernels.ir.reductions import fold
from dualopt.kernels.ir.trace import (
    Operand,
    Value,
    load,
    maximum,
    minimum,
    size,
    typed,
    where,
)

RANGE = ".range"
"""Added to the name of an array of codes, it names the ranges."""

_OCTAVE = 1 << 23


@dataclass(frozen=True)
class EightBit(Blockwise):
    """A byte for each value in the slot `name`, and the ranges in `name + RANGE`.

    Attributes:
        signed: If False the codes span up to 48 octaves, and a smaller value rounds *up*, so that
            a second moment never vanishes. If True they span 24, and a smaller value becomes 0.
    """

    signed: bool

    @property
    def arrays(self) -> dict[str, ArraySpec]:
        """The codes, and the ranges."""
        return {"": ArraySpec(UINT8), RANGE: self._for_blocks(INT32, 2)}

    def constant(self, value: float) -> dict[str, Any]:
        """Return the code, and a column of the ranges, of a tensor that is full of `value`."""
        code = 0 if value == 0 else 127 if self.signed and value > 0 else 255
        return {"": code, RANGE: self._column([np.float32(abs(value)).view(INT32), 1])}

    @property
    def _codes(self) -> int:
        return 127 if self.signed else 255

    def _stored(self) -> tuple[Value, ...]:
        code = load(Slot(self.name, UINT8), Level.ELEMENT, size() * self.page)
        return code, *self._of_block(RANGE, INT32, 2)

    def _decode(self, code: Value, *block: Value) -> Value:
        wide, (top, gap) = code.astype(UINT32), (number.view(UINT32) for number in block)
        rank = wide & self._codes
        bits = where(rank == 0, 0, (top - self._codes * gap) + rank * gap)
        if self.signed:
            bits = bits | ((wide & 128) << 24)
        return bits.view(FLOAT32).astype(self.dtype)

    def _encode(self, value: Operand) -> tuple[Value, ...]:
        bits = typed(value, FLOAT32).view(UINT32)
        magnitude = bits & 0x7FFFFFFF
        if self.dtype != FLOAT32 and not self.signed:  # what is too small for float32 rounds up
            magnitude = where((magnitude == 0) & (typed(value, self.dtype) != 0), 1, magnitude)
        top = fold("max", magnitude).view(INT32)
        least = (fold("min", magnitude - 1) + 1).view(INT32)  # zeros wrap around, and never win
        bottom = maximum(maximum(least, top - (24 if self.signed else 48) * _OCTAVE), 1)
        gap = maximum((top - bottom) // (self._codes - 1), 1)

        below = (top - magnitude.view(INT32)).astype(FLOAT32) * (1 / gap.astype(FLOAT32))
        below = below + self.dither
        lowest = minimum(top - bottom, self._codes - 1).astype(FLOAT32)  # that sum can round up
        below = where(below < lowest, below, lowest)
        rank = self._codes - Value(node("cast", INT32, below.node)).view(UINT32)  # it is in range
        if self.signed:
            code = where(magnitude.view(INT32) < bottom, 0, rank | ((bits >> 24) & 128))
        else:
            code = where(magnitude == 0, 0, rank)
        return code.astype(UINT8), top, gap
