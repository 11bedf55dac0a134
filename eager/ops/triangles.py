"""The diagonals of matrices, and their lower and upper triangles, as for causal masks."""

from dualopt.eager.arguments import checked
from dualopt.eager.ops import reductions
from dualopt.eager.ops.arithmetic import masked_fill, where
from dualopt.eager.ops.creation import cast, full_beside
from dualopt.eager.ops.indexing import positions_along
from dualopt.eager.ops.layout import transpose, unsqueeze
from dualopt.eager.ops.slicing import concat
from dualopt.eager.shapes import as_axis, as_int
from dualopt.eager.tensor import Tensor


def diagonals(x: Tensor) -> Tensor:
    """Return the matrix that has each element's column less its row."""
    if x.ndim < 2:
        raise ValueError(f"tril and triu need at least 2 axes, got shape {x._shape}")
    rows, columns = (positions_along(size, x) for size in x._shape[-2:])
    return columns - unsqueeze(rows, 1)


@checked
def tril(x: Tensor, diagonal: int = 0, name: str | None = None) -> Tensor:
    """Return `x` with zeros above a diagonal of its last two axes. 1 is the one above the main.

    >>> dualopt.tril(dualopt.ones([2, 2])).tolist()
    [[1.0, 0.0], [1.0, 1.0]]
    """
    return where(diagonals(x) <= as_int(diagonal, "diagonal"), x, False)


@checked
def triu(x: Tensor, diagonal: int = 0, name: str | None = None) -> Tensor:
    """Return `x` with zeros below a diagonal of its last two axes."""
    return where(diagonals(x) >= as_int(diagonal, "diagonal"), x, False)


@checked
def diagonal(
    x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1, name: str | None = None
) -> Tensor:
    """Return a copy of a diagonal of two axes, as the last axis. 1 is the one above the main.

    For a stack of matrices, pass `axis1=-2, axis2=-1`.

    >>> dualopt.diagonal(dualopt.arange(6).reshape([2, 3]), 1).tolist()
    [1, 5]
    """
    if x.ndim < 2:
        raise ValueError(f"a diagonal needs at least 2 axes, got shape {x._shape}")
    plane = [as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)]
    if plane[0] == plane[1]:
        raise ValueError(f"axis1 and axis2 must be different axes, got {axis1} and {axis2}")
    x = transpose(x, [axis for axis in range(x.ndim) if axis not in plane] + plane)
    offset = as_int(offset, "offset")
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    at = positions_along(x._shape[-2], x)[: x._shape[-1]]
    return x[..., at, at]


@checked
def trace(
    x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1, name: str | None = None
) -> Tensor:
    """Return the sum of what `diagonal` gives, in the dtype of `x`."""
    return cast(reductions.sum(diagonal(x, offset, axis1, axis2), -1), x._dtype)


@checked
def diag(x: Tensor, offset: int = 0, padding_value: float = 0, name: str | None = None) -> Tensor:
    """Return a matrix's diagonal, or the square matrix with a vector on that diagonal.

    Args:
        offset: Which diagonal: 1 is the one above the main.
        padding_value: What the square matrix holds elsewhere.

    >>> dualopt.diag(dualopt.to_tensor([1, 2])).tolist()
    [[1, 0], [0, 2]]
    """
    if x.ndim == 2:
        return diagonal(x, offset)
    if x.ndim != 1:
        raise ValueError(f"diag takes a vector or a matrix, got shape {x.shape}")
    offset = as_int(offset, "offset")
    spare = full_beside(x, (abs(offset),), 0)
    line = concat([spare, x] if offset > 0 else [x, spare])
    at = positions_along(line._shape[0], x)
    return masked_fill(line, at - unsqueeze(at, 1) != offset, padding_value)
