"""Norms of vectors and matrices. Half precision is computed in float32, and rounded once."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.autocast import cast_for, without_casts
from dualopt.eager.ops import pointwise, reductions
from dualopt.eager.ops.arithmetic import equal, not_equal, where
from dualopt.eager.ops.creation import cast, float_dtype, full_beside
from dualopt.eager.ops.factorizations import svd
from dualopt.eager.ops.layout import merged_last, reshape_to, transpose
from dualopt.eager.ops.slicing import concat
from dualopt.eager.shapes import Axes, as_axes, as_axis, is_known, listed, reduced_shape
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import FLOATS, DTypeLike, compute_dtype

_MATRIX_ORDERS = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


def _except_at_zero(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return a function that is 0 at 0, with a gradient of 0 there and not NaN."""
    is_zero = equal(x, 0)
    return where(is_zero, 0, function(where(is_zero, 1, x)))


def _largest(sizes: Tensor, axes: Sequence[int]) -> Tensor:
    """Return the largest magnitude, which is 0 where there is none."""
    if all(is_known(x := sizes._shape[at]) and x > 0 for at in axes):
        return reductions.max(sizes, axes)
    rows = merged_last(sizes, axes)
    zero = full_beside(rows, (*rows._shape[:-1], 1), 0)
    return reductions.max(concat([zero, rows], -1), -1)


def _of_vectors(x: Tensor, p: float, axes: Sequence[int]) -> Tensor:
    if p == 2:
        return _except_at_zero(pointwise.sqrt, reductions.sum(x * x, axes))
    if p == 0:
        return reductions.sum(not_equal(x, 0), axes, x._dtype)
    sizes = pointwise.abs(x)
    if p == 1:
        return reductions.sum(sizes, axes)
    extreme = _largest if p > 0 else reductions.min
    if math.isinf(p):
        return extreme(sizes, axes)
    # Dividing by the extreme keeps a large power from overflowing.
    unit = extreme(sizes.detach(), axes)
    divisor = where(pointwise.isfinite(unit) & (unit > 0), unit, 1)
    scaled = sizes / reshape_to(divisor, reduced_shape(x._shape, axes))
    total = reductions.sum(_except_at_zero(lambda y: y**p, scaled), axes)
    root = _except_at_zero(lambda y: y ** (1 / p), total) * divisor
    return where(equal(unit, 0) | pointwise.isinf(unit), unit, root)


def _of_matrices(x: Tensor, p: Any, axes: Sequence[int]) -> Tensor:
    if p == "fro":
        return _of_vectors(x, 2, axes)
    x = transpose(x, [*(at for at in range(x.ndim) if at not in axes), *axes])
    if p == "nuc":
        return reductions.sum(svd(x)[1], -1)
    sizes = svd(x)[1] if abs(p) == 2 else _of_vectors(x, 1, [-2 if abs(p) == 1 else -1])
    return (reductions.max if p > 0 else reductions.min)(sizes, -1)


def _norm(
    of: Callable[..., Tensor], x: Tensor, p: Any, axes: Sequence[int], keepdim: bool
) -> Tensor:
    if x._dtype not in FLOATS:
        raise TypeError(f"a norm needs floats, got {x.dtype.name}. Use astype() first.")
    (x,) = cast_for("sum", x)
    with without_casts():
        found = cast(of(cast(x, compute_dtype(x._dtype)), p, axes), x._dtype)
    return reshape_to(found, reduced_shape(x._shape, axes)) if keepdim else found


@checked
def vector_norm(
    x: Tensor,
    p: float = 2.0,
    axis: Axes = None,
    keepdim: bool = False,
    name: str | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Return `sum(abs(x) ** p) ** (1 / p)` over the given axes, or over all.

    Where the norm is 0, so is its gradient.

    Args:
        p: Any number. `inf` and `-inf` give the largest and smallest magnitude, and 0 counts the
            elements that are not zero.
        dtype: What `x` is cast to first.

    >>> dualopt.linalg.vector_norm(dualopt.to_tensor([3.0, -4.0]), 1).item()
    7.0
    """
    if not isinstance(p, Real) or math.isnan(p):
        raise ValueError(f"a vector norm's p must be a number, got {p!r}")
    x = x if dtype is None else cast(x, float_dtype(dtype))
    return _norm(_of_vectors, x, float(p), as_axes(axis, x.ndim), keepdim)


@checked
def matrix_norm(
    x: Tensor,
    p: float | str = "fro",
    axis: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return a norm of the matrices whose rows and columns lie along two axes.

    Args:
        p: "fro" for the root of the sum of squares. "nuc", 2 and -2 for the singular values' sum,
            largest and smallest. 1 and -1 for the largest and smallest sum of a column's
            magnitudes, and `inf` and `-inf` for those of a row's.

    >>> dualopt.linalg.matrix_norm(dualopt.to_tensor([[1.0, -2.0], [3.0, 4.0]]), 1).item()
    6.0
    """
    if p not in _MATRIX_ORDERS:
        raise ValueError(f"a matrix norm's p must be one of {_MATRIX_ORDERS}, got {p!r}")
    if len(listed(axis)) != 2 or len(as_axes(axis, x.ndim)) != 2:
        raise ValueError(f"a matrix norm with p={p!r} needs two axes, got {listed(axis)}")
    return _norm(_of_matrices, x, p, [as_axis(at, x.ndim) for at in axis], keepdim)


@checked
def norm(
    x: Tensor,
    p: float | str | None = None,
    axis: Axes = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> Tensor:
    """Return `linalg.matrix_norm` for two axes or `p="nuc"`, and else `linalg.vector_norm`.

    By default, and with `p="fro"`, it is the root of the sum of squares over any axes.

    >>> dualopt.to_tensor([[3.0, 4.0], [0.0, 2.0]]).norm(axis=1).tolist()
    [5.0, 2.0]
    """
    x = x if dtype is None else cast(x, float_dtype(dtype))
    if p is None or p == "fro":
        return vector_norm(x, 2, axis, keepdim)
    if p == "nuc" or len(listed(axis)) == 2:
        return matrix_norm(x, p, range(x.ndim) if axis is None else listed(axis), keepdim)
    return vector_norm(x, p, axis, keepdim)  # type: ignore[arg-type]


@checked
def dist(x: Tensor, y: Tensor, p: float = 2, name: str | None = None) -> Tensor:
    """Return `linalg.vector_norm(x - y, p)`."""
    return vector_norm(x - y, p)
