"""From what users pass to an op, tensors and Python numbers, to tensors of one dtype."""

import numbers
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from dualopt.eager.ops.creation import cast, constant, float_dtype, full, place_of
from dualopt.eager.ops.ranges import check_number
from dualopt.eager.shapes import COMPARISONS, FreeDim, Guess
from dualopt.eager.tensor import Scalar, Tensor
from dualopt.kernels.dtypes import BOOL, FLOAT32, FLOATS, HALVES, INT64, DType, compute_dtype

Operand: TypeAlias = Any
"""A tensor, a Python number, or anything that `to_tensor` takes."""

_NUMBERS = (float, int, numbers.Real, np.bool_, FreeDim)


def as_tensor(x: Operand, beside: Tensor | None = None) -> Tensor:
    """Return a tensor as it is, and other data as a tensor on the device of `beside`."""
    if isinstance(x, Tensor):
        return x
    if isinstance(x := x.comparison if type(x) is Guess else x, FreeDim):
        whole = BOOL if x.op in COMPARISONS else INT64
        return full((), x, float_dtype(None) if _is_fraction(x) else whole)
    return constant(x, place=None if beside is None else place_of(beside))


def as_float(x: Operand) -> Tensor:
    """Return floats as they are, and integers in the default dtype."""
    tensor = as_tensor(x)
    return tensor if tensor._dtype in FLOATS else cast(tensor, float_dtype(None))


def _promote(a: DType, b: DType) -> DType:
    if a == b or (a in FLOATS and b not in FLOATS):
        return a
    if b in FLOATS and a not in FLOATS:
        return b
    if a in FLOATS:
        return FLOAT32 if {a, b} == HALVES else max(a, b, key=lambda dtype: dtype.itemsize)
    return np.promote_types(a, b)


def _is_fraction(number: Any) -> bool:
    if isinstance(number, FreeDim):
        parts = () if number.op in ("axis", *COMPARISONS) else number.args
        return number.op == "truediv" or any(map(_is_fraction, parts))
    return not isinstance(number, numbers.Integral | np.bool_)


def _is_truth(number: Any) -> bool:
    is_free = isinstance(number, FreeDim)
    return number.op in COMPARISONS if is_free else isinstance(number, bool | np.bool_)


def _scalar(number: Any, dtype: DType) -> Tensor:
    if isinstance(number, FreeDim):
        return full((), number, dtype)
    if dtype not in FLOATS:
        check_number(int(number), dtype, "the operand")
    elif abs(number) > 65504:  # NumPy warns where it rounds to infinity
        with np.errstate(over="ignore"):
            return Scalar(dtype.type(number))
    return Scalar(dtype.type(number))


def promoted(*operands: Operand, floats: bool = False, precise: bool = True) -> list[Tensor]:
    """Return the operands in one dtype. A number adapts to the tensors, but keeps its kind.

    Args:
        floats: Whether integers become floats.
        precise: Whether a number beside half precision stays float32, in which the op computes.
    """
    given = [x for x in operands if isinstance(x, Tensor)]
    if len(given) < len(operands):
        beside = given[0] if given else None
        operands = tuple(
            x if isinstance(x, _NUMBERS) and type(x) is not Guess else as_tensor(x, beside)
            for x in operands
        )
        given = [x for x in operands if isinstance(x, Tensor)]
    dtype = reduce(_promote, [x._dtype for x in given] or [BOOL])
    if dtype not in FLOATS:
        plain = [x for x in operands if not isinstance(x, Tensor)]
        if floats or any(map(_is_fraction, plain)):
            dtype = float_dtype(None)
        elif dtype == BOOL and not all(map(_is_truth, plain)):
            dtype = INT64
    of_numbers = compute_dtype(dtype) if precise and given else dtype
    return [cast(x, dtype) if isinstance(x, Tensor) else _scalar(x, of_numbers) for x in operands]
