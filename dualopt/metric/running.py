"""Metrics that add up over batches, on the host and in float64."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from dualopt.eager.arguments import checked
from dualopt.eager.ops.creation import constant
from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import HostArray
from dualopt.kernels.dtypes import HALVES
from dualopt.options import positive


def _arrays(given: Any) -> list[HostArray]:
    arrays = map(np.asarray, given if isinstance(given, list | tuple) else [given])
    return [array.astype(np.float32) if array.dtype in HALVES else array for array in arrays]


class EvalMetric:
    """The base of metrics: the mean `sum_metric / num_inst`. A subclass defines `measure`.

    >>> accuracy = dualopt.metric.Accuracy()
    >>> accuracy.update([np.array([1, 1])], [np.array([[0.1, 0.9], [0.8, 0.2]])])
    >>> accuracy.get()
    ('accuracy', 0.5)
    """

    def __init__(self, name: str) -> None:
        self.name = str(name)
        self.reset()

    def reset(self) -> None:
        """Forget all batches."""
        self.sum_metric, self.num_inst = 0.0, 0

    def measure(self, label: HostArray, pred: HostArray) -> tuple[float, int]:
        """Return what one pair adds to the sum, and to the count."""
        raise NotImplementedError(f"{type(self).__name__} must define measure(self, label, pred)")

    def update(self, labels: Any, preds: Any) -> None:
        """Count a batch. Labels pair with the first predictions, and further ones are left out."""
        labels, preds = _arrays(labels), _arrays(preds)
        if not labels or len(labels) > len(preds):
            raise ValueError(
                f"{self.name} needs labels, and a prediction for each: "
                f"got {len(labels)} and {len(preds)}"
            )
        for total, count in list(map(self.measure, labels, preds)):
            self.sum_metric += float(total)
            self.num_inst += int(count)

    def get(self) -> tuple[Any, Any]:
        """Return the name and the value, which is NaN before the first batch."""
        return self.name, self.sum_metric / self.num_inst if self.num_inst else math.nan

    def get_name_value(self) -> list[tuple[str, float]]:
        """Return a list of `(name, value)`."""
        return [self.get()]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({dict(self.get_name_value())})"


def _by_sample(label: HostArray, pred: HostArray, axis: int = -1) -> tuple[HostArray, HostArray]:
    """Return a column of class numbers, and a row of scores for each."""
    scores = np.moveaxis(pred, axis, -1)
    if label.shape not in (scores.shape[:-1], (*scores.shape[:-1], 1)):
        raise ValueError(f"scores of shape {pred.shape} do not fit labels of shape {label.shape}")
    return label.reshape(-1, 1), scores.reshape(-1, scores.shape[-1])


def _own_scores(classes: HostArray, scores: HostArray) -> HostArray:
    if (bad := ~np.isin(classes, np.arange(scores.shape[1]))).any():
        raise ValueError(f"a label must be in [0, {scores.shape[1]}), got {classes[bad][0]}")
    return np.take_along_axis(scores, classes.astype(np.int64), 1)


def _ranks(classes: HostArray, scores: HostArray) -> HostArray:
    """Return how many classes rank above each sample's own, or infinity if it has a NaN."""
    own = _own_scores(classes, scores)
    ahead = (scores > own) | ((scores == own) & (np.arange(scores.shape[1]) < classes))
    return np.where(np.isnan(scores).any(1), np.inf, ahead.sum(1))


class TopKAccuracy(EvalMetric):
    """The share of samples whose label is among their `top_k` highest scores.

    Of equal scores the first ranks highest, and a sample with a NaN counts as wrong.

    Args:
        axis: The axis of the classes.
        ignore_label: A label whose samples do not count, such as that of padded tokens.
    """

    @checked
    def __init__(
        self,
        top_k: int = 1,
        name: str = "top_k_accuracy",
        *,
        axis: int = -1,
        ignore_label: int | None = None,
    ) -> None:
        self.top_k, self.axis, self.ignore_label = positive("top_k", top_k), axis, ignore_label
        super().__init__(f"{name}_{top_k}")

    def measure(self, label: HostArray, pred: HostArray) -> tuple[float, int]:
        classes, scores = _by_sample(label, pred, self.axis)
        counted = classes[:, 0] != self.ignore_label
        classes, scores = classes[counted], scores[counted]
        return int(np.sum(_ranks(classes, scores) < self.top_k)), len(classes)


