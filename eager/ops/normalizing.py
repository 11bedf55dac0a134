"""Ops that normalise along an axis, forward and backward, each as one generated kernel."""

import math
from collections.abc import Callable

from dualopt.eager import shapes
from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import apply
from dualopt.eager.op import Inferred, Op, each
from dualopt.eager.ops.creation import cast
from dualopt.eager.ops.layout import flatten, reshape_to, sum_to
from dualopt.eager.ops.operands import as_float
from dualopt.eager.shapes import Spec, as_axis
from dualopt.eager.tensor import Scalar, Tensor
from dualopt.kernels.calls import Call
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import DTypeLike, compute_dtype
from dualopt.kernels.ir.elementary import exp, log
from dualopt.kernels.ir.reductions import line_max, line_sum
from dualopt.kernels.ir.trace import Value, sqrt, where
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import Formula, bind_pointwise


def _infer_along(x: Spec, *others: Spec, axis: int) -> Inferred:
    if not 0 <= axis < len(x.shape):
        raise ValueError(f"axis must be in [0, {len(x.shape)}), got {axis}")
    return shapes.broadcast(x.shape, *(other.shape for other in others)), x.dtype


def _along(formula: Formula) -> Callable[..., Call]:
    def bind(device: Device, out: Array, *inputs: Array, axis: int) -> Call:
        return bind_pointwise(device, formula, out, *inputs, along=axis)

    return bind


def softmax_of(x: Value) -> Value:
    """Return the softmax along a line."""
    raised = exp(x - line_max(x))
    return raised / line_sum(raised)


def _masked_softmax_of(x: Value) -> Value:
    largest = line_max(x)
    hidden = largest == -math.inf
    raised = exp(x - where(hidden, 0, largest))
    return raised / where(hidden, 1, line_sum(raised))


def log_softmax_of(x: Value) -> Value:
    """Return the logarithm of the softmax along a line."""
    shifted = x - line_max(x)
    return shifted - log(line_sum(exp(shifted)))


def _softmax_op(name: str, formula: Formula, backward: Formula) -> Op:
    slope = Op(f"{name}_grad", _infer_along, bind=_along(backward), in_place=True)
    gradient = each(lambda g, out, x, axis: apply(slope, g, out, axis=axis))
    return Op(name, _infer_along, gradient=gradient, bind=_along(formula), in_place=True)


def _softmax_slope(g: Value, out: Value) -> Value:
    return out * (g - line_sum(g * out))


_SOFTMAX = _softmax_op("softmax", softmax_of, _softmax_slope)
_MASKED_SOFTMAX = _softmax_op("masked_softmax", _masked_softmax_of, _softmax_slope)
_LOG_SOFTMAX = _softmax_op("log_softmax", log_softmax_of, lambda g, out: g - exp(out) * line_sum(g))


def _apply_softmax(op: Op, x: Tensor, axis: int, dtype: DTypeLike | None) -> Tensor:
    x = as_float(x if dtype is None else cast(x, dtype))
    if not x._shape:
        return reshape_to(_apply_softmax(op, flatten(x), axis, None), ())
    return apply(op, x, axis=as_axis(axis, len(x._shape)))


@checked
def softmax(
    x: Tensor, axis: int = -1, dtype: DTypeLike | None = None, name: str | None = None
) -> Tensor:
    """Return `exp(x) / sum(exp(x))` along an axis, after a cast to `dtype` if one is given."""
    return _apply_softmax(_SOFTMAX, x, axis, dtype)


@checked
def log_softmax(
    x: Tensor, axis: int = -1, dtype: DTypeLike | None = None, name: str | None = None
) -> Tensor:
    """Return the logarithm of `softmax`, without its underflow."""
    return _apply_softmax(_LOG_SOFTMAX, x, axis, dtype)


def masked_softmax(x: Tensor) -> Tensor:
    """Return `softmax` along the last axis, but zeros for a row that is all minus infinity."""
    return _apply_softmax(_MASKED_SOFTMAX, x, -1, None)


def _standardized(x: Value, width: Value, epsilon: Value) -> tuple[Value, Value]:
    """Return `x` with mean 0 and variance 1 along its line, and the factor that scaled it."""
    centered = x - line_sum(x) / width
    factor = 1 / sqrt(line_sum(centered * centered) / width + epsilon)
    return centered * factor, factor


def _layer_norm(x: Value, weight: Value, bias: Value, width: Value, epsilon: Value) -> Value:
    return _standardized(x, width, epsilon)[0] * weight + bias


def _layer_norm_by_input(x: Value, weight: Value, g: Value, width: Value, epsilon: Value) -> Value:
    (standard, factor), scaled = _standardized(x, width, epsilon), g * weight
    drift = line_sum(scaled) + standard * line_sum(scaled * standard)
    return (scaled - drift * (1 / width)) * factor


def _infer_norm(x: Spec, weight: Spec, other: Spec, *, epsilon: float) -> Inferred:
    _infer_along(x, weight, other, axis=len(x.shape) - 1)
    return x.shape, x.dtype


def _on_last_axis(formula: Formula) -> Callable[..., Call]:
    def bind(device: Device, out: Array, *inputs: Array, epsilon: float) -> Call:
        numbers = (out.shape[-1], float(epsilon))
        return bind_pointwise(device, formula, out, *inputs, *numbers, along=out.ndim - 1)

    return bind


def _number(value: float, x: Tensor) -> Tensor:
    return Scalar(compute_dtype(x._dtype).type(value))


def _by_input(
    g: Tensor, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, **at: float
) -> Tensor:
    return apply(_LAYER_NORM_GRAD, x, weight, g, on=None, **at)


def _by_weight(
    g: Tensor, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, **at: float
) -> Tensor:
    terms = apply(_LAYER_NORM, cast(x, weight._dtype), g, _number(-0.0, x), on=None, **at)
    return sum_to(terms, weight._shape)


def _by_bias(
    g: Tensor, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, **at: float
) -> Tensor:
    return sum_to(cast(g, bias._dtype), bias._shape)


_LAYER_NORM_GRAD = Op(
    "layer_norm_grad", _infer_norm, bind=_on_last_axis(_layer_norm_by_input), in_place=True
)
_LAYER_NORM: Op = Op(
    "layer_norm",
    _infer_norm,
    gradient=each(_by_input, _by_weight, _by_bias),
    bind=_on_last_axis(_layer_norm),
)


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *, axes: int, epsilon: float
) -> Tensor:
    """Return `(x - mean) / sqrt(variance + epsilon) * weight + bias` over the last `axes` axes."""

    def operand(given: Tensor | None, absent: float) -> Tensor:
        if given is None:
            return _number(absent, x)
        flat = given if axes == 1 else flatten(given)
        wide = compute_dtype(x._dtype)
        return flat if compute_dtype(flat._dtype) == wide else cast(flat, wide)

    lines = x if axes == 1 else flatten(x, -axes)
    result = apply(_LAYER_NORM, lines, operand(weight, 1), operand(bias, -0.0), epsilon=epsilon)
    return result if axes == 1 else reshape_to(result, x._shape)
