"""Losses over classes: cross-entropy and the negative log-likelihood."""

import numbers
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.autocast import policy, without_casts
from dualopt.eager.ops.arithmetic import equal, not_equal, where
from dualopt.eager.ops.creation import cast
from dualopt.eager.ops.indexing import gather
from dualopt.eager.ops.layout import flatten, move_axis, reshape_to, squeeze, unsqueeze
from dualopt.eager.ops.normalizing import log_softmax
from dualopt.eager.ops.operands import as_float, as_tensor
from dualopt.eager.ops.pointwise import isinf, log
from dualopt.eager.shapes import as_axis, as_int, differ, shapes_differ
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import FLOATS, INT64, compute_dtype
from dualopt.nn.labels import (
    as_labels,
    cross_entropies,
    mean_cross_entropy,
    negated_pick,
)


def check_reduction(reduction: str) -> None:
    """Raise unless `reduced` knows this reduction."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def check_options(ignore_index: int, reduction: str, soft_label: bool, smoothing: float) -> None:
    """Raise unless `cross_entropy` takes these options together."""
    check_reduction(reduction)
    if as_int(ignore_index, "ignore_index") != -100 and soft_label:
        raise ValueError(
            f"ignore_index={ignore_index} needs integer labels. With soft labels, a row of zeros "
            "adds nothing to the loss."
        )
    if not (isinstance(smoothing, (float, numbers.Real)) and 0 <= smoothing <= 1):
        raise ValueError(f"label_smoothing must be in [0, 1], got {smoothing!r}")


def reduced(losses: Tensor, reduction: str, weights: Tensor | None = None) -> Tensor:
    """Reduce losses. A mean divides by the sum of the weights, and is 0 where that is."""
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if weights is None:
        return losses.mean()
    total = weights.sum()
    return losses.sum() / where(equal(total, 0), 1, total)


def in_result_dtype(loss: Tensor, input: Tensor) -> Tensor:
    """Round a loss to its input's dtype, except under `auto_cast`."""
    return cast(loss, input._dtype) if policy.get() is None else loss


def _class_weights(weight: Any, logp: Tensor) -> Tensor:
    tensor, classes = as_tensor(weight, logp), logp._shape[-1]
    if tensor.ndim != 1 or differ(tensor._shape[0], classes):
        raise ValueError(f"weight must have shape ({classes},), one a class, got {tensor._shape}")
    return reshape_to(cast(tensor, logp._dtype), (classes,))


