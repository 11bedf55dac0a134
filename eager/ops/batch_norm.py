"""Batch normalization as ops: the batch's statistics, the normalization, and its gradients.

The statistics are an op of their own, so that a program which is cloned for evaluation can put the
running ones in their place. Vectors have an item for each channel, in the dtype of the arithmetic.
"""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from dualopt.eager.composed import composed_gradients
from dualopt.eager.dispatch import apply, apply_all
from dualopt.eager.op import Inferred, Op, like_input
from dualopt.eager.ops.layout import reshape_to
from dualopt.eager.ops.normalizing import standardized
from dualopt.eager.ops.pointwise import rsqrt
from dualopt.eager.shapes import Spec, differ
from dualopt.eager.tensor import Scalar, Tensor
from dualopt.eager.tracking import creating_graph
from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOATS, compute_dtype
from dualopt.kernels.ir.trace import Value, sqrt
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import bind_pointwise, unchanged
from dualopt.kernels.reducing import bind_reduction


def _vector(x: Spec, axis: int) -> Inferred:
    if not 0 <= axis < len(x.shape) or x.dtype not in FLOATS:
        raise ValueError(
            f"the input must be floats with channels on axis {axis}, got {x.dtype} of shape "
            f"{x.shape}"
        )
    return (x.shape[axis],), compute_dtype(x.dtype)


def _infer_vectors(x: Spec, *others: Spec, axis: int, **attrs: Any) -> list[Inferred]:
    return [_vector(x, axis)] * 2


def _infer(x: Spec, *vectors: Spec, axis: int, **attrs: Any) -> list[Inferred]:
    (channels,), dtype = _vector(x, axis)
    for given in vectors:
        if (
            given.dtype != dtype
            or len(given.shape) > 1
            or differ((*given.shape, None)[0], channels)
        ):
            raise ValueError(
                f"statistics, weights and biases must be {dtype} of shape ({channels},), got "
                f"{given.dtype} of shape {given.shape}"
            )
    return [(x.shape, x.dtype)]


def _along(x: Array, axis: int, *vectors: Array) -> list[Array]:
    """Return views that broadcast along the channels of `x`. Numbers stay as they are."""
    key = tuple([slice(None) if at == axis else None for at in range(x.ndim)])
    return [vector[key] if vector.ndim else vector for vector in vectors]


