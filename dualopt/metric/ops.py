"""Measures of a model's predictions, made of ops so that a program can fetch them."""

from dualopt.eager.arguments import checked
from dualopt.eager.ops.arithmetic import equal
from dualopt.eager.ops.creation import cast
from dualopt.eager.ops.indexing import positions_along
from dualopt.eager.ops.layout import unsqueeze
from dualopt.eager.ops.operands import as_float
from dualopt.eager.ops.pointwise import isnan
from dualopt.eager.shapes import as_int
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import FLOAT32
from dualopt.nn.labels import as_labels, negated_pick


@checked
def accuracy(input: Tensor, label: Tensor, k: int = 1, *, name: str | None = None) -> Tensor:
    """Return, as float32, the share of samples whose label is among their `k` highest scores.

    Of equal scores the first ranks highest, as in `argmax`. A sample with a NaN counts as wrong.

    Args:
        input: Scores of shape `[N, classes]`.
        label: Class numbers of shape `[N]` or `[N, 1]`.

    >>> scores = dualopt.to_tensor([[0.1, 0.9], [0.8, 0.2]])
    >>> dualopt.metric.accuracy(scores, dualopt.to_tensor([1, 1])).item()
    0.5
    """
    scores, k = as_float(input).detach(), as_int(k, "k")
    if not scores._shape:
        raise ValueError("accuracy needs an input with an axis of classes, got shape ()")
    classes = scores._shape[-1]
    if k < 1 or (type(classes) is int and k > classes):
        raise ValueError(f"k must be from 1 to the number of classes, {classes}, got {k}")
    label = as_labels(label, scores)
    own = -negated_pick(scores, label, None)
    if label.ndim < scores.ndim:
        own, label = unsqueeze(own, -1), unsqueeze(label, -1)
    ahead = (scores > own) | (equal(scores, own) & (positions_along(classes, scores) < label))
    return cast((ahead.sum(-1) < k) & ~isnan(scores).any(-1), FLOAT32).mean()
