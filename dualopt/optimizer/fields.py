"""Fields: how each array of a parameter's state lies in memory."""

import math
from typing import Literal, NamedTuple

from dualopt.kernels.codecs.low_bit import ranges_shape
from dualopt.kernels.dtypes import DType

RESERVED = ("step", "master", "accumulated", "seen", "noise", "norms", "norm_ranks")
"""The names of the state that the base keeps beside a rule's accumulators."""


class Field(NamedTuple):
    """One array of state."""

    dtype: DType
    initial: float | str = 0.0
    per: Literal["element", "block", "tensor"] = "element"
    leading: tuple[int, ...] = ()
    signed: bool | None = None
    """For an accumulator that 8 bits can hold, whether its codes have a sign."""
    sum_of: str | None = None
    """The field whose rows this one adds up."""

    def shape(self, of_parameter: tuple[int, ...]) -> tuple[int, ...]:
        """Return the array's shape."""
        if self.per == "block":
            return (*self.leading, *ranges_shape(math.prod(of_parameter)))
        return (*self.leading, *(of_parameter if self.per == "element" else ()))
