"""Ops that normalise along an axis, forward and backward, each as one generated kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

from dualopt.eager import shapes
from dualopt.eager.arguments import checked
from dualopt.eager.composed import composed_gradients
from dualopt.eager.dispatch import apply, apply_all
from dualopt.eager.lines import LineForm, binding
from dualopt.eager.op import Gradient, Inferred, Op, each
from dualopt.eager.ops import pointwise, reductions
from dualopt.eager.ops.creation import cast
from dualopt.eager.ops.layout import flatten, reshape_to
from dualopt.eager.ops.operands import as_float
from dualopt.eager.shapes import Spec, as_axis
from dualopt.eager.tensor import Scalar, Tensor
from dualopt.eager.tracking import creating_graph
from dualopt.kernels.calls import Call
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import DType, DTypeLike, compute_dtype
from dualopt.kernels.ir.elementary import exp, log
from dualopt.kernels.ir.reductions import line_max, line_sum
from dualopt.kernels.ir.trace import Value, sqrt, where
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import Formula, bind_pointwise


def _infer_along(x: Spec, *others: Spec, axis: int) -> Inferred:
    if not 0 <= axis < len(x.shape):
        raise ValueError(f"axis must be in [0, {len(x.shape)}), got {axis}")
    return shapes.broadcast(x.shape, *(other.shape for other in others)), x.dtype


def _along(name: str, formula: Formula, gradient: Gradient | None = None) -> Op:
    def bind(device: Device, out: Array, *inputs: Array, axis: int) -> Call:
        return bind_pointwise(device, formula, out, *inputs, along=axis)

    def lines(x: Spec, *others: Spec, axis: int) -> LineForm | None:
        return LineForm(formula) if axis == len(x.shape) - 1 else None

    return Op(name, _infer_along, gradient=gradient, bind=bind, lines=lines, in_place=True)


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


def _softmax_op(name: str, formula: Formula, backward: Formula, second: Gradient) -> Op:
    """`backward(g, out)` is the gradient, and `second` the gradient of that."""
    slope = _along(f"{name}_grad", backward, second)
    return _along(name, formula, each(lambda g, out, x, axis: apply(slope, g, out, axis=axis)))


def _softmax_slope(g: Value, out: Value) -> Value:
    return out * (g - line_sum(g * out))


def _softmax_second(k: int, g: Tensor, _: Tensor, first: Tensor, y: Tensor, *, axis: int) -> Tensor:
    total = partial(reductions.sum, axis=axis, keepdim=True)
    return g * (first - total(first * y)) - first * total(g * y) if k else y * (g - total(g * y))


def _log_softmax_second(
    k: int, g: Tensor, _: Tensor, first: Tensor, y: Tensor, *, axis: int
) -> Tensor:
    total, weighted = partial(reductions.sum, axis=axis, keepdim=True), g * pointwise.exp(y)
    return -weighted * total(first) if k else g - total(weighted)


_SOFTMAX = _softmax_op("softmax", softmax_of, _softmax_slope, _softmax_second)
_MASKED_SOFTMAX = _softmax_op("masked_softmax", _masked_softmax_of, _softmax_slope, _softmax_second)
_LOG_SOFTMAX = _softmax_op(
    "log_softmax", log_softmax_of, lambda g, out: g - exp(out) * line_sum(g), _log_softmax_second
)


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


def _layer_norm(
    x: Value, weight: Value, bias: Value, width: Value, epsilon: Value
) -> tuple[Value, Value, Value]:
    """Return the result, and the mean and the factor that standardized the line."""
    mean = line_sum(x) / width
    factor = 1 / sqrt(line_sum((x - mean) * (x - mean)) / width + epsilon)
    return (x - mean) * factor * weight + bias, mean, factor


@dataclass(frozen=True)
class _LayerNormSlopes:
    """The input's gradient, and the terms of the weight's and the bias's if they are wanted."""

    wanted: tuple[bool, ...]

    def __call__(
        self, x: Value, weight: Value, g: Value, mean: Value, factor: Value, width: Value
    ) -> tuple[Value, ...]:
        standard, scaled = (x - mean) * factor, g * weight
        drift = line_sum(scaled) + standard * line_sum(scaled * standard)
        return (scaled - drift * (1 / width)) * factor, *compress((standard * g, g), self.wanted)


