"""The check that numbers fit an integer dtype, into which NumPy would quietly wrap them."""

from typing import Any

import numpy as np

from dualopt.kernels.dtypes import FLOATS, INTEGERS, DType

_LIMITS = {dtype: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) for dtype in INTEGERS}


class OutOfRangeError(OverflowError, ValueError):
    """A number does not fit an integer dtype."""


def may_overflow(source: DType, target: DType) -> bool:
    """Return whether `target` is an integer dtype that lacks some values of `source`."""
    return (
        source != target
        and target in INTEGERS
        and (source in FLOATS or not np.can_cast(source, target))
    )


def check_number(number: Any, dtype: DType, what: str = "the value") -> None:
    """Raise if `dtype` is an integer one that cannot hold a Python number's whole part."""
    if (limits := _LIMITS.get(dtype)) and not limits[0] - 1 < number < limits[1] + 1:
        raise OutOfRangeError(
            f"{what} {number!r} does not fit {dtype.name}, which holds {limits[0]} to {limits[1]}. "
            "Use a wider dtype."
        )


def check_array(array: Any, dtype: DType) -> None:
    """Raise if `dtype` is an integer one that cannot hold each element of an array."""
    if may_overflow(array.dtype, dtype) and array.size:
        with np.errstate(invalid="ignore"):
            ends = array.min().item(), array.max().item()
        for end in ends:
            check_number(end, dtype)
