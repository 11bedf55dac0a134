"""Normalization over the last axes: by mean and variance, or by the root mean square."""

import math
from collections.abc import Sequence

from dualopt.eager.arguments import checked
from dualopt.eager.autocast import without_casts
from dualopt.eager.ops.layout import reshape_to
from dualopt.eager.ops.normalizing import apply_norm, normalize
from dualopt.eager.ops.operands import as_float
from dualopt.eager.ops.rms_norm import RMS_NORM
from dualopt.eager.parameter import Parameter
from dualopt.eager.shapes import Shape, as_shape, is_known, shapes_differ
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


def _ending_in(owner: str, x: Tensor, dims: Shape, **affine: Tensor | None) -> Tensor:
    """Return `x` with `dims` as its last sizes. Raise unless it and the affine tensors fit them."""
    own = x._shape[-len(dims) :]
    if shapes_differ(own, dims):
        raise ValueError(f"{owner}: shape {x._shape} does not end in normalized_shape {dims}")
    for what, given in affine.items():
        if given is not None and given._shape not in (dims, (math.prod(dims),)):
            raise ValueError(f"{owner}: {what} must have shape {dims}, got {given._shape}")
    # The reshape fails in a run whose free sizes are others.
    return x if is_known(*own) else reshape_to(x, x._shape[: -len(dims)] + dims)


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
    dims = _normalized(normalized_shape)
    x = _ending_in("layer_norm", as_float(x), dims, weight=weight, bias=bias)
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


def _rms_norm(x: Tensor, dims: Shape, weight: Tensor | None, epsilon: float) -> Sequence[Tensor]:
    x = _ending_in("rms_norm", as_float(x), dims, weight=weight)
    with without_casts():
        return apply_norm(RMS_NORM, x, len(dims), epsilon, weight)


@checked
def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float = 1e-5,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `input * r * weight` and `r = 1 / sqrt(mean(input²) + eps)`, over the last axes.

    The result is a pair, as Paddle's is. `r` has the shape of the leading axes, and no gradient.
    Half precision is computed in float32: the output has the dtype of `input`, and `r` is float32.

    >>> out, r = nn.functional.rms_norm(dualopt.to_tensor([[2.0, -2.0]]), [2], eps=0)
    >>> out.tolist(), r.tolist()
    ([[1.0, -1.0]], [0.5])
    """
    out, factor = _rms_norm(input, _normalized(normalized_shape), weight, fraction("eps", eps))
    return out, reshape_to(factor.detach(), factor._shape[:-1])


class RMSNorm(Layer):
    """The map `x / sqrt(mean(x²) + epsilon) * weight` over the last axes.

    Half precision is computed in float32, and the result has the dtype of `x`.

    Args:
        normalized_shape: The sizes of the last axes, which is the shape of the weight of ones.
        elementwise_affine: False for no weight.

    >>> nn.RMSNorm(2, epsilon=0)(dualopt.to_tensor([3.0, -3.0])).tolist()
    [1.0, -1.0]
    """

    _keeps_float32 = True

    @checked
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        epsilon: float = 1e-5,
        *,
        elementwise_affine: bool = True,
        device: PlaceLike | None = None,
        dtype: DTypeLike | None = None,
        weight_attr: AttrLike = None,
        name: str | None = None,
    ) -> None:
        super().__init__(dtype=dtype)
        self.normalized_shape = dims = _normalized(normalized_shape)
        self.epsilon = fraction("epsilon", epsilon)
        self.weight: Parameter | None = self.create_parameter(
            dims, elementwise_affine and weight_attr, None, False, Constant(1.0), device
        )

    def forward(self, input: Tensor) -> Tensor:
        return _rms_norm(input, self.normalized_shape, self.weight, self.epsilon)[0]

    def extra_repr(self) -> str:
        return f"normalized_shape={list(self.normalized_shape)}, epsilon={self.epsilon}"