def _with_hard_labels(
    logp: Tensor,
    label: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Tensor:
    losses = negated_pick(logp, label, ignore_index)
    label = cast(label, INT64)
    kept = not_equal(label, ignore_index)
    if smoothing:
        spread = reshape_to(logp.mean(-1), label._shape)
        losses = losses * (1 - smoothing) - where(kept, spread, 0) * smoothing
    if weight is None:
        return reduced(losses, reduction, kept)
    weights = reshape_to(gather(weight, flatten(where(kept, label, 0))), label._shape)
    if smoothing:
        weights = weights * (1 - smoothing) + weight.mean() * smoothing
    weights = where(kept, weights, 0)
    return reduced(losses * weights, reduction, weights)


def _with_soft_labels(
    logp: Tensor, label: Tensor, weight: Tensor | None, reduction: str, smoothing: float
) -> Tensor:
    if shapes_differ(label._shape, logp._shape):
        raise ValueError(f"soft labels need the input's shape {logp._shape}, got {label._shape}")
    # The reshape fails in a run whose free sizes differ, where a product might broadcast.
    target = reshape_to(cast(label, logp._dtype), logp._shape)
    if smoothing:
        target = target * (1 - smoothing) + smoothing / logp._shape[-1]
    masked = isinf(logp) & equal(target, 0)  # 0 * log(0) counts as 0
    losses = -(target * where(masked, 0, logp)).sum(-1, keepdim=True)
    if weight is None:
        return reduced(losses, reduction)
    weights = (target * weight).sum(-1, keepdim=True)
    return reduced(losses * weights, reduction, weights)


@checked
def cross_entropy(
    input: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
    name: str | None = None,
) -> Tensor:
    """Return `-sum(target * log(softmax(input)))` over the classes, reduced over the samples.

    Half precision is computed in float32, and rounded once at the end. Under `auto_cast` the
    result stays float32.

    Args:
        label: Class numbers, in the input's shape with the class axis left out or of size 1.
        weight: One for each class. A sample's loss is multiplied by `sum(target * weight)`, and
            the mean divides by the sum of those factors.
        ignore_index: A label whose samples add nothing, and are left out of the mean's count.
        reduction: `"mean"`, `"sum"` or `"none"`. The last gives the label's shape; with soft or
            smoothed labels, the input's shape with a class axis of size 1.
        soft_label: Whether `label` is the target itself: probabilities in the input's shape.
        axis: The axis of the classes.
        use_softmax: False if `input` holds probabilities rather than logits.
        label_smoothing: An `e` that makes the target `(1 - e) * target + e / classes`. With it,
            labels are soft if they are floats.

    >>> loss = nn.functional.cross_entropy(dualopt.zeros([3, 2]), dualopt.to_tensor([0, 1, 1]))
    >>> f"{loss:.4f}"
    '0.6931'
    """
    given = as_float(input)
    dtype = given._dtype if policy.get() is None else compute_dtype(given._dtype)
    is_plain = use_softmax and weight is None and not (soft_label or label_smoothing)
    given = given if is_plain else cast(given, dtype)
    label = as_tensor(label, given)
    soft = label._dtype in FLOATS if label_smoothing else soft_label
    check_options(ignore_index, reduction, soft, label_smoothing)
    if not given._shape:
        raise ValueError("cross_entropy needs an input with an axis of classes, got shape ()")
    axis = as_axis(axis, given.ndim)
    if label_smoothing and not soft and label.ndim == given.ndim - 1:
        label = unsqueeze(label, axis)
    moved, keeps_axis = axis != given.ndim - 1, label.ndim == given.ndim
    with without_casts():
        scores = given if is_plain else cast(given, compute_dtype(given._dtype))
        if moved:
            scores = move_axis(scores, axis, -1)
            label = move_axis(label, axis, -1) if keeps_axis else label
        ignored = int(ignore_index)
        if is_plain:
            label = as_labels(label)
            losses = mean_cross_entropy if reduction == "mean" else cross_entropies
            loss = losses(scores, label, ignored)
            loss = loss.sum() if reduction == "sum" else loss
        else:
            # `where` keeps the logarithm's 0 / 0 out of the gradient of a probability of 0.
            logp = log_softmax(scores) if use_softmax else log(where(equal(scores, 0), 0, scores))
            weight = None if weight is None else _class_weights(weight, logp)
            if soft:
                loss = _with_soft_labels(logp, label, weight, reduction, label_smoothing)
            else:
                hard = as_labels(label)
                loss = _with_hard_labels(logp, hard, weight, ignored, reduction, label_smoothing)
        if moved and keeps_axis and reduction == "none":
            loss = move_axis(loss, -1, axis)
    return cast(loss, dtype)


@checked
def nll_loss(
    input: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    name: str | None = None,
) -> Tensor:
    """Return `-weight[label] * input[label]`, for log-probabilities of `[batch, classes, ...]`.

    The options and the dtypes are those of `cross_entropy`. With "none", the result has the shape
    of the input without the classes.

    >>> nn.functional.nll_loss(dualopt.to_tensor([[-1.0, -2.0]]), dualopt.to_tensor([1])).item()
    2.0
    """
    given, ignored = as_float(input), as_int(ignore_index, "ignore_index")
    label = as_labels(label, given)
    check_reduction(reduction)
    if given.ndim < 2:
        raise ValueError(f"nll_loss needs an input of [batch, classes, ...], got {given._shape}")
    label = squeeze(label, 1) if label.ndim == given.ndim else label
    wanted = (given._shape[0], *given._shape[2:])
    if shapes_differ(label._shape, wanted):
        raise ValueError(
            f"nll_loss: an input of shape {given._shape} has its classes on axis 1, and needs "
            f"labels of shape {wanted}, got {label._shape}"
        )
    with without_casts():
        logp = move_axis(cast(given, compute_dtype(given._dtype)), 1, -1)
        weight = None if weight is None else _class_weights(weight, logp)
        loss = _with_hard_labels(logp, reshape_to(label, wanted), weight, ignored, reduction, 0.0)
    return in_result_dtype(loss, given)
