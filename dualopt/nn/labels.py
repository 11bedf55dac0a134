"""Ops on integer class labels. Each checks the labels when it runs, so in both modes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.composed import composed_gradients
from dualopt.eager.dispatch import apply, apply_all
from dualopt.eager.lines import LineForm, binding
from dualopt.eager.op import Bind, Inferred, Op, each, like_input
from dualopt.eager.ops.layout import flatten, reshape_to
from dualopt.eager.ops.normalizing import log_softmax, softmax_of
from dualopt.eager.ops.operands import as_tensor
from dualopt.eager.shapes import Dim, Spec, as_int, is_known, shapes_differ
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import creating_graph
from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT32, FLOAT64, INT32, INT64, INTEGERS, compute_dtype
from dualopt.kernels.ir.access import index
from dualopt.kernels.ir.elementary import exp, log
from dualopt.kernels.ir.native import quick_exp
from dualopt.kernels.ir.reductions import line_max, line_sum
from dualopt.kernels.ir.trace import Value, maximum, where
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import Formula, bind_pointwise


def as_labels(label: Any, beside: Tensor | None = None) -> Tensor:
    """Return class numbers that the user gave as a tensor."""
    tensor = as_tensor(label, beside)
    if tensor._dtype not in INTEGERS:
        raise TypeError(
            f"labels must be integers, got {tensor.dtype.name}. Convert them with astype('int64')."
        )
    return tensor


def _bad_label(classes: int, ignore_index: int | None, label: int) -> ValueError:
    spared = "" if ignore_index is None else f" or ignore_index ({ignore_index})"
    return ValueError(
        f"with {classes} classes, a label must be in [0, {classes}){spared}, got {label}"
    )


def _bind_check(device: Device, label: Array, *, classes: int, ignore_index: int | None) -> Call:
    """Kernels only compare labels with positions, so a bad one reads nothing out of bounds."""
    error = partial(_bad_label, classes, ignore_index)
    return device.range_check(label, 0, classes, error, ignore_index)


def _infer_nll(scores: Spec, label: Spec, *, ignore_index: int | None, softmax: bool) -> Inferred:
    batch, given = scores.shape[:-1], label.shape
    wanted = (*batch, 1) if len(given) > len(batch) else batch
    if shapes_differ(given, wanted):
        raise ValueError(
            f"scores of shape {scores.shape} need labels of shape {batch} or {(*batch, 1)}, "
            f"got {given}"
        )
    return given, scores.dtype


def _column(array: Array, scores: Array) -> Array:
    return array if array.ndim == scores.ndim else array[..., None]


def _picked(x: Value, label: Value) -> Value:
    return line_sum(where(index() == label, x, 0))


def _nll(x: Value, label: Value, ignored: Value) -> Value:
    return where(label.astype(INT64) == ignored, 0, 0 - _picked(x, label))


def _softmax_nll(x: Value, label: Value, ignored: Value) -> Value:
    largest = line_max(x)
    loss = log(line_sum(exp(x - largest))) - (_picked(x, label) - largest)
    return where(label.astype(INT64) == ignored, 0, loss)


def _nll_slope(x: Value, label: Value, g: Value, ignored: Value) -> Value:
    return where((index() == label) & (label.astype(INT64) != ignored), -g, 0)


def _softmax_nll_slope(x: Value, label: Value, g: Value, ignored: Value) -> Value:
    return where(label.astype(INT64) == ignored, 0, (softmax_of(x) - (index() == label)) * g)


def _bind_nll(
    device: Device,
    out: Array,
    scores: Array,
    label: Array,
    *,
    ignore_index: int | None,
    softmax: bool,
) -> Call:
    call = bind_pointwise(
        device,
        _softmax_nll if softmax else _nll,
        _column(out, scores),
        scores,
        _column(label, scores),
        -1 if ignore_index is None else ignore_index,  # -1 does not pass the check
        along=scores.ndim - 1,
    )
    return in_turn(
        _bind_check(device, label, classes=scores.shape[-1], ignore_index=ignore_index), call
    )


def _bind_nll_grad(
    device: Device,
    out: Array,
    x: Array,
    label: Array,
    g: Array,
    *,
    ignore_index: int,
    softmax: bool,
) -> Call:
    formula = _softmax_nll_slope if softmax else _nll_slope
    columns = (_column(label, x), _column(g, x))
    return bind_pointwise(device, formula, out, x, *columns, ignore_index, along=x.ndim - 1)


def _cross_entropy_in_ops(x: Tensor, label: Tensor, ignore_index: int) -> Tensor:
    return negated_pick(log_softmax(x), label, ignore_index)


def _nll_gradient(k: int, g: Tensor, out: Tensor, x: Tensor, label: Tensor, **attrs: Any) -> Any:
    if not creating_graph():
        return apply(_NLL_GRAD, x, label, g, **attrs)
    if attrs["softmax"]:
        formula = partial(_cross_entropy_in_ops, ignore_index=attrs["ignore_index"])
        return composed_gradients(formula, [True, False], g, x, label)[0]
    return apply(_NLL_GRAD, x.detach(), label, g, **attrs)  # which reads only its shape


# Only older saved programs have `softmax=True`.
_NLL_GRAD: Op = Op(
    "nll_grad",
    like_input,
    gradient=each(
        None, None, lambda g, out, x, label, first, **attrs: apply(_NLL, g, label, **attrs)
    ),
    bind=_bind_nll_grad,
    in_place=True,
)
_NLL: Op = Op("nll", _infer_nll, gradient=_nll_gradient, bind=_bind_nll)


def _is_picked(label: Value) -> Value:
    return index().astype(INT32) == label.astype(INT32)  # half the work of 64 bits on a GPU


def _cross_entropy(x: Value, label: Value, ignored: Value) -> tuple[Value, Value, Value]:
    """Return the loss, and the shift and the factor that give the softmax."""
    largest = line_max(x)
    total = line_sum(quick_exp(x - largest))
    loss = log(total) - (line_sum(where(_is_picked(label), x, 0)) - largest)
    return where(label.astype(INT64) == ignored, 0, loss), largest, 1 / total


def _cross_entropy_slope(
    x: Value, label: Value, g: Value, largest: Value, factor: Value, ignored: Value
) -> Value:
    share = quick_exp(x - largest) * factor
    return where(label.astype(INT64) == ignored, 0, where(_is_picked(label), share - 1, share) * g)


def _infer_cross_entropy(scores: Spec, label: Spec, *, ignore_index: int) -> list[Inferred]:
    shape, dtype = _infer_nll(scores, label, ignore_index=ignore_index, softmax=True)
    classes = scores.shape[-1]
    if len(shape) != len(scores.shape) or (is_known(classes) and classes > 2**31):
        raise ValueError(
            "the labels need a last axis of size 1, and the scores at most 2**31 classes, got "
            f"scores of shape {scores.shape}"
        )
    return [(shape, compute_dtype(dtype))] * 3


def _loss_form(scores: Spec, label: Spec, *, ignore_index: int) -> LineForm:
    check = partial(_bind_check, classes=scores.shape[-1], ignore_index=ignore_index)
    return LineForm(_cross_entropy, (ignore_index,), check=(1, check))


def _slope_form(*inputs: Spec, ignore_index: int) -> LineForm:
    return LineForm(_cross_entropy_slope, (ignore_index,))


def _cross_entropy_gradients(
    wanted: Sequence[bool],
    grads: Sequence[Tensor],
    outs: Sequence[Tensor],
    *inputs: Tensor,
    **attrs: Any,
) -> list[Tensor | None]:
    if creating_graph():
        formula = partial(_cross_entropy_in_ops, **attrs)
        return composed_gradients(formula, wanted, grads[0], *inputs)
    return [apply(_CROSS_ENTROPY_GRAD, *inputs, grads[0], *outs[1:], **attrs), None]


_CROSS_ENTROPY_GRAD = Op(
    "cross_entropy_grad", like_input, bind=binding(_slope_form), lines=_slope_form, in_place=True
)
_CROSS_ENTROPY = Op(
    "cross_entropy",
    _infer_cross_entropy,
    bind=binding(_loss_form),
    lines=_loss_form,
    several=True,
    saves=2,
    gradients=_cross_entropy_gradients,
)


def _columns(logits: Tensor, label: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Return the losses and the labels, each with a last axis of size 1."""
    if len(label._shape) != len(logits._shape):
        if not is_known(*label._shape, *logits._shape) or label._shape != logits._shape[:-1]:
            specs = (Spec(t._shape, t._dtype) for t in (logits, label))
            _NLL.specs(specs, {"ignore_index": ignore_index, "softmax": True})
        label = reshape_to(label, (*label._shape, 1))
    return apply_all(_CROSS_ENTROPY, logits, label, ignore_index=ignore_index)[0], label


