"""Products of vectors and matrices that hold their operands to a number of axes."""

from dualopt.eager.arguments import checked
from dualopt.eager.ops import reductions
from dualopt.eager.ops.creation import cast
from dualopt.eager.ops.layout import flatten, held_to, unsqueeze
from dualopt.eager.ops.matmul import matmul
from dualopt.eager.ops.operands import promoted
from dualopt.eager.shapes import differ
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import compute_dtype


@checked
def mm(input: Tensor, mat2: Tensor, name: str | None = None) -> Tensor:
    """Return `matmul(input, mat2)`."""
    return matmul(input, mat2)


@checked
def bmm(x: Tensor, y: Tensor, name: str | None = None) -> Tensor:
    """Return `x[i] @ y[i]` for two stacks of as many matrices. Use `matmul` to broadcast.

    >>> dualopt.bmm(dualopt.ones([5, 2, 3]), dualopt.ones([5, 3, 4])).shape
    [5, 2, 4]
    """
    if x.ndim != 3 or y.ndim != 3 or differ(x._shape[0], y._shape[0]):
        raise ValueError(
            f"bmm takes shapes [b, m, k] and [b, k, n], got {x.shape} and {y.shape}. "
            "Use matmul to broadcast."
        )
    return matmul(x, held_to(y, (x._shape[0], *y._shape[1:]), "bmm"))


@checked
def dot(x: Tensor, y: Tensor, name: str | None = None) -> Tensor:
    """Return `sum(x * y, -1)` for two vectors, or for two matrices of one shape.

    >>> dualopt.dot(dualopt.to_tensor([1, 2]), dualopt.to_tensor([3, 4])).item()
    11
    """
    if x.ndim not in (1, 2):
        raise ValueError(f"dot takes vectors, or matrices with one in each row, got {x.shape}")
    x, y = promoted(x, held_to(y, x._shape, "dot"))
    wide = compute_dtype(x._dtype)
    return cast(reductions.sum(cast(x, wide) * cast(y, wide), -1), x._dtype)


@checked
def outer(x: Tensor, y: Tensor, name: str | None = None) -> Tensor:
    """Return the matrix `out[i, j] = x[i] * y[j]`. The operands are flattened first.

    >>> dualopt.outer(dualopt.to_tensor([1, 2]), dualopt.to_tensor([3, 4])).tolist()
    [[3, 4], [6, 8]]
    """
    return unsqueeze(flatten(x), 1) * flatten(y)
