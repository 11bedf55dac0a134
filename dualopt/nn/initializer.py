"""Initializers: the ways in which a parameter gets its first values."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import EAGER, in_mode
from dualopt.eager.ops.arithmetic import where
from dualopt.eager.ops.creation import cast, full, host_array, refuse_raw_bits, to_tensor
from dualopt.eager.ops.factorizations import qr
from dualopt.eager.ops.layout import reshape_to, swap_last_axes
from dualopt.eager.ops.random import truncated_normal, uniform
from dualopt.eager.shapes import Shape
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import FLOAT64, DType, compute_dtype

__all__ = [
    "Assign",
    "Constant",
    "Initializer",
    "KaimingNormal",
    "KaimingUniform",
    "Normal",
    "Orthogonal",
    "TruncatedNormal",
    "Uniform",
    "XavierNormal",
    "XavierUniform",
    "calculate_gain",
]


class Initializer:
    """The base of initializers. A subclass defines `values`; calling one fills a parameter.

    >>> class Identity(nn.initializer.Initializer):
    ...     def values(self, shape, dtype):
    ...         return dualopt.eye(*shape, dtype=dtype)
    >>> layer = nn.Linear(2, 2)
    >>> Identity()(layer.weight)
    >>> layer.weight.tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """

    def values(self, shape: Shape, dtype: DType) -> Tensor:
        """Return the values for a parameter.

        Draw from dualopt's own random functions: a startup program can repeat only those.
        """
        raise NotImplementedError(f"{type(self).__name__} must define values(shape, dtype)")

    def __call__(self, param: Tensor) -> None:
        """Fill `param` at once, even while a program is being recorded."""
        if not isinstance(param, Tensor):
            raise TypeError(f"an initializer fills a parameter, got {type(param).__name__}")
        with in_mode(EAGER):
            param.set_value(self.values(param._shape, param._dtype))


def _check_finite(name: str, value: Any, lowest: float = -math.inf) -> None:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not math.isfinite(value) or value < lowest:
        bound = "" if lowest == -math.inf else f" and at least {lowest}"
        raise ValueError(f"{name} must be finite{bound}, got {value!r}")


@dataclass(frozen=True)
class Constant(Initializer):
    """Give every element `value`."""

    value: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.value, numbers.Real):
            raise TypeError(
                f"value must be a number, got {self.value!r}. For an array, use Assign."
            )

    def values(self, shape: Shape, dtype: DType) -> Tensor:
        return full(shape, self.value, dtype)


@checked
@dataclass(frozen=True)
class Normal(Initializer):
    """Draw from `N(mean, std²)`."""

    mean: float = 0.0
    std: float = 1.0
    name: str | None = None

    def __post_init__(self) -> None:
        _check_finite("mean", self.mean)
        _check_finite("std", self.std, 0)

    def values(self, shape: Shape, dtype: DType) -> Tensor:
        return truncated_normal(shape, dtype, self.mean, self.std)


@checked
@dataclass(frozen=True)
class TruncatedNormal(Initializer):
    """Draw from `N(mean, std²)` restricted to `[a, b]`. The bounds are values, not deviations."""

    mean: float = 0.0
    std: float = 1.0
    a: float = -2.0
    b: float = 2.0
    name: str | None = None

    def __post_init__(self) -> None:
        _check_finite("mean", self.mean)
        _check_finite("std", self.std, 0)
        if not self.a < self.b:
            raise ValueError(f"a must be below b, got {self.a!r} and {self.b!r}")

    def values(self, shape: Shape, dtype: DType) -> Tensor:
        return truncated_normal(shape, dtype, self.mean, self.std, self.a, self.b)


@checked
@dataclass(frozen=True)
class Uniform(Initializer):
    """Draw evenly from `[low, high)`."""

    low: float = -1.0
    high: float = 1.0
    name: str | None = None

    def __post_init__(self) -> None:
        _check_finite("low", self.low)
        _check_finite("high", self.high, self.low)

    def values(self, shape: Shape, dtype: DType) -> Tensor:
        return uniform(shape, dtype, self.low, self.high)


def _fans(shape: Shape) -> tuple[int, int]:
    """Return the fan in and out. A matrix is `[in, out]`, a filter `[out, in, ...]`."""
    sizes = [max(size, 1) for size in shape] or [1]
    if len(sizes) <= 2:
        return sizes[0], sizes[-1]
    window = math.prod(sizes[2:])
    return sizes[1] * window, sizes[0] * window


def _check_fan(name: str, fan: float | None) -> None:
    if fan is not None and not (isinstance(fan, numbers.Real) and 0 < fan < math.inf):
        raise ValueError(f"{name} must be above 0, or None to take it from the shape, got {fan!r}")


def _uniform_with_std(shape: Shape, dtype: DType, std: float) -> Tensor:
    return uniform(shape, dtype, -math.sqrt(3) * std, math.sqrt(3) * std)


@checked
@dataclass(frozen=True)
class _Xavier(Initializer):
    fan_in: float | None = None
    fan_out: float | None = None
    gain: float = 1.0
    name: str | None = None

    def __post_init__(self) -> None:
        _check_fan("fan_in", self.fan_in)
        _check_fan("fan_out", self.fan_out)
        _check_finite("gain", self.gain, 0)

    def _std(self, shape: Shape) -> float:
        fan_in, fan_out = _fans(shape)
        return self.gain * math.sqrt(2 / ((self.fan_in or fan_in) + (self.fan_out or fan_out)))


class XavierNormal(_Xavier):
    """Draw from `N(0, gain² * 2 / (fan_in + fan_out))`. A fan of None comes from the shape."""

    def values(self, shape: Shape, dtype: DType) -> Tensor:
        return truncated_normal(shape, dtype, 0.0, self._std(shape))


class XavierUniform(_Xavier):
    """Draw evenly within `±gain * sqrt(6 / (fan_in + fan_out))`. Weights get this by default."""

    def values(self, shape: Shape, dtype: DType) -> Tensor:
        return _uniform_with_std(shape, dtype, self._std(shape))


_GAINS = {"linear": 1.0, "sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}
_GAINS |= {f"conv{axes}d{kind}": 1.0 for kind in ("", "_transpose") for axes in (1, 2, 3)}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """Return the factor on the weights' deviation that suits an activation.

    Args:
        param: The negative slope of `"leaky_relu"`, 0.01 by default.

    >>> nn.initializer.calculate_gain("leaky_relu", 1.0)
    1.0
    """
    if nonlinearity == "leaky_relu":
        slope = 0.01 if param is None else param
        _check_finite("the negative slope", slope)
        return math.sqrt(2 / (1 + slope * slope))
    if nonlinearity not in _GAINS:
        raise ValueError(
            f"nonlinearity must be one of {[*_GAINS, 'leaky_relu']}, got {nonlinearity!r}"
        )
    if param:
        raise ValueError(
            f"{nonlinearity!r} has no negative slope, got {param!r}. "
            "Pass nonlinearity='leaky_relu' with it."
        )
    return _GAINS[nonlinearity]


@dataclass(frozen=True)
class _Kaiming(Initializer):
    fan_in: float | None = None
    negative_slope: float = 0.0
    nonlinearity: str = "relu"
    mode: str = "fan_in"

    def __post_init__(self) -> None:
        _check_fan("fan_in", self.fan_in)
        calculate_gain(self.nonlinearity, self.negative_slope)
        if self.mode not in ("fan_in", "fan_out"):
            raise ValueError(f"mode must be 'fan_in' or 'fan_out', got {self.mode!r}")
        if self.mode == "fan_out" and self.fan_in is not None:
            raise ValueError(f"mode='fan_out' has no use for fan_in={self.fan_in}; leave one out")

    def _std(self, shape: Shape) -> float:
        fan = self.fan_in or _fans(shape)[self.mode == "fan_out"]
        return calculate_gain(self.nonlinearity, self.negative_slope) / math.sqrt(fan)


class KaimingNormal(_Kaiming):
    """Draw from `N(0, gain² / fan)`, with the activation's gain and the fan that `mode` names."""

    def values(self, shape: Shape, dtype: DType) -> Tensor:
        return truncated_normal(shape, dtype, 0.0, self._std(shape))