def cross_entropies(logits: Tensor, label: Tensor, ignore_index: int) -> Tensor:
    """Return each label's loss, or 0 if it is ignored. The classes are on the last axis.

    Half-precision logits are read as they are, and give float32.
    """
    losses, column = _columns(logits, label, ignore_index)
    return losses if column is label else reshape_to(losses, label._shape)


def mean_cross_entropy(logits: Tensor, label: Tensor, ignore_index: int) -> Tensor:
    """Return the `labelled_mean` of `cross_entropies`."""
    losses, column = _columns(logits, label, ignore_index)
    if len(column._shape) == 2:
        return apply(_MEAN, losses, column, ignore_index=ignore_index)
    return labelled_mean(losses, column, ignore_index)


def negated_pick(scores: Tensor, label: Tensor, ignore_index: int | None) -> Tensor:
    """Return minus the score, on the last axis, of each label, and 0 for an ignored one."""
    return apply(_NLL, scores, label, ignore_index=ignore_index, softmax=False)


def _counted(label: Value, ignored: Value) -> Value:
    return maximum(line_sum((label.astype(INT64) != ignored).astype(FLOAT64)), 1)


def _mean(losses: Value, label: Value, ignored: Value) -> Value:
    return line_sum(losses.astype(FLOAT64)) / _counted(label, ignored)


