"""Ops on integer class labels. Each checks the labels when it runs, so in both modes."""

from typing import Any

from dualopt.eager.dispatch import apply
from dualopt.eager.op import Inferred, Op, each
from dualopt.eager.ops.operands import as_tensor
from dualopt.eager.shapes import Dim, Shape, Spec, as_int, differ
from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT32, INT64, INTEGERS
from dualopt.kernels.launch import Array


def as_labels(label: Any, beside: Tensor | None = None) -> Tensor:
    """Return class numbers that the user gave as a tensor."""
    tensor = as_tensor(label, beside)
    if tensor._dtype not in INTEGERS:
        raise TypeError(
            f"labels must be integers, got {tensor.dtype.name}. Convert them with astype('int64')."
        )
    return tensor


def _positions(
    device: Device, label: Array, classes: int, ignore_index: int | None
) -> tuple[Array, Array]:
    """Return the rows that count, and where their labels lie in the flattened matrix of scores."""
    flat = label.reshape(-1).astype(INT64, copy=False)
    rows = (
        device.xp.arange(flat.size) if ignore_index is None else (flat != ignore_index).nonzero()[0]
    )
    kept = flat if rows.size == flat.size else flat[rows]
    if kept.size:
        lowest, highest = int(kept.min()), int(kept.max())
        if lowest < 0 or highest >= classes:
            spared = "" if ignore_index is None else f" or ignore_index ({ignore_index})"
            raise ValueError(
                f"with {classes} classes, a label must be in [0, {classes}){spared}, "
                f"got {lowest if lowest < 0 else highest}"
            )
    return rows, rows * classes + kept


def _infer_nll(scores: Spec, label: Spec, *, ignore_index: int | None, mean: bool) -> Inferred:
    batch, given = scores.shape[:-1], label.shape
    wanted = (*batch, 1) if len(given) > len(batch) else batch
    if len(given) != len(wanted) or any(map(differ, given, wanted)):
        raise ValueError(
            f"scores of shape {scores.shape} need labels of shape {batch} or {(*batch, 1)}, "
            f"got {given}"
        )
    return () if mean else given, scores.dtype


def _nll(
    device: Device, out: Array, scores: Array, label: Array, *, ignore_index: int | None, mean: bool
) -> None:
    rows, positions = _positions(device, label, scores.shape[-1], ignore_index)
    picked = scores.reshape(-1)[positions]
    if mean:
        out[...] = (0 - picked.sum()) / out.dtype.type(max(rows.size, 1))
    else:
        out[...] = 0
        out.reshape(-1)[rows] = 0 - picked


def _nll_backward(
    device: Device,
    out: Array,
    g: Array,
    label: Array,
    *,
    to: Shape,
    ignore_index: int | None,
    mean: bool,
) -> None:
    rows, positions = _positions(device, label, to[-1], ignore_index)
    out[...] = 0
    share = g / out.dtype.type(max(rows.size, 1)) if mean else g.reshape(-1)[rows]
    out.reshape(-1)[positions] = -share


NLL_GRAD = Op("nll_grad", lambda g, label, to, **attrs: (to, g.dtype), _nll_backward)
NLL = Op(
    "nll",
    _infer_nll,
    _nll,
    each(lambda g, out, x, label, **attrs: apply(NLL_GRAD, g, label, to=x._shape, **attrs), None),
)


def negated_pick(
    scores: Tensor, label: Tensor, ignore_index: int | None = None, *, mean: bool = False
) -> Tensor:
    """Return minus the score, on the last axis, of each label, and 0 for an ignored one.

    With `mean`, return their mean over the labels that are not ignored, or 0 if all are.
    """
    return apply(NLL, scores, label, ignore_index=ignore_index, mean=mean)


def _one_hot(device: Device, out: Array, label: Array, *, classes: int) -> None:
    _, positions = _positions(device, label, classes, None)
    out[...] = 0
    out.reshape(-1)[positions] = 1


ONE_HOT = Op("one_hot", lambda label, classes: ((*label.shape, classes), FLOAT32), _one_hot)


def one_hot(x: Tensor, num_classes: Dim = -1, name: str | None = None) -> Tensor:
    """Return float32 rows on a new last axis, with 1 at each label and 0 elsewhere.

    Args:
        num_classes: -1 stands for the largest label plus one, which a program cannot know.

    >>> nn.functional.one_hot(dualopt.to_tensor([2, 0]), 3).tolist()
    [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    label, classes = as_labels(x), as_int(num_classes, "num_classes")
    if type(classes) is int and classes < 1:
        if classes != -1:
            raise ValueError(f"num_classes must be at least 1, or -1, got {classes}")
        if label._device is None:
            raise ValueError(f"{label!r} has no values yet to count classes by; pass num_classes")
        classes = int(label.numpy().max(initial=0)) + 1
    return apply(ONE_HOT, label, classes=classes)