class KaimingUniform(_Kaiming):
    """Draw evenly within `±gain * sqrt(3 / fan)`, with gain and fan as in `KaimingNormal`."""

    def values(self, shape: Shape, dtype: DType) -> Tensor:
        return _uniform_with_std(shape, dtype, self._std(shape))


@checked
@dataclass(frozen=True)
class Orthogonal(Initializer):
    """Draw a matrix with orthonormal rows, or columns if those are fewer, and scale it by `gain`.

    Every such matrix is equally likely. The axes after the first count as one.

    >>> w = nn.Linear(3, 5, nn.initializer.Orthogonal()).weight.numpy()
    >>> np.allclose(w @ w.T, np.eye(3), atol=1e-6)
    True
    """

    gain: float = 1.0
    name: str | None = None

    def __post_init__(self) -> None:
        _check_finite("gain", self.gain)

    def values(self, shape: Shape, dtype: DType) -> Tensor:
        if len(shape) < 2:
            raise ValueError(f"Orthogonal needs a parameter of 2 or more axes, got shape {shape}")
        rows, columns = shape[0], math.prod(shape[1:])
        tall = (max(rows, columns), min(rows, columns))
        q, r = qr(truncated_normal(tall, compute_dtype(dtype), 0.0, 1.0))
        q = where(r.diagonal() < 0, -q, q) * self.gain  # the library's own signs are not random
        return cast(reshape_to(q if rows >= columns else swap_last_axes(q), shape), dtype)


class Assign(Initializer):
    """Copy `value`: an array, a tensor or nested lists of the parameter's shape."""

    @checked
    def __init__(self, value: Any, name: str | None = None) -> None:
        refuse_raw_bits(value, FLOAT64)
        self._value = host_array(value, None if hasattr(value, "dtype") else FLOAT64).copy()

    def values(self, shape: Shape, dtype: DType) -> Tensor:
        if self._value.shape != shape:
            raise ValueError(
                f"Assign holds values of shape {self._value.shape}, but the parameter has {shape}"
            )
        return to_tensor(self._value, dtype)