def _shares(hits: Sequence[Any], count: int) -> float | list[float]:
    shares = [float(own) / max(count, 1) for own in hits]
    return shares if len(shares) > 1 else shares[0]


class Accuracy(TopKAccuracy):
    """The share of samples whose label has the highest score, or equals a predicted class.

    It takes both MXNet's calls, `update(labels, preds)` and `get()`, and Paddle's.

    Args:
        topk: For each k in it, `accumulate` gives the share whose label is among the k highest
            scores. As in Paddle, it may also come first, in the place of `axis`.

    >>> accuracy = dualopt.metric.Accuracy(topk=(1, 2))
    >>> scores = dualopt.to_tensor([[0.1, 0.7, 0.2], [0.5, 0.4, 0.1]])
    >>> _ = accuracy.update(accuracy.compute(scores, dualopt.to_tensor([1, 1])))
    >>> accuracy.accumulate()
    [0.5, 1.0]
    """

    @checked
    def __init__(
        self,
        axis: int | Sequence[int] = -1,
        name: str | None = "accuracy",
        *,
        ignore_label: int | None = None,
        topk: Sequence[int] = (1,),
    ) -> None:
        if isinstance(axis, Sequence):
            topk = axis
            axis = -1
        if not isinstance(topk, list | tuple) or not topk:
            raise TypeError(f"topk must be a list of counts, as (1, 5), got {topk!r}")
        self.topk = tuple(positive("topk", k) for k in topk)
        super().__init__(self.topk[0], axis=axis, ignore_label=ignore_label)
        self.name = "accuracy" if name is None else name

    def reset(self) -> None:
        super().reset()
        self._further = np.zeros(len(self.topk) - 1)

    def compute(self, pred: Any, label: Any) -> Tensor:
        """Return for `update` a float32 tensor that has 1 at the rank of each sample's label.

        Its last axis has `max(topk)` ranks. Labels are class numbers, or one-hot like `pred`. With
        `ignore_label`, there is one row for each sample that counts.
        """
        (scores,), (labels,) = _arrays([pred]), _arrays([label])
        if scores.ndim < 2:
            raise ValueError(
                f"pred must have a score for each sample and class, got shape {[*scores.shape]}. "
                "For predicted classes, call update(labels, preds)."
            )
        if labels.shape == scores.shape and scores.shape[self.axis] > 1:
            labels = labels.argmax(self.axis)
        classes, rows = _by_sample(labels, scores, self.axis)
        counted = classes[:, 0] != self.ignore_label
        correct = _ranks(classes[counted], rows[counted])[:, None] == np.arange(max(self.topk))
        if self.ignore_label is None:
            correct = correct.reshape(*np.delete(scores.shape, self.axis), max(self.topk))
        return constant(correct, "float32")

    def update(self, labels: Any, preds: Any = None) -> Any:
        """Count a batch: labels and predictions, or else only what `compute` returned.

        In the second form it returns this batch's accuracy, as `accumulate` would.
        """
        if preds is not None:
            if len(self.topk) > 1:
                raise ValueError("with several topk, call update(compute(pred, label))")
            return super().update(labels, preds)
        correct = np.asarray(labels)
        if correct.shape[-1:] != (max(self.topk),) or not np.isin(correct, (0, 1)).all():
            raise ValueError(
                "update takes labels and predictions, or else the result of compute(pred, label), "
                f"which has 0 or 1 for {max(self.topk)} ranks. Got shape {list(correct.shape)}."
            )
        hits = [int(np.count_nonzero(correct[..., :k])) for k in self.topk]
        count = math.prod(correct.shape[:-1])
        self.sum_metric, self.num_inst = self.sum_metric + hits[0], self.num_inst + count
        self._further += hits[1:]
        return _shares(hits, count)

    def accumulate(self) -> float | list[float]:
        """Return the accuracy so far, or a list for several `topk`. Before any batch it is 0."""
        return _shares([self.sum_metric, *self._further], self.num_inst)

    def measure(self, label: HostArray, pred: HostArray) -> tuple[float, int]:
        if pred.shape != label.shape:
            return super().measure(label, pred)
        counted = label != self.ignore_label
        return np.sum((pred == label) & counted), int(np.sum(counted))


class MSE(EvalMetric):
    """The mean of `(label - pred) ** 2` over all elements."""

    @checked
    def __init__(self, name: str = "mse") -> None:
        super().__init__(name)

    def measure(self, label: HostArray, pred: HostArray) -> tuple[float, int]:
        if label.squeeze().shape != pred.squeeze().shape:
            raise ValueError(
                f"predictions of shape {pred.shape} do not fit labels of {label.shape}"
            )
        return np.square(label.squeeze() - pred.squeeze().astype(float)).sum(), label.size


