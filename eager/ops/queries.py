"""Functions that tell a tensor's form, and the limits of a dtype."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from dualopt.eager.arguments import checked
from dualopt.eager.ops.creation import float_dtype, full_beside
from dualopt.eager.ops.slicing import concat
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import INT64, INTEGERS, DTypeLike, as_dtype


def is_tensor(x: object) -> bool:
    """Return whether `x` is a tensor, a parameter or a program's variable."""
    return isinstance(x, Tensor)


@checked
def numel(x: Tensor, name: str | None = None) -> Tensor:
    """Return the number of elements, as a 0-d int64 tensor. `x.size` is the same as a number."""
    return full_beside(x, (), x.size, INT64)


@checked
def shape(input: Tensor) -> Tensor:
    """Return the sizes of the axes, as an int64 tensor.

    A program cannot use a tensor as a size. There, take sizes from `input.shape`, free ones too.

    >>> dualopt.shape(dualopt.ones([2, 3])).tolist()
    [2, 3]
    """
    parts = [((0,), 0), *(((1,), size) for size in input._shape)]
    return concat([full_beside(input, s, v, INT64) for s, v in parts])


@dataclass(frozen=True)
class FloatLimits:
    """What `finfo` returns. `tiny` is `smallest_normal`, and `eps` the gap above 1."""

    min: float
    max: float
    eps: float
    resolution: float
    smallest_normal: float
    tiny: float
    bits: int
    dtype: str


def finfo(dtype: DTypeLike) -> FloatLimits:
    """Return the limits of a float dtype, as Python numbers.

    >>> dualopt.finfo("float16").max
    65504.0
    """
    chosen = float_dtype(dtype)
    info = ml_dtypes.finfo(chosen)  # type: ignore[no-untyped-call]
    tiny = float(info.smallest_normal)
    limits = float(info.min), float(info.max), float(info.eps), 10.0**-info.precision
    return FloatLimits(*limits, tiny, tiny, info.bits, chosen.name)


def iinfo(dtype: DTypeLike) -> "np.iinfo[np.int64]":
    """Return the `min`, `max` and `bits` of an integer dtype."""
    if (chosen := as_dtype(dtype)) not in INTEGERS:
        raise TypeError(f"dtype must be an integer type, got {chosen.name}")
    return np.iinfo(chosen)
