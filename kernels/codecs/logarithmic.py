"""The scale that 8-bit and 4-bit codes share.

The bits of a float32's magnitude, read as an integer, are a piecewise-linear logarithm. A block's
codes lie evenly on that scale, from its largest magnitude down to its smallest non-zero one, so no
table is needed and small values keep their relative precision beside large ones.

With `n` ranks, rank 0 is zero and rank `c` has the magnitude whose bits are `top - (n - c) * gap`.
A block's ranges are its `top` and its `gap`. A signed code has its sign in the highest bit.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dualopt.kernels.codecs.blocks import Blockwise
from dualopt.kernels.dtypes import FLOAT32, INT32, UINT8, UINT32
from dualopt.kernels.ir.reductions import fold
from dualopt.kernels.ir.trace import Operand, Value, typed, where

OCTAVE = 1 << 23


@dataclass(frozen=True)
class Logarithmic(Blockwise):
    """Codes of `width` bits.

    Attributes:
        signed: If False, a value below a block's lowest rank rounds *up* to it, so that a second
            moment never vanishes.
        keeps_sign: Whether a signed value does so too.
    """

    signed: bool
    keeps_sign: bool = False
    width: ClassVar[int]

    @abstractmethod
    def _place(self, magnitude: Value, least: Value, most: Value) -> tuple[Value, Value, Value]:
        """Return a magnitude's rank in the highest `width` bits, and its block's `top` and `gap`.

        All are uint32. `least` and `most` are the block's extremes, without zeros if it has others.
        """

    @property
    def _ranks(self) -> int:
        return (1 << self.width - self.signed) - 1

    @property
    def _flushes(self) -> bool:
        """Whether a value that is not zero may become zero."""
        return self.signed and not self.keeps_sign

    def _full_of(self, value: float) -> tuple[int, Any]:
        """Return the code, and a column of the ranges, of a tensor that is full of `value`."""
        code = 0 if value == 0 else self._ranks if value > 0 else (1 << self.width) - 1
        return code, self._column([np.float32(abs(value)).view(INT32), 1])

    def _decode(self, code: Value, *block: Value) -> Value:
        wide, (top, gap) = code.astype(UINT32), (number.view(UINT32) for number in block)
        rank = wide & self._ranks if self.signed else wide
        bits = where(rank == 0, 0, (top - self._ranks * gap) + rank * gap)
        if self.signed:
            bits = bits | ((wide << 32 - self.width) & 0x80000000)
        return bits.view(FLOAT32).astype(self.dtype)

    def _encode(self, value: Operand) -> tuple[Value, ...]:
        bits = typed(value, FLOAT32).view(UINT32)
        magnitude = bits & 0x7FFFFFFF
        if self.dtype != FLOAT32 and not self._flushes:  # what is too small for float32 rounds up
            magnitude = where((magnitude == 0) & (typed(value, self.dtype) != 0), 1, magnitude)
        least = fold("min", magnitude - 1) + 1  # zeros wrap around, and never win
        place, top, gap = self._place(magnitude, least, fold("max", magnitude))
        if self.signed:
            place = place | (bits & 0x80000000)
        return (place >> 32 - self.width).astype(UINT8), top.view(INT32), gap.view(INT32)
