"""Layer normalization."""

import math
from collections.abc import Sequence

from dualopt.eager.arguments import checked
from dualopt.eager.autocast import without_casts
from dualopt.eager.ops.layout import reshape_to
from dualopt.eager.ops.normalizing import normalize
from dualopt.eager.ops.operands import as_float
from dualopt.eager.parameter import Parameter
from dualopt.eager.shapes import Shape, as_shape, differ, is_known
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import DTypeLike
from dualopt.kernels.places import PlaceLike
from dualopt.nn.initializer import Constant
from dualopt.nn.layer import Layer
from dualopt.nn.parameters import AttrLike
from dualopt.options import fraction


def _normalized(shape: int | Sequence[int]) -> Shape:
    if not (dims := as_shape(shape, lowest=1)):
        raise ValueError("normalized_shape must have at least one size")
    return dims


@checked
def layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    name: str | None = None,
) -> Tensor:
    """Return `(x - mean) / sqrt(variance + epsilon) * weight + bias` over the last axes.

    Half precision is computed in float32, and the result has the dtype of `x`.

    >>> nn.functional.layer_norm(dualopt.to_tensor([1.0, 3.0]), 2, epsilon=0).tolist()
    [-1.0, 1.0]
    """
    x, dims = as_float(x), _normalized(normalized_shape)
    own = x._shape[-len(dims) :]
    if len(own) < len(dims) or any(map(differ, own, dims)):
        raise ValueError(f"layer_norm: shape {x._shape} does not end in normalized_shape {dims}")
    for what, given in (("weight", weight), ("bias", bias)):
        if given is not None and given._shape not in (dims, (math.prod(dims),)):
            raise ValueError(f"layer_norm: {what} must have shape {dims}, got {given._shape}")
    if not is_known(*own):  # the reshape fails in a run whose sizes are others
        x = reshape_to(x, x._shape[: -len(dims)] + dims)
    with without_casts():
        return normalize(x, weight, bias, axes=len(dims), epsilon=fraction("epsilon", epsilon))


class LayerNorm(Layer):
    """`functional.layer_norm`, with a flat weight of ones and a flat bias of zeros.

    >>> nn.LayerNorm([2, 3]).weight.shape
    [6]
    """

    _keeps_float32 = True

    @checked
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        epsilon: float = 1e-5,
        *,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: PlaceLike | None = None,
        dtype: DTypeLike | None = None,
        weight_attr: AttrLike = None,
        bias_attr: AttrLike = None,
        name: str | None = None,
    ) -> None:
        super().__init__(dtype=dtype)
        self.normalized_shape = _normalized(normalized_shape)
        self.epsilon = fraction("epsilon", epsilon)
        flat = [math.prod(self.normalized_shape)]
        self.weight: Parameter | None = self.create_parameter(
            flat, elementwise_affine and weight_attr, None, False, Constant(1.0), device
        )
        self.bias: Parameter | None = self.create_parameter(
            flat, elementwise_affine and bias and bias_attr, is_bias=True, device=device
        )

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.epsilon)

    def extra_repr(self) -> str:
        return f"normalized_shape={list(self.normalized_shape)}, epsilon={self.epsilon}"
