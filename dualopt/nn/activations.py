"""Activations: the functions that are made of other ops, and a layer for each activation."""

from collections.abc import Callable
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.ops import pointwise
from dualopt.eager.ops.arithmetic import where
from dualopt.eager.ops.creation import cast
from dualopt.eager.ops.normalizing import log_softmax, softmax
from dualopt.eager.ops.operands import as_float
from dualopt.eager.ops.pointwise import exp, expm1, gelu, log1p, relu, sigmoid, tanh
from dualopt.eager.ops.writes import in_place
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import is_grad_enabled
from dualopt.kernels.dtypes import compute_dtype
from dualopt.nn.layer import Layer
from dualopt.options import one_of


@checked
def silu(x: Tensor, inplace: bool | str | None = False, name: str | None = None) -> Tensor:
    """Return `x * sigmoid(x)`.

    Args:
        inplace: Whether to write the result into `x`, which must then need no gradient. A string
            in its place is the `name`.

    >>> nn.functional.silu(dualopt.to_tensor([0.0, 100.0]), inplace=True).tolist()
    [0.0, 100.0]
    """
    if name is None and isinstance(inplace, str):
        return pointwise.silu(x)
    if inplace not in (False, True, None):
        raise TypeError(f"silu(): inplace must be True or False, got {inplace!r}")
    if not inplace:
        return pointwise.silu(x)
    if is_grad_enabled() and not x.stop_gradient:
        raise ValueError(
            "inplace=True is not supported for a tensor that needs a gradient: gradients do not "
            "flow through a write in place. Leave it out."
        )
    return in_place(pointwise.silu)(x)


@checked
def relu6(x: Tensor, name: str | None = None) -> Tensor:
    """Return `min(max(x, 0), 6)`."""
    positive = relu(x)
    return where(positive >= 6, 6, positive)


@checked
def leaky_relu(x: Tensor, negative_slope: float = 0.01, name: str | None = None) -> Tensor:
    """Return `x` where it is positive, and `negative_slope * x` elsewhere.

    >>> nn.functional.leaky_relu(dualopt.to_tensor([-2.0, 2.0]), 0.25).tolist()
    [-0.5, 2.0]
    """
    x = as_float(x)
    return where(x > 0, x, x * negative_slope)


@checked
def elu(x: Tensor, alpha: float = 1.0, name: str | None = None) -> Tensor:
    """Return `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    x = as_float(x)
    positive = x > 0
    # The branch not taken must stay finite, or its gradient of 0 becomes NaN.
    return where(positive, x, expm1(where(positive, 0, x)) * alpha)


@checked
def softplus(x: Tensor, beta: float = 1, threshold: float = 20, name: str | None = None) -> Tensor:
    """Return `log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` is above `threshold`."""
    if beta == 0:
        raise ValueError("beta must not be 0: softplus divides by it")
    x = as_float(x)
    wide = cast(x, compute_dtype(x._dtype))
    z = wide * beta
    positive = z > 0
    smooth = where(positive, z, 0) + log1p(exp(where(positive, -z, z)))
    return cast(where(z > threshold, wide, smooth / beta), x._dtype)


_FUNCTIONS: tuple[Callable[..., Tensor], ...] = (
    *(elu, gelu, leaky_relu, log_softmax, relu, relu6),
    *(sigmoid, silu, softmax, softplus, tanh),
)


def activation_named(name: str) -> Callable[..., Tensor]:
    """Return the activation that has this name in `nn.functional`."""
    named = {function.__name__: function for function in _FUNCTIONS}
    return named[one_of("activation", name, *named)]


class Bound(Layer):
    """A function of one tensor, with its options bound."""

    def __init__(self, function: Callable[..., Tensor], **options: Any) -> None:
        super().__init__()
        self._function, self._options = function, options

    def forward(self, x: Tensor) -> Tensor:
        return self._function(x, **self._options)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options.items())


class ReLU(Bound):
    """Return `max(x, 0)`."""

    @checked
    def __init__(self, name: str | None = None) -> None:
        super().__init__(relu)


class ReLU6(Bound):
    """Return `min(max(x, 0), 6)`."""

    @checked
    def __init__(self, name: str | None = None) -> None:
        super().__init__(relu6)


class LeakyReLU(Bound):
    """Return `x` where it is positive, and `negative_slope * x` elsewhere."""

    @checked
    def __init__(self, negative_slope: float = 0.01, name: str | None = None) -> None:
        super().__init__(leaky_relu, negative_slope=negative_slope)


class ELU(Bound):
    """Return `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

    @checked
    def __init__(self, alpha: float = 1.0, name: str | None = None) -> None:
        super().__init__(elu, alpha=alpha)


class GELU(Bound):
    """Return `x` times the normal distribution function, or its tanh form if `approximate`."""

    @checked
    def __init__(self, approximate: bool | str = False, name: str | None = None) -> None:
        super().__init__(gelu, approximate=approximate)


class Silu(Bound):
    """Return `x * sigmoid(x)`. `inplace` writes it into an `x` that needs no gradient."""

    @checked
    def __init__(self, inplace: bool = False, name: str | None = None) -> None:
        super().__init__(silu, **({"inplace": True} if inplace else {}))


class Sigmoid(Bound):
    """Return `1 / (1 + exp(-x))`."""

    @checked
    def __init__(self, name: str | None = None) -> None:
        super().__init__(sigmoid)


class Tanh(Bound):
    """Return the hyperbolic tangent."""

    @checked
    def __init__(self, name: str | None = None) -> None:
        super().__init__(tanh)


class Softplus(Bound):
    """Return `log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` is above `threshold`."""

    @checked
    def __init__(self, beta: float = 1, threshold: float = 20, name: str | None = None) -> None:
        super().__init__(softplus, beta=beta, threshold=threshold)


class Softmax(Bound):
    """Return `exp(x) / sum(exp(x))` along an axis."""

    @checked
    def __init__(self, axis: int = -1, name: str | None = None) -> None:
        super().__init__(softmax, axis=axis)


class LogSoftmax(Bound):
    """Return `x - log(sum(exp(x)))` along an axis."""

    @checked
    def __init__(self, axis: int = -1, name: str | None = None) -> None:
        super().__init__(log_softmax, axis=axis)
