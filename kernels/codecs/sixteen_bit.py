"""The 16-bit codec: state as bfloat16, rounded at random so that slow averages keep moving."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from dualopt.kernels.codecs import halves
from dualopt.kernels.codecs.codec import ArraySpec
from dualopt.kernels.codecs.plain import Plain
from dualopt.kernels.dtypes import BFLOAT16, FLOAT64, DType
from dualopt.kernels.ir.access import size, store
from dualopt.kernels.ir.nodes import Store
from dualopt.kernels.ir.trace import Operand, Value, typed, where

_LEAST = 2.0**-133
"""The smallest positive bfloat16."""


@dataclass(frozen=True)
class SixteenBit:
    """Values of `dtype`, as `StateCodec` describes. Without `noise` they round to the nearest.

    Attributes:
        nonnegative: Whether a float64 below the range rounds up, as a second moment must.
    """

    name: str
    dtype: DType
    nonnegative: bool = False
    noise: Value | None = None
    page: Operand = 0

    is_exact, by_rows = False, False

    @property
    def arrays(self) -> dict[str, ArraySpec]:
        """The one array."""
        return {"": ArraySpec(BFLOAT16)}

    @property
    def _plain(self) -> Plain:
        return Plain(self.name, BFLOAT16, size() * self.page)

    def constant(self, value: float) -> dict[str, float]:
        """Return the item of a tensor that is full of `value`."""
        return {"": value}

    def named(self, name: str) -> Self:
        """Return the same codec in another slot."""
        return replace(self, name=name)

    def at(self, page: Operand, noise: Callable[[], Value]) -> Self:
        """Return the codec of one of several tensors, which rounds at random."""
        return replace(self, noise=noise(), page=page)

    def _encode(self, value: Operand) -> Value:
        if self.nonnegative and self.dtype == FLOAT64:
            wide = typed(value, FLOAT64)
            value = where((wide > 0) & (wide < _LEAST), _LEAST, wide)
        if self.noise is None:
            return self._plain.encode(value)
        return halves.narrow_at_random(value, self.noise)

    def read(self) -> Value:
        """Return the element's value."""
        return self._plain.read().astype(self.dtype)

    def rounded(self, value: Operand) -> Value:
        """Return what `value` will read as, once it is written."""
        return halves.widen(self._encode(value), BFLOAT16).astype(self.dtype)

    def write(self, value: Operand) -> list[Store]:
        """Return the store that keeps `value`, rounded."""
        return [store(self._plain.stored(), self._encode(value))]
