"""The lower and upper triangles of matrices, as for causal masks."""

from dualopt.eager.arguments import checked
from dualopt.eager.ops.arithmetic import where
from dualopt.eager.ops.indexing import positions_along
from dualopt.eager.ops.layout import unsqueeze
from dualopt.eager.shapes import as_int
from dualopt.eager.tensor import Tensor


def diagonals(x: Tensor) -> Tensor:
    """Return the matrix that has each element's column less its row."""
    if x.ndim < 2:
        raise ValueError(f"a triangle needs at least 2 axes, got shape {x._shape}")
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
