"""Root-mean-square normalization along the last axis, forward and backward, each as one kernel."""

from collections.abc import Sequence
from functools import partial

from dualopt.eager import shapes
from dualopt.eager.composed import composed_gradients
from dualopt.eager.dispatch import apply_all
from dualopt.eager.lines import LineForm, binding
from dualopt.eager.op import Inferred, Op
from dualopt.eager.ops import pointwise, reductions
from dualopt.eager.shapes import Spec
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import creating_graph
from dualopt.kernels.dtypes import DType, compute_dtype
from dualopt.kernels.ir.reductions import line_sum
from dualopt.kernels.ir.trace import Value, sqrt


def _normalized(x: Value, weight: Value, width: Value, epsilon: Value) -> tuple[Value, Value]:
    factor = 1 / sqrt(line_sum(x * x) / width + epsilon)
    return x * factor * weight, factor


def _by_input(x: Value, weight: Value, g: Value, factor: Value, width: Value) -> tuple[Value]:
    unit, scaled = x * factor, g * weight
    return ((scaled - unit * line_sum(scaled * unit) * (1 / width)) * factor,)


def _by_both(x: Value, weight: Value, g: Value, factor: Value, width: Value) -> tuple[Value, ...]:
    return *_by_input(x, weight, g, factor, width), x * factor * g


def _infer(x: Spec, weight: Spec, *, epsilon: float) -> list[Inferred]:
    if not x.shape or len(weight.shape) > 1 or any(map(shapes.differ, weight.shape, x.shape[-1:])):
        raise ValueError(f"a weight of shape {weight.shape} does not fit shape {x.shape}")
    return [(x.shape, x.dtype), ((*x.shape[:-1], 1), compute_dtype(x.dtype))]


def _form(x: Spec, weight: Spec, *, epsilon: float) -> LineForm:
    return LineForm(_normalized, (x.shape[-1], float(epsilon)))


def _infer_gradients(x: Spec, *others: Spec, summed: DType | None) -> list[Inferred]:
    return [(x.shape, x.dtype), *([] if summed is None else [(x.shape[-1:], summed)])]


def _gradients_form(x: Spec, *others: Spec, summed: DType | None) -> LineForm:
    if summed is None:
        return LineForm(_by_input, (x.shape[-1],))
    return LineForm(_by_both, (x.shape[-1],), (summed,))


def _in_ops(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x / pointwise.sqrt(reductions.mean(x * x, -1, keepdim=True) + epsilon) * weight


def _gradients(
    wanted: Sequence[bool],
    grads: Sequence[Tensor],
    outs: Sequence[Tensor],
    x: Tensor,
    weight: Tensor,
    *,
    epsilon: float,
) -> list[Tensor | None]:
    if creating_graph():
        return composed_gradients(partial(_in_ops, epsilon=epsilon), wanted, grads[0], x, weight)
    summed = weight._dtype if wanted[1] else None
    found = apply_all(_RMS_NORM_GRAD, x, weight, grads[0], outs[1], summed=summed)
    return [found[0], found[1] if wanted[1] else None]


_RMS_NORM_GRAD = Op(
    "rms_norm_grad",
    _infer_gradients,
    bind=binding(_gradients_form),
    lines=_gradients_form,
    several=True,
    in_place=True,
)
RMS_NORM = Op(
    "rms_norm",
    _infer,
    bind=binding(_form),
    lines=_form,
    several=True,
    saves=1,
    gradients=_gradients,
)
"""Of `x` and a weight: `x * factor * weight`, and `factor = 1 / sqrt(mean(x²) + epsilon)`."""
