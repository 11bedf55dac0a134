"""Scaling vectors to unit length."""

from dualopt.eager.arguments import checked
from dualopt.eager.autocast import without_casts
from dualopt.eager.ops.arithmetic import where
from dualopt.eager.ops.creation import cast
from dualopt.eager.ops.norms import vector_norm
from dualopt.eager.ops.operands import as_float
from dualopt.eager.shapes import as_axis
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import compute_dtype
from dualopt.options import real, refuse


@checked
def normalize(
    x: Tensor,
    p: float = 2,
    axis: int = 1,
    epsilon: float = 1e-12,
    out: None = None,
    name: str | None = None,
) -> Tensor:
    """Return `x / max(norm, epsilon)`, with the `p`-norm along an axis.

    Half precision is computed in float32, and the result has the dtype of `x`.

    >>> nn.functional.normalize(dualopt.to_tensor([[1.0, -3.0], [0.0, 0.0]]), 1).tolist()
    [[0.25, -0.75], [0.0, 0.0]]
    """
    refuse("out", out is not None, "use the tensor that normalize returns")
    x, least = as_float(x), real("epsilon", epsilon, at_least=0)
    with without_casts():
        wide = cast(x, compute_dtype(x._dtype))
        size = vector_norm(wide, p, as_axis(axis, x.ndim), keepdim=True)
        return cast(wide / where(size < least, least, size), x._dtype)
