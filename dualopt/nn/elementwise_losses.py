"""Losses that compare each element with its own label.

Half precision is computed in float32, and rounded once. Under `auto_cast` the result stays float32.
"""

from collections.abc import Callable
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.autocast import without_casts
from dualopt.eager.dispatch import apply
from dualopt.eager.ops.arithmetic import equal, where
from dualopt.eager.ops.binary_cross_entropy import BINARY_CROSS_ENTROPY
from dualopt.eager.ops.creation import cast
from dualopt.eager.ops.layout import EXPAND, reshape_to
from dualopt.eager.ops.operands import as_float, as_tensor, promoted
from dualopt.eager.ops.pointwise import exp, log, log1p
from dualopt.eager.shapes import differ, padded, shapes_differ
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import compute_dtype
from dualopt.nn.class_losses import check_reduction, in_result_dtype, reduced
from dualopt.options import one_of, real


def _of_error(
    owner: str, penalty: Callable[[Tensor], Tensor], input: Tensor, label: Tensor, reduction: str
) -> Tensor:
    """Return the reduced penalties of `input - label`, of which one may broadcast to the other."""
    check_reduction(reduction)
    x = as_float(input)
    with without_casts():
        x, y = promoted(x, as_tensor(label, x))
        rank = max(x.ndim, y.ndim)
        sizes = zip(padded(x._shape, rank), padded(y._shape, rank), strict=True)
        if {(True, False), (False, True)} <= {(a == 1, b == 1) for a, b in sizes}:
            raise ValueError(
                f"{owner}: shapes {x._shape} and {y._shape} would compare each input with each "
                "label. Reshape one to match the other."
            )
        wide = compute_dtype(x._dtype)
        loss = reduced(penalty(cast(x, wide) - cast(y, wide)), reduction)
    return in_result_dtype(loss, x)


@checked
def mse_loss(
    input: Tensor, label: Tensor, reduction: str = "mean", name: str | None = None
) -> Tensor:
    """Return `(input - label)²`, reduced by `"mean"`, `"sum"` or `"none"`.

    One operand may broadcast to the other's shape. Half precision is computed in float32, and
    under `auto_cast` the result stays float32.

    >>> nn.functional.mse_loss(dualopt.to_tensor([1.0, 3.0]), dualopt.zeros([2])).item()
    5.0
    """
    return _of_error("mse_loss", lambda error: error * error, input, label, reduction)


def square_error_cost(input: Tensor, label: Tensor) -> Tensor:
    """Return `(input - label)²` for each element: `mse_loss` without a reduction."""
    return mse_loss(input, label, "none")


@checked
def l1_loss(
    input: Tensor, label: Tensor, reduction: str = "mean", name: str | None = None
) -> Tensor:
    """Return `|input - label|`, with the reductions, shapes and dtypes of `mse_loss`.

    >>> nn.functional.l1_loss(dualopt.to_tensor([1.0, -3.0]), dualopt.zeros([2])).item()
    2.0
    """
    return _of_error("l1_loss", abs, input, label, reduction)


@checked
def smooth_l1_loss(
    input: Tensor,
    label: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    is_huber: bool = True,
    name: str | None = None,
) -> Tensor:
    """Return Huber's loss: `e² / 2` up to `e = delta`, and `delta * (e - delta / 2)` beyond.

    `e` is `|input - label|`. The reductions, shapes and dtypes are those of `mse_loss`.

    Args:
        is_huber: If False, the loss is divided by `delta`, so that its slope ends at 1.

    >>> nn.functional.smooth_l1_loss(dualopt.to_tensor([1.0, 3.0]), 0.0, "none", 2.0).tolist()
    [0.5, 4.0]
    """
    limit = real("delta", delta, above=0)

    def penalty(error: Tensor) -> Tensor:
        size = where(error > 0, error, 0 - error)  # `abs` would lose the curvature at 0
        inner = where(size > limit, limit, size)
        huber: Tensor = inner * (size - inner * 0.5)
        return huber if is_huber else huber / limit

    return _of_error("smooth_l1_loss", penalty, input, label, reduction)


def _target(owner: str, label: Any, x: Tensor) -> Tensor:
    """Return a label in the shape of `x`, and in the dtype of the loss. It gets no gradient."""
    y = as_tensor(label, x).detach()
    if shapes_differ(y._shape, x._shape):
        raise ValueError(
            f"{owner}: the label must have the input's shape {x._shape}, got {y._shape}"
        )
    # The reshape fails in a run whose free sizes differ, where a product might broadcast.
    return reshape_to(cast(y, compute_dtype(x._dtype)), x._shape)


