"""The Newton-Schulz iteration, which takes the singular values of stacked matrices towards 1."""

from collections.abc import Sequence
from typing import TypeAlias

from dualopt.eager.ops.arithmetic import equal, where
from dualopt.eager.ops.creation import cast
from dualopt.eager.ops.matmul import matmul
from dualopt.eager.ops.triangles import diagonals
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import compute_dtype

Table: TypeAlias = Sequence[Sequence[float]]
"""The coefficients `(a, b, c)` of each iteration."""


def newton_schulz(x: Tensor, table: Table, *, gram: bool = False) -> Tensor:
    """Return `x` after `X = (a + b * R + c * R @ R) @ X`, with `R = X @ X.T`, for each row.

    Args:
        x: Matrices on the last two axes, with no singular value above 1. Products are in its dtype.
        gram: Whether to multiply a few iterations' polynomials together before they meet `X`.
            That saves work, and is done, only where one side is over 1.5 times the other.
    """
    rows, columns = x.shape[-2:]
    is_tall = rows > columns
    gram = gram and 2 * max(rows, columns) > 3 * min(rows, columns)
    for run in _runs(table) if gram else ([row] for row in table):
        r = matmul(x, x, is_tall, not is_tall)
        q = z = _polynomial(r, *run[0])
        for row in run[1:]:
            r = z @ r @ z
            z = _polynomial(r, *row)
            q = z @ q
        x = matmul(x, q, transpose_y=True) if is_tall else q @ x
    return x


def _runs(table: Table) -> list[Table]:
    """Cut after the second iteration, and then after every third.

    Rounding gives `R` small negative eigenvalues, which grow until it is taken from `X` anew.
    """
    return [table[:2], *(table[at : at + 3] for at in range(2, len(table), 3))]


def _polynomial(r: Tensor, a: float, b: float, c: float) -> Tensor:
    """Return `a * I + b * r + c * r @ r`, by one product and one pass that rounds once."""
    wide = compute_dtype(r.dtype)
    terms = b * cast(r, wide) + c * cast(r @ r, wide)
    return cast(where(equal(diagonals(r), 0), terms + a, terms), r.dtype)
