"""The cross-entropy of probabilities and binary labels, with a check of their range."""

from typing import Any

from ml_dtypes import finfo

from dualopt.eager.op import Inferred, Op, each
from dualopt.eager.ops.arithmetic import maximum
from dualopt.eager.ops.creation import cast
from dualopt.eager.ops.ranges import float_from_bits
from dualopt.eager.shapes import Spec, shapes_differ
from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT64, INT64, compute_dtype
from dualopt.kernels.ir import trace
from dualopt.kernels.ir.elementary import log
from dualopt.kernels.ir.trace import Value
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import bind_pointwise


def _loss(p: Value, label: Value) -> tuple[Value, Value]:
    """Return the loss, and the bits of a `p` that is no probability, or else 0."""
    hit, miss = (trace.maximum(log(share), -100) for share in (p, 1 - p))
    outside = trace.where((p < 0) | (p > 1), p.astype(FLOAT64).view(INT64), 0)
    return (label - 1) * miss - label * hit, outside


def _not_a_probability(bits: int) -> Exception:
    return ValueError(
        f"binary_cross_entropy takes probabilities in [0, 1], got {float_from_bits(bits)}. "
        "For logits, use binary_cross_entropy_with_logits."
    )


def _infer(p: Spec, label: Spec) -> Inferred:
    if shapes_differ(p.shape, label.shape):
        raise ValueError(f"the label must have the input's shape {p.shape}, got {label.shape}")
    return p.shape, compute_dtype(p.dtype)


def _bind(device: Device, out: Array, p: Array, label: Array) -> Call:
    outside = device.scratch(out.shape, INT64)
    loss = bind_pointwise(device, _loss, (out, outside), p, label)
    return in_turn(loss, device.range_check(outside, 0, 1, _not_a_probability))


def _gradient(g: Tensor, out: Tensor, p: Tensor, label: Tensor, **attrs: Any) -> Tensor:
    # A sigmoid that has rounded to 1 still has a slope of up to this gap. Dividing by less than
    # the gap would give its logit a gradient far above 1.
    gap = float(finfo(p._dtype).epsneg)  # type: ignore[no-untyped-call]
    wide = cast(p, out._dtype)
    return cast(g * (wide - label) / maximum(wide * maximum(1 - wide, gap), 1e-12), p._dtype)


BINARY_CROSS_ENTROPY = Op(
    "binary_cross_entropy", _infer, bind=_bind, gradient=each(_gradient, None)
)
"""Of probabilities, and labels that have the result's dtype and need no gradient."""
