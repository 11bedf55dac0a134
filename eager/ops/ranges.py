"""The check that numbers fit an integer dtype, into which NumPy would quietly wrap them."""

from functools import partial
from typing import Any

import numpy as np

from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT64, FLOATS, INT64, INTEGERS, DType
from dualopt.kernels.ir.trace import Value, where
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import bind_pointwise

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


def _does_not_fit(dtype: DType, number: Any, what: str = "the value") -> Exception:
    low, high = _LIMITS[dtype]
    return OutOfRangeError(
        f"{what} {number!r} does not fit {dtype.name}, which holds {low} to {high}. "
        "Use a wider dtype."
    )


def check_number(number: Any, dtype: DType, what: str = "the value") -> None:
    """Raise if `dtype` is an integer one that cannot hold a Python number's whole part."""
    if (limits := _LIMITS.get(dtype)) and not limits[0] - 1 < number < limits[1] + 1:
        raise _does_not_fit(dtype, number, what)


def check_array(array: Any, dtype: DType) -> None:
    """Raise if `dtype` is an integer one that cannot hold each element of an array."""
    if may_overflow(array.dtype, dtype) and array.size:
        with np.errstate(invalid="ignore"):
            ends = array.min().item(), array.max().item()
        for end in ends:
            check_number(end, dtype)


def _bits_unless_inside(x: Value, low: Value, beyond: Value) -> Value:
    wide = x.astype(FLOAT64)
    # At the foot of int64, `low - 1` rounds to `low`.
    inside = ((wide > low - 1) | (wide == low)) & (wide < beyond)
    return where(inside, 0, wide.view(INT64))


def float_from_bits(bits: int) -> float:
    """Return the float that a range check, which takes only integers, has reported by its bits."""
    return float(np.int64(bits).view(FLOAT64))


def _float_does_not_fit(dtype: DType, bits: int) -> Exception:
    return _does_not_fit(dtype, float_from_bits(bits))


def bind_fit_check(device: Device, x: Array, dtype: DType) -> Call:
    """Return the range check that an integer `dtype` can hold each element's whole part."""
    low, high = _LIMITS[dtype]
    if x.dtype not in FLOATS:
        return device.range_check(x, low, high + 1, partial(_does_not_fit, dtype))
    bad = device.scratch(x.shape, INT64)
    return in_turn(
        bind_pointwise(device, _bits_unless_inside, bad, x, float(low), float(high + 1)),
        device.range_check(bad, 0, 1, partial(_float_does_not_fit, dtype)),
    )