def _count(x: Array, axis: int) -> int:
    return int(x.size // max(x.shape[axis], 1))


def _others(x: Array, axis: int) -> list[int]:
    return [at for at in range(x.ndim) if at != axis]


def _bind_moments(device: Device, out: Sequence[Array], x: Array, *, axis: int) -> Call:
    """Take two passes, since a sum of plain squares loses the variance beside a large mean."""
    average = partial(
        bind_reduction,
        device,
        axes=_others(x, axis),
        finish=operator.truediv,
        finish_inputs=[_count(x, axis)],
    )
    mean, variance = _along(x, axis, *out)
    return in_turn(average(unchanged, mean, x), average(_squared_deviation, variance, x, mean))


def _squared_deviation(x: Value, mean: Value) -> Value:
    return (x - mean) * (x - mean)


def _standardized(value: Value, variance: Value, epsilon: Value) -> Value:
    return value / sqrt(variance + epsilon)


def _normalized(x: Value, mean: Value, scale: Value, bias: Value) -> Value:
    return (x - mean) * scale + bias


def _bind(
    device: Device,
    out: Sequence[Array],
    x: Array,
    *vectors: Array,
    axis: int,
    epsilon: float,
    batch: bool,
) -> Call:
    mean, variance, weight, bias = vectors
    scale = device.scratch(*_vector(x, axis))
    return in_turn(
        bind_pointwise(device, _standardized, scale, weight, variance, float(epsilon)),
        bind_pointwise(device, _normalized, out[0], x, *_along(x, axis, mean, scale, bias)),
    )


def _terms(x: Value, g: Value, mean: Value) -> tuple[Value, Value]:
    return g * (x - mean), g


def _by_vectors(
    products: Value, total: Value, variance: Value, epsilon: Value
) -> tuple[Value, Value]:
    return _standardized(products, variance, epsilon), total


def _bind_by_vectors(
    device: Device,
    out: Sequence[Array],
    x: Array,
    g: Array,
    *statistics: Array,
    axis: int,
    epsilon: float,
) -> Call:
    mean, variance = _along(x, axis, *statistics)
    return bind_reduction(
        device,
        _terms,
        tuple(out),
        *(x, g, mean),
        axes=_others(x, axis),
        finish=_by_vectors,
        finish_inputs=(variance, float(epsilon)),
    )


def _coefficients(
    variance: Value, weight: Value, by_weight: Value, by_bias: Value, epsilon: Value, count: Value
) -> tuple[Value, Value, Value]:
    scale, slope = (_standardized(value, variance, epsilon) for value in (weight, by_weight))
    return scale, slope / count, by_bias / count


def _by_input(x: Value, g: Value, mean: Value, scale: Value, slope: Value, drift: Value) -> Value:
    return (g - drift - (x - mean) * slope) * scale


def _bind_by_input(
    device: Device,
    out: Array,
    x: Array,
    g: Array,
    mean: Array,
    *vectors: Array,
    axis: int,
    epsilon: float,
) -> Call:
    shape, dtype = _vector(x, axis)
    room = device.scratch((3, *shape), dtype)
    found = room[0], room[1], room[2]
    return in_turn(
        bind_pointwise(device, _coefficients, found, *vectors, float(epsilon), _count(x, axis)),
        bind_pointwise(device, _by_input, out, x, g, *_along(x, axis, mean, *found)),
    )


def _in_ops(x: Tensor, *vectors: Tensor, axis: int, epsilon: float, batch: bool) -> Tensor:
    shape = tuple([size if at == axis else 1 for at, size in enumerate(x._shape)])
    mean, variance, weight, bias = (reshape_to(v, shape) if v.ndim else v for v in vectors)
    if batch:
        return standardized(x, _others(x, axis), epsilon) * weight + bias
    return (x - mean) * rsqrt(variance + epsilon) * weight + bias


def _gradients(
    wanted: Sequence[bool],
    grads: Sequence[Tensor],
    outs: Sequence[Tensor],
    x: Tensor,
    *vectors: Tensor,
    batch: bool,
    **attrs: Any,
) -> list[Tensor | None]:
    if creating_graph():
        formula = partial(_in_ops, batch=batch, **attrs)
        return composed_gradients(formula, wanted, grads[0], x, *vectors)
    (g,), (mean, variance, weight, _) = grads, vectors
    found: list[Tensor | None] = [None] * 5
    if batch or True in wanted[1:]:
        found[3:] = by_weight, by_bias = apply_all(_BY_VECTORS, x, g, mean, variance, **attrs)
    if wanted[0] and batch:
        found[0] = apply(_BY_INPUT, x, g, mean, variance, weight, by_weight, by_bias, **attrs)
    elif wanted[0]:
        zero, nothing = (Scalar(mean._dtype.type(number)) for number in (0.0, -0.0))
        (found[0],) = apply_all(
            BATCH_NORM, g, zero, variance, weight, nothing, batch=False, **attrs
        )
    if wanted[1] or wanted[2]:
        factor = rsqrt(variance + attrs["epsilon"])
        found[1:3] = -by_bias * weight * factor, by_weight * weight * factor * factor * -0.5
    return found


_BY_VECTORS = Op("batch_norm_weights_grad", _infer_vectors, bind=_bind_by_vectors, several=True)
_BY_INPUT = Op("batch_norm_input_grad", like_input, bind=_bind_by_input, in_place=True)
BATCH_MOMENTS = Op("batch_moments", _infer_vectors, bind=_bind_moments, several=True, constant=True)
"""Gives each channel's mean and biased variance. `BATCH_NORM` has their part of the gradient."""
BATCH_NORM = Op("batch_norm", _infer, bind=_bind, several=True, gradients=_gradients)
"""Takes `x`, a mean, a variance, a weight and a bias. `batch` says that the first two are `x`'s."""