class CrossEntropy(EvalMetric):
    """The mean of `-log(p)`, where `p` is the probability of a sample's label.

    Args:
        eps: Is added to a given probability.
        from_logits: Whether the predictions still need a softmax. With None they do, unless they
            are non-negative and add up to 1 for each sample of the batch.
        ignore_label: A label whose samples do not count.
    """

    @checked
    def __init__(
        self,
        eps: float = 1e-12,
        name: str = "cross-entropy",
        *,
        from_logits: bool | None = None,
        ignore_label: int | None = None,
    ) -> None:
        super().__init__(name)
        self.eps, self.from_logits, self.ignore_label = float(eps), from_logits, ignore_label

    @np.errstate(all="ignore")
    def measure(self, label: HostArray, pred: HostArray) -> tuple[float, int]:
        classes, scores = _by_sample(label, pred)
        counted = classes[:, 0] != self.ignore_label
        classes, scores = classes[counted], scores[counted].astype(float)
        own, logits = _own_scores(classes, scores)[:, 0], self.from_logits
        if logits is None:
            logits = bool((scores < 0).any()) or not np.allclose(scores.sum(1), 1, atol=0.01)
        losses = np.logaddexp.reduce(scores, 1) - own if logits else -np.log(own + self.eps)
        return losses.sum(), len(classes)


class CustomMetric(EvalMetric):
    """The mean of `feval(label, pred)`, which gets NumPy arrays.

    It returns `(sum, count)`, or a mean, which then counts by the length of `label`.
    """

    @checked
    def __init__(self, feval: Callable[[Any, Any], Any], name: str | None = None) -> None:
        if not callable(feval):
            raise TypeError(f"feval must be a function of a label and a prediction, got {feval!r}")
        if name is None:
            name = getattr(feval, "__name__", "<function>")
            name = f"custom({name})" if "<" in name else name
        super().__init__(name)
        self._feval = feval

    def measure(self, label: HostArray, pred: HostArray) -> tuple[float, int]:
        value = self._feval(label, pred)
        return value if isinstance(value, tuple) else (float(value) * len(label), len(label))


class CompositeEvalMetric(EvalMetric):
    """Several metrics as one. `get` gives a list of names and a list of values."""

    @checked
    def __init__(self, metrics: Iterable[Any] = (), name: str = "composite") -> None:
        self.metrics = list(map(create, metrics))
        super().__init__(name)

    def add(self, metric: Any) -> None:
        """Add what `create` takes."""
        self.metrics.append(create(metric))

    def reset(self) -> None:
        for metric in self.metrics:
            metric.reset()

    def update(self, labels: Any, preds: Any) -> None:
        labels, preds = _arrays(labels), _arrays(preds)
        for metric in self.metrics:
            metric.update(labels, preds)

    def get_name_value(self) -> list[tuple[str, float]]:
        return [pair for metric in self.metrics for pair in metric.get_name_value()]

    def get(self) -> tuple[Any, Any]:
        pairs = self.get_name_value()
        return [name for name, _ in pairs], [value for _, value in pairs]


_BY_NAME: dict[str, Callable[..., EvalMetric]] = {
    **dict.fromkeys(("acc", "accuracy"), Accuracy),
    **dict.fromkeys(("top_k_acc", "top_k_accuracy"), TopKAccuracy),
    **dict.fromkeys(("ce", "cross-entropy"), CrossEntropy),
    "mse": MSE,
}


def create(metric: Any, *args: Any, **kwargs: Any) -> EvalMetric:
    """Return a metric from its name and arguments, a function, a list of these, or itself.

    The names are "acc", "top_k_acc", "mse" and "ce".
    """
    if isinstance(metric, EvalMetric):
        if args or kwargs:
            raise TypeError(
                "metric.create got a metric object, so it cannot apply further arguments. Pass "
                "the metric's name instead."
            )
        return metric
    if isinstance(metric, list | tuple):
        return CompositeEvalMetric(create(one, *args, **kwargs) for one in metric)
    if callable(metric):
        return CustomMetric(metric, *args, **kwargs)
    if not isinstance(metric, str) or metric.lower() not in _BY_NAME:
        raise ValueError(f"a metric must be one of {list(_BY_NAME)} or a function, got {metric!r}")
    return _BY_NAME[metric.lower()](*args, **kwargs)