def _weighted(losses: Tensor, what: str, weight: Any) -> Tensor:
    if weight is None:
        return losses
    given = cast(as_tensor(weight, losses), losses._dtype)
    sizes = zip(given._shape[::-1], losses._shape[::-1], strict=False)
    if given.ndim > losses.ndim or any(own != 1 and differ(own, size) for own, size in sizes):
        raise ValueError(
            f"{what} must broadcast to the input's shape {losses._shape}, got {given._shape}"
        )
    return losses * apply(EXPAND, given, to=losses._shape)


@checked
def binary_cross_entropy(
    input: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    name: str | None = None,
) -> Tensor:
    """Return `-weight * (label * log(input) + (1 - label) * log(1 - input))`, reduced.

    Each logarithm is at least -100. After a sigmoid, `binary_cross_entropy_with_logits` is more
    accurate. The reductions and dtypes are those of `mse_loss`.

    Args:
        input: Probabilities. One outside [0, 1] is an error.
        label: In the input's shape. It gets no gradient.
        weight: Broadcasts to the input's shape. The mean still divides by the number of elements.

    >>> loss = nn.functional.binary_cross_entropy(dualopt.to_tensor([0.5]), dualopt.ones([1]))
    >>> f"{loss:.4f}"
    '0.6931'
    """
    check_reduction(reduction)
    p = as_float(input)
    with without_casts():
        losses = apply(BINARY_CROSS_ENTROPY, p, _target("binary_cross_entropy", label, p))
        loss = reduced(_weighted(losses, "weight", weight), reduction)
    return in_result_dtype(loss, p)


@checked
def binary_cross_entropy_with_logits(
    logit: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
    name: str | None = None,
) -> Tensor:
    """Return `binary_cross_entropy(sigmoid(logit), ...)`, accurate at any finite logit.

    Args:
        label: As in Paddle, one of -100 gives a loss of 0, which the mean still counts.
        pos_weight: Multiplies the term of the positive labels, and broadcasts as `weight` does.

    >>> logit = dualopt.to_tensor([-1000.0, 1000.0])
    >>> nn.functional.binary_cross_entropy_with_logits(logit, [1, 1], None, "none").tolist()
    [1000.0, 0.0]
    """
    check_reduction(reduction)
    given = as_float(logit)
    with without_casts():
        y = _target("binary_cross_entropy_with_logits", label, given)
        x, hit, miss = cast(given, y._dtype), _weighted(y, "pos_weight", pos_weight), 1 - y
        positive = x > 0
        size = where(positive, x, -x)  # `abs` would have no slope at 0
        losses = where(positive, miss, hit) * size + (hit + miss) * log1p(exp(-size))
        loss = reduced(_weighted(where(equal(y, -100), 0, losses), "weight", weight), reduction)
    return in_result_dtype(loss, given)


KL_REDUCTIONS = ("mean", "batchmean", "sum", "none")


@checked
def kl_div(
    input: Tensor,
    label: Tensor,
    reduction: str = "mean",
    log_target: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return `label * (log(label) - input)`, which is 0 where the label is not above 0.

    Args:
        input: Log-probabilities.
        label: Probabilities in the input's shape. As in Paddle, they get no gradient.
        reduction: "mean", "sum", "none", or "batchmean", which divides the sum by the size of the
            first axis, and so gives the mean Kullback-Leibler divergence.
        log_target: Whether `label` holds log-probabilities too.

    >>> nn.functional.kl_div(dualopt.to_tensor([[-0.5, -2.0]]), [[1.0, 0.0]], "batchmean").item()
    0.5
    """
    one_of("reduction", reduction, *KL_REDUCTIONS)
    given = as_float(input)
    with without_casts():
        y = _target("kl_div", label, given)
        p = exp(y) if log_target else where(y < 0, 0, y)
        absent = equal(p, 0)
        logp = y if log_target else log(where(absent, 1, p))
        losses = p * where(absent, 0, logp - cast(given, y._dtype))
        if reduction == "batchmean":
            loss = losses.sum() / (given._shape[0] if given.ndim else 1)
        else:
            loss = reduced(losses, reduction)
    return in_result_dtype(loss, given)
