"""The iterator over arrays, and the running metrics."""

import math

import numpy as np
import pytest

import dualopt
from dualopt import metric
from dualopt.io import DataBatch, NDArrayIter


def passes(data, count):
    for _ in range(count):
        data.reset()
        length, found = len(data), [batch.data[0].tolist() for batch in data]
        assert len(found) == length
        yield found


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ("pad", [[[0, 1, 2], [3, 4, 0]]] * 2),
        ("discard", [[[0, 1, 2]]] * 2),
        ("roll_over", [[[0, 1, 2]], [[3, 4, 0], [1, 2, 3]], [[4, 0, 1], [2, 3, 4]], [[0, 1, 2]]]),
    ],
)
def test_rows_that_fill_no_batch(last, expected):
    data = NDArrayIter(np.arange(5), batch_size=3, last_batch_handle=last)
    assert list(passes(data, len(expected))) == expected


def test_each_shuffled_pass_has_every_row_with_its_label_in_a_seeded_order():
    def run():
        dualopt.seed(2)
        return list(passes(NDArrayIter(np.arange(20), batch_size=20, shuffle=True), 2))

    (first,), (second,) = run()
    assert first != second and sorted(first) == sorted(second) == list(range(20))
    assert run() == [[first], [second]]
    batch = next(NDArrayIter(np.arange(9), -dualopt.arange(9), 20, shuffle=True))
    assert (batch.pad, batch.data[0].tolist()) == (11, (-batch.label[0]).tolist())


def test_names_and_layouts():
    data = NDArrayIter(
        [np.ones((7, 4)), np.ones((2, 4, 1))], {"y": np.ones((7, 4))}, 3, layout="TNC"
    )
    assert data.provide_data == [("_0_data", (7, 3)), ("_1_data", (2, 3, 1))]
    assert (data.provide_label, next(data).label[0].shape) == ([("y", (7, 3))], (7, 3))
    with pytest.raises(ValueError, match="same number of samples"):
        NDArrayIter(np.ones(3), np.ones(4))
    with pytest.raises(ValueError, match="fill no batch"):
        NDArrayIter(np.ones(3), batch_size=4, last_batch_handle="discard")
    with pytest.raises(TypeError, match="list of arrays"):
        DataBatch(np.ones(3))


LABELS = np.array([0, 2, 1, 1])
CHANCES = np.array([[0.5, 0.3, 0.2], [0.5, 0.3, 0.2], [0.4, 0.4, 0.2], [0.1, 0.7, 0.2]])
ENTROPY = -math.log(0.5 * 0.2 * 0.4 * 0.7) / 4


@pytest.mark.parametrize(
    ("made", "preds", "expected"),
    [
        (lambda: "acc", CHANCES, ("accuracy", 0.5)),
        (lambda: "acc", np.array([0, 2, 1, 0]), ("accuracy", 0.75)),
        (lambda: metric.Accuracy(ignore_label=1), CHANCES, ("accuracy", 0.5)),
        (lambda: metric.TopKAccuracy(2), CHANCES, ("top_k_accuracy_2", 0.75)),
        (
            lambda: metric.TopKAccuracy(3),
            CHANCES * [[np.nan], [1], [1], [1]],
            ("top_k_accuracy_3", 0.75),
        ),
        (lambda: "ce", CHANCES, ("cross-entropy", ENTROPY)),
        (lambda: "ce", np.log(CHANCES) + 900, ("cross-entropy", ENTROPY)),
        (lambda: "mse", np.array([[1.0], [0], [1], [1]]), ("mse", 1.25)),
        (lambda: lambda y, p: (y * p[:, 0]).mean(), CHANCES, ("custom(<lambda>)", 0.375)),
        (lambda: metric.CustomMetric(lambda y, p: (y.sum(), 1), "n"), CHANCES, ("n", 2)),
    ],
)
def test_a_metric_over_uneven_batches(made, preds, expected):
    running = metric.create(made())
    for rows in (slice(3), slice(3, 4)):
        running.update([LABELS[rows]], [dualopt.to_tensor(preds[rows])])
    assert running.get() == (expected[0], pytest.approx(expected[1], rel=1e-9))
    running.reset()
    assert math.isnan(running.get()[1])


def test_metrics_name_what_does_not_fit():
    for name, labels, message in [
        ("acc", LABELS[:3], "do not fit"),
        ("ce", LABELS + 1, r"in \[0, 3\), got 3"),
        ("mse", LABELS, "do not fit"),
        ("f1", LABELS, "must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            metric.create(name).update([labels], [CHANCES])


def test_predicted_classes_are_not_taken_for_one_samples_scores():
    with pytest.raises(ValueError, match="a score for each sample and class"):
        metric.Accuracy().compute(np.array([1, 0, 0]), np.array([1, 1, 1]))
