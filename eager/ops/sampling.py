"""Drawing categories from probabilities, on the device and without reading anything back."""

import math

from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import apply
from dualopt.eager.op import Op, like_input
from dualopt.eager.ops import reductions
from dualopt.eager.ops.creation import cast
from dualopt.eager.ops.elementwise import elementwise
from dualopt.eager.ops.random import unit_draws
from dualopt.eager.ops.ranges import float_from_bits
from dualopt.eager.ops.scans import cumsum
from dualopt.eager.ops.sorting import searchsorted, top_positions
from dualopt.eager.shapes import Dim, as_int, is_known
from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT64, FLOATS, INT64
from dualopt.kernels.ir import elementary, trace
from dualopt.kernels.ir.reductions import line_fold
from dualopt.kernels.ir.trace import Value
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import bind_pointwise


def _inspected(x: Value) -> tuple[Value, Value, Value]:
    """Return the weights in float64, the bits of each bad one, and a row's count above 0."""
    wide = x.astype(FLOAT64)
    is_good = (wide >= 0) & (wide < math.inf)
    positive = line_fold("sum", (wide > 0).astype(FLOAT64))
    return wide, trace.where(is_good, 0, wide.view(INT64)), positive.astype(INT64)


def _bad_weight(bits: int) -> Exception:
    found = float_from_bits(bits)
    return ValueError(f"multinomial needs finite probabilities of at least 0, got {found}")


def _bind_weights(device: Device, out: Array, x: Array, *, least: int) -> Call:
    def too_few(found: int) -> Exception:
        if not found:
            return ValueError("multinomial got a row whose probabilities are all 0")
        return ValueError(
            f"multinomial cannot draw {least} different categories from a row with {found} "
            "probabilities above 0. Draw fewer, or pass replacement=True."
        )

    if not x.shape[-1]:
        raise ValueError(f"multinomial needs at least one category, got shape {x.shape}")
    bad, counts = device.scratch(x.shape, INT64), device.scratch((*x.shape[:-1], 1), INT64)
    return in_turn(
        bind_pointwise(device, _inspected, (out, bad, counts), x, along=x.ndim - 1),
        device.range_check(bad, 0, 1, _bad_weight),
        device.range_check(counts, least, max(least, x.shape[-1]) + 1, too_few),
    )


_WEIGHTS = Op("checked_weights", lambda x, least: (x.shape, FLOAT64), bind=_bind_weights)
_GUMBEL = elementwise(
    "gumbel_scores",
    like_input,
    lambda weight, u: elementary.log(weight) - elementary.log(-elementary.log(u)),
)
"""Their largest `k` are a sample of `k` categories without replacement, in the order drawn."""


def _with_replacement(weights: Tensor, count: Dim) -> Tensor:
    # Integer shares add up exactly, so a category of probability 0 is never hit.
    scaled = weights / reductions.max(weights, -1, keepdim=True)
    shares = cast(scaled * (2.0**52 / reductions.sum(scaled, -1, keepdim=True)), INT64)
    ends = cumsum(shares, -1)
    points = unit_draws((*weights._shape[:-1], count), weights) * cast(ends[..., -1:], FLOAT64)
    return searchsorted(ends[..., :-1], cast(points, INT64), right=True)


@checked
def multinomial(
    x: Tensor, num_samples: int = 1, replacement: bool = False, name: str | None = None
) -> Tensor:
    """Draw int64 categories from each row of `x`: category `i` with probability `x[i] / sum(x)`.

    A program draws anew on each run. A negative, infinite or NaN value is an error, and so is a row
    with too few values above 0. A GPU raises it when the host next waits, as for a bad index.

    Args:
        x: A vector of weights, or a matrix with one in each row.
        num_samples: How many to draw from each row.
        replacement: Whether a category can be drawn more than once.

    >>> dualopt.multinomial(dualopt.to_tensor([0.0, 3.0, 0.0]), 2, replacement=True).tolist()
    [1, 1]
    """
    if x._dtype not in FLOATS:
        raise TypeError(f"multinomial needs float probabilities, got {x.dtype.name}")
    if x.ndim not in (1, 2):
        raise ValueError(f"multinomial takes a vector or a matrix, got shape {x._shape}")
    count = as_int(num_samples, "num_samples")
    if is_known(count) and count < 1:
        raise ValueError(f"num_samples must be at least 1, got {count}")
    if not replacement and is_known(count, x._shape[-1]) and count > x._shape[-1]:
        raise ValueError(
            f"multinomial cannot draw {count} different categories from {x._shape[-1]}. "
            "Draw fewer, or pass replacement=True."
        )
    weights = apply(_WEIGHTS, x, least=1 if replacement else count)
    if replacement:
        return _with_replacement(weights, count)
    return top_positions(apply(_GUMBEL, weights, unit_draws(x._shape, x)), count, largest=True)
