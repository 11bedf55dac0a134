"""Comparing whole tensors. Each result is a bool tensor, so that a program can hold it."""

from dualopt.eager.arguments import checked
from dualopt.eager.ops import pointwise, reductions
from dualopt.eager.ops.arithmetic import equal
from dualopt.eager.ops.creation import cast, full_beside
from dualopt.eager.ops.layout import flatten, held_to
from dualopt.eager.shapes import is_known, shapes_differ
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import BOOL, FLOAT64, INT64


@checked
def isclose(
    x: Tensor,
    y: Tensor,
    rtol: float = 1e-05,
    atol: float = 1e-08,
    equal_nan: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return `abs(x - y) <= atol + rtol * abs(y)`, in float64, for two tensors of one shape.

    An infinity is close only to itself, and a NaN only to a NaN and only with `equal_nan`.

    >>> dualopt.isclose(dualopt.to_tensor([1.0, 2.0]), dualopt.ones([2]), atol=0.5).tolist()
    [True, False]
    """
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"rtol and atol must be at least 0, got {rtol} and {atol}")
    x, y = (cast(part.detach(), FLOAT64) for part in (x, held_to(y, x._shape, "isclose")))
    gap = pointwise.abs(x - y)
    close = equal(x, y) | (pointwise.isfinite(gap) & (gap <= atol + rtol * pointwise.abs(y)))
    return close | (pointwise.isnan(x) & pointwise.isnan(y)) if equal_nan else close


@checked
def allclose(
    x: Tensor,
    y: Tensor,
    rtol: float = 1e-05,
    atol: float = 1e-08,
    equal_nan: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return whether `isclose` holds for every element.

    >>> bool(dualopt.allclose(dualopt.to_tensor([1.000001]), dualopt.ones([1])))
    True
    """
    return reductions.all(isclose(x, held_to(y, x._shape, "allclose"), rtol, atol, equal_nan))


@checked
def equal_all(x: Tensor, y: Tensor, name: str | None = None) -> Tensor:
    """Return whether two tensors have the same shape and equal elements.

    >>> bool(dualopt.equal_all(dualopt.ones([2]), dualopt.ones([1, 2])))
    False
    """
    if shapes_differ(x._shape, y._shape):
        return full_beside(x, (), False, BOOL)
    same = reductions.all(equal(flatten(x)[: y.size], flatten(y)[: x.size]))
    for a, b in zip(x._shape, y._shape, strict=True):
        if not is_known(a, b):
            same &= equal(full_beside(x, (), a - b, INT64), 0)
    return same