def _mean_slope(g: Value, label: Value, ignored: Value) -> Value:
    return g / _counted(label, ignored)


def _over_labels(formula: Formula) -> Bind:
    def bind(device: Device, out: Array, x: Array, label: Array, *, ignore_index: int) -> Call:
        out = out if out.ndim else out.reshape((1,) * label.ndim)  # labels are a row or a column
        return bind_pointwise(device, formula, out, x, label, ignore_index, along=0)

    return bind


_MEAN_GRAD: Op = Op(
    "labelled_mean_grad",
    lambda g, label, ignore_index: (label.shape, g.dtype),
    gradient=each(lambda g, out, first, label, **attrs: apply(_MEAN, g, label, **attrs), None),
    bind=_over_labels(_mean_slope),
)
_MEAN: Op = Op(
    "labelled_mean",
    lambda losses, label, ignore_index: ((), losses.dtype),
    gradient=each(lambda g, out, x, label, **attrs: apply(_MEAN_GRAD, g, label, **attrs), None),
    bind=_over_labels(_mean),
)


def labelled_mean(losses: Tensor, label: Tensor, ignore_index: int) -> Tensor:
    """Return the losses' sum over the number of labels that are not ignored, or over 1."""
    if len(label._shape) != 1:
        losses, label = flatten(losses), flatten(label)
    return apply(_MEAN, losses, label, ignore_index=ignore_index)


def _is_label(label: Value) -> Value:
    return index() == label


def _bind_one_hot(device: Device, out: Array, label: Array, *, classes: int) -> Call:
    call = bind_pointwise(device, _is_label, out, label[..., None], along=label.ndim)
    return in_turn(_bind_check(device, label, classes=classes, ignore_index=None), call)


ONE_HOT = Op(
    "one_hot", lambda label, classes: ((*label.shape, classes), FLOAT32), bind=_bind_one_hot
)


@checked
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
            raise ValueError(
                f"one_hot cannot infer the number of classes from {label!r}, which has no values "
                "while a program is recorded. Pass num_classes."
            )
        classes = int(label.numpy().max(initial=0)) + 1
    return apply(ONE_HOT, label, classes=classes)
