"""Layers that are linear in their input: the affine map, flattening and the identity."""

from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.autocast import cast_for, policy, without_casts
from dualopt.eager.dispatch import apply
from dualopt.eager.ops.layout import flatten
from dualopt.eager.ops.matmul import AFFINE, matmul
from dualopt.eager.ops.operands import as_tensor
from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Tensor
from dualopt.nn.layer import Layer
from dualopt.nn.parameters import AttrLike


def _is_plain(x: Any, weight: Any, bias: Any) -> bool:
    """Return whether these are rows, a matrix and a vector to go with it, of one dtype."""
    return (
        isinstance(x, Tensor)
        and isinstance(weight, Tensor)
        and isinstance(bias, Tensor)
        and x._dtype == weight._dtype == bias._dtype
        and len(x._shape) >= len(weight._shape) == 2
        and bias._shape == weight._shape[1:]
    )


@checked
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, name: str | None = None
) -> Tensor:
    """Return `x @ weight + bias`, for a weight of shape `[in_features, out_features]`.

    >>> nn.functional.linear(dualopt.ones([1, 3]), dualopt.ones([3, 2])).tolist()
    [[3.0, 3.0]]
    """
    if policy.get() is None and _is_plain(x, weight, bias):
        return apply(AFFINE, x, weight, bias)  # type: ignore[arg-type]
    left, right = cast_for("linear", as_tensor(x, weight), weight)
    if bias is None:
        return matmul(left, right)
    if isinstance(bias, Tensor):
        (bias,) = cast_for("linear", bias)
    if _is_plain(left, right, bias):
        with without_casts():
            return apply(AFFINE, left, right, bias)
    product = matmul(left, right)
    (shift,) = cast_for("linear", as_tensor(bias, product))
    with without_casts():  # the sum is part of the linear map, whatever list `add` is on
        return product + shift


class Linear(Layer):
    """The map `x @ weight + bias` on the last axis. The weight is `[in_features, out_features]`.

    Args:
        weight_attr: A `ParamAttr`. By default, the weight is drawn by `XavierUniform`.
        bias_attr: A `ParamAttr`, or False for no bias. By default, the bias is zeros.

    >>> nn.Linear(3, 2)(dualopt.ones([5, 3])).shape
    [5, 2]
    """

    @checked
    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: AttrLike = None,
        bias_attr: AttrLike = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        if weight_attr is False:
            raise ValueError("weight_attr must not be False: only the bias can be left out")
        self.weight: Parameter = self.create_parameter([in_features, out_features], weight_attr)
        self.bias: Parameter | None = self.create_parameter([out_features], bias_attr, is_bias=True)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        inputs, outputs = self.weight.shape
        return f"in_features={inputs}, out_features={outputs}, dtype={self.weight.dtype.name}"


class Flatten(Layer):
    """Make one axis of those from `start_axis` to `stop_axis`; by default, of all but the first.

    >>> nn.Flatten()(dualopt.ones([5, 8, 8])).shape
    [5, 64]
    """

    def __init__(self, start_axis: int = 1, stop_axis: int = -1) -> None:
        super().__init__()
        self.start_axis, self.stop_axis = start_axis, stop_axis

    def forward(self, input: Tensor) -> Tensor:
        return flatten(input, self.start_axis, self.stop_axis)


class Identity(Layer):
    """Return the input. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input