def _infer_norm(x: Spec, weight: Spec, bias: Spec, *, epsilon: float) -> list[Inferred]:
    _infer_along(x, weight, bias, axis=len(x.shape) - 1)
    return [(x.shape, x.dtype), *[((*x.shape[:-1], 1), compute_dtype(x.dtype))] * 2]


def _norm_form(x: Spec, *others: Spec, epsilon: float) -> LineForm:
    return LineForm(_layer_norm, (x.shape[-1], float(epsilon)))


_Sums = tuple[DType | None, ...]


def _infer_slopes(x: Spec, *others: Spec, sums: _Sums) -> list[Inferred]:
    return [(x.shape, x.dtype), *((x.shape[-1:], dtype) for dtype in sums if dtype is not None)]


def _slopes_form(x: Spec, *others: Spec, sums: _Sums) -> LineForm:
    formula = _LayerNormSlopes(tuple([dtype is not None for dtype in sums]))
    return LineForm(formula, (x.shape[-1],), tuple([d for d in sums if d is not None]))


def standardized(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    """Return `(x - mean) / sqrt(variance + epsilon)` over some axes, in tensor ops."""
    centered = x - reductions.mean(x, axes, keepdim=True)
    variance = reductions.mean(centered * centered, axes, keepdim=True)
    return centered / pointwise.sqrt(variance + epsilon)


def _norm_gradients(
    wanted: Sequence[bool],
    grads: Sequence[Tensor],
    outs: Sequence[Tensor],
    x: Tensor,
    *affine: Tensor,
    epsilon: float,
) -> list[Tensor | None]:
    if creating_graph():
        formula = lambda x, weight, bias: standardized(x, [-1], epsilon) * weight + bias  # noqa: E731
        return composed_gradients(formula, wanted, grads[0], x, *affine)
    sums = tuple([t._dtype if w else None for t, w in zip(affine, wanted[1:], strict=True)])
    by_input, *rest = apply_all(_NORM_GRAD, x, affine[0], grads[0], *outs[1:], sums=sums)
    return [by_input, *(None if dtype is None else rest.pop(0) for dtype in sums)]


_NORM_GRAD = Op(
    "layer_norm_grad",
    _infer_slopes,
    bind=binding(_slopes_form),
    lines=_slopes_form,
    several=True,
    in_place=True,
)
_NORM = Op(
    "layer_normalization",
    _infer_norm,
    bind=binding(_norm_form),
    lines=_norm_form,
    several=True,
    saves=2,
    gradients=_norm_gradients,
)


def _layer_norm_alone(*inputs: Value) -> Value:
    return _layer_norm(*inputs)[0]


def _gradient_alone(k: int, g: Tensor, out: Tensor, *inputs: Tensor, epsilon: float) -> Any:
    outs = apply_all(_NORM, *inputs, epsilon=epsilon)
    return _norm_gradients([at == k for at in range(3)], [g], outs, *inputs, epsilon=epsilon)[k]


# Older saved programs hold this form, which keeps no mean and no factor.
Op(
    "layer_norm",
    lambda *inputs, epsilon: _infer_norm(*inputs, epsilon=epsilon)[0],
    gradient=_gradient_alone,
    bind=binding(lambda x, *_, epsilon: LineForm(_layer_norm_alone, (x.shape[-1], float(epsilon)))),
)


def apply_norm(
    op: Op, x: Tensor, axes: int, epsilon: float, *affine: Tensor | None
) -> tuple[Tensor, ...]:
    """Apply an op that normalizes one axis to the last `axes` axes. Its statistics come flat.

    Args:
        affine: The weight, and the bias if the op takes one. None leaves the values as they are.
    """
    wide = compute_dtype(x._dtype)

    def operand(given: Tensor | None, neutral: float) -> Tensor:
        if given is None:
            return Scalar(wide.type(neutral))
        flat = given if axes == 1 else flatten(given)
        return flat if compute_dtype(flat._dtype) == wide else cast(flat, wide)

    lines = x if axes == 1 else flatten(x, -axes)
    results = apply_all(op, lines, *map(operand, affine, (1, -0.0)), epsilon=epsilon)
    return results if axes == 1 else (reshape_to(results[0], x._shape), *results[1:])


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *, axes: int, epsilon: float
) -> Tensor:
    """Return `(x - mean) / sqrt(variance + epsilon) * weight + bias` over the last `axes` axes."""
    return apply_norm(_NORM, x, axes, epsilon, weight, bias)[0]
