"""Losses, one-hot rows and accuracy: their values, gradients and errors, in both modes."""

import numpy as np
import pytest

import dualopt
from dualopt import nn, to_tensor
from dualopt.metric import accuracy
from dualopt.nn import functional as F
from tests.bits import assert_same_bits
from tests.dualopt.nn.checks import (
    assert_gradient_matches_differences,
    assert_modes_agree,
    recorded,
)

RNG = np.random.default_rng(0)
X = RNG.normal(size=(5, 4))
HARD = np.array([2, 0, 3, -100, 2])
SOFT = RNG.dirichlet(np.ones(4), size=5)
WEIGHT = np.array([0.5, 1.0, 2.0, 3.0])


def eagerly(function, *arrays):
    return [function(*map(to_tensor, arrays)).numpy()]


in_both_modes = pytest.mark.parametrize("run", [eagerly, recorded])


def formula(label, weight, smoothing, reduction):
    soft = label.dtype.kind == "f"
    kept = np.ones(5, bool) if soft else label.ravel() != -100
    target = label if soft else label.reshape(-1, 1) == np.arange(4)
    target = (target * (1 - smoothing) + smoothing / 4) * kept[:, None]
    factor = kept if weight is None else target @ weight
    losses = -(target * np.log(np.exp(X) / np.exp(X).sum(1, keepdims=True))).sum(1) * factor
    each = losses.reshape(-1, 1) if label.ndim == 2 or smoothing else losses
    return {"none": each, "sum": losses.sum(), "mean": losses.sum() / factor.sum()}[reduction]


@pytest.mark.in_turns("reduction")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weight", [None, WEIGHT], ids=["plain", "weighted"])
@pytest.mark.parametrize("label", [HARD, HARD[:, None], SOFT], ids=["flat", "column", "soft"])
def test_cross_entropy_follows_its_formula(label, weight, smoothing, reduction):
    loss = nn.CrossEntropyLoss(
        None if weight is None else to_tensor(weight),
        reduction=reduction,
        soft_label=label is SOFT,
        label_smoothing=smoothing,
    )
    actual = loss(to_tensor(X), to_tensor(label)).numpy()
    expected = formula(label, weight, smoothing, reduction)
    np.testing.assert_allclose(actual, expected, rtol=1e-13, strict=True)
    assert_gradient_matches_differences(lambda x: loss(x, to_tensor(label)), X)
    assert_modes_agree(loss, X.astype("float32"), label)


@pytest.mark.parametrize("shape", [(2, 3), (2, 1, 3)])
def test_the_classes_may_lie_on_any_axis(shape):
    x, label = RNG.normal(size=(2, 4, 3)), RNG.integers(4, size=shape).astype("int32")
    picked = np.take_along_axis(x, label.reshape(2, 1, 3), 1)
    expected = (np.log(np.exp(x).sum(1, keepdims=True)) - picked).reshape(shape)
    loss = nn.CrossEntropyLoss(reduction="none", axis=1)
    np.testing.assert_allclose(eagerly(loss, x, label)[0], expected, rtol=1e-13, strict=True)
    assert_gradient_matches_differences(lambda x: loss(x, to_tensor(label)), x)
    assert_modes_agree(loss, x, label)


@pytest.mark.parametrize("label", [[1], [[0.0, 1.0, 0.0]]])
def test_a_probability_of_zero_off_the_label_does_no_harm(label):
    p = to_tensor([[0.0, 0.25, 0.75]], "float64", stop_gradient=False)
    loss = F.cross_entropy(p, to_tensor(label), soft_label=label != [1], use_softmax=False)
    loss.backward()
    assert loss.item() == pytest.approx(np.log(4), rel=1e-15)
    assert p.grad.tolist() == [[0, -4, 0]]


@pytest.mark.parametrize("weight", [None, WEIGHT])
def test_a_batch_of_ignored_labels_gives_zero(weight):
    x = to_tensor(X, stop_gradient=False)
    loss = F.cross_entropy(x, to_tensor([1] * 5), weight, ignore_index=1)
    loss.backward()
    assert loss.item() == 0
    assert not x.grad.numpy().any()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_reduced_in_float32(dtype):
    x, label = (RNG.normal(size=(4096, 4)) * 100).astype(dtype), RNG.integers(4, size=4096)
    for loss, target in [(F.cross_entropy, label), (F.mse_loss, np.zeros_like(x))]:
        (wide,) = eagerly(loss, x.astype("float32"), target)
        assert np.isfinite(wide.astype(dtype))
        assert_same_bits(eagerly(loss, x, target), [wide.astype(dtype)])
        assert_modes_agree(loss, x, target)


@in_both_modes
@pytest.mark.parametrize("function", [F.cross_entropy, accuracy, lambda x, y: F.one_hot(y, 4)])
@pytest.mark.parametrize("bad", [-1, 4])
def test_a_label_out_of_range_is_an_error(run, function, bad):
    with pytest.raises(ValueError, match=rf"label must be in \[0, 4\).*got {bad}"):
        run(function, X, np.array([0, 1, bad, 2, 3]))


@in_both_modes
@pytest.mark.parametrize(
    ("label", "options", "error", "message"),
    [
        (HARD[:1], {}, ValueError, r"need labels of shape \(5,\)"),
        (np.zeros((5, 4), "int64"), {}, ValueError, r"got \(5, 4\)"),
        (SOFT, {}, TypeError, "labels must be integers"),
        (SOFT[:1], {"soft_label": True}, ValueError, "shape"),
        (SOFT, {"soft_label": True, "ignore_index": 0}, ValueError, "needs integer labels"),
        (HARD, {"weight": WEIGHT[:3]}, ValueError, "shape"),
        (HARD, {"reduction": "avg"}, ValueError, "reduction must be"),
        (HARD, {"label_smoothing": 1.5}, ValueError, "label_smoothing must be in"),
    ],
)
def test_cross_entropy_refuses_what_does_not_fit(run, label, options, error, message):
    with pytest.raises(error, match=message):
        run(lambda x, y: F.cross_entropy(x, y, **options), X, label)


@pytest.mark.parametrize(("name", "reduce"), [("mean", np.mean), ("sum", np.sum), ("none", abs)])
def test_mse_follows_its_formula(name, reduce):
    loss = nn.MSELoss(name)
    np.testing.assert_allclose(eagerly(loss, X, SOFT)[0], reduce((X - SOFT) ** 2), rtol=1e-14)
    assert_gradient_matches_differences(lambda x: loss(x, to_tensor(SOFT)), X)
    assert_modes_agree(loss, X, SOFT)


def test_mse_refuses_a_column_against_a_row():
    with pytest.raises(ValueError, match="each input with each label"):
        F.mse_loss(dualopt.ones([5, 1]), dualopt.ones([5]))


def test_one_hot_counts_the_classes_only_where_it_has_values():
    label = np.array([[2, 0], [1, 2]])
    expected = [np.eye(3, dtype="float32")[label]]
    assert_same_bits(eagerly(F.one_hot, label), expected)
    assert_same_bits(recorded(lambda y: F.one_hot(y, 3), label), expected)
    with pytest.raises(ValueError, match="Pass num_classes"):
        recorded(F.one_hot, label)


@in_both_modes
@pytest.mark.parametrize("k", [1, 2, 4])
@pytest.mark.parametrize("shape", [(64,), (64, 1)])
def test_accuracy_ranks_as_a_stable_sort_does(run, k, shape):
    scores, label = RNG.integers(3, size=(64, 4)).astype("float32"), RNG.integers(4, size=shape)
    best = np.argsort(-scores, kind="stable")[:, :k]
    expected = np.float32((best == label.reshape(-1, 1)).any(1).mean())
    assert_same_bits(run(lambda x, y: accuracy(x, y, k), scores, label), [expected])


def test_accuracy_counts_nan_as_wrong_and_checks_k():
    scores, label = to_tensor([[np.nan, np.nan], [1.0, 0.0]]), to_tensor([0, 0])
    assert accuracy(scores, label).item() == 0.5
    with pytest.raises(ValueError, match="k must be from 1"):
        accuracy(scores, label, 3)


def test_nll_of_log_probabilities_is_cross_entropy_with_the_classes_on_axis_1():
    x, label = to_tensor(np.stack([X.T, -X.T])), to_tensor(np.stack([HARD, HARD[::-1]]))
    weight = to_tensor(SOFT[0])
    found = nn.loss.NLLLoss(weight)(F.log_softmax(x, 1), label)
    expected = F.cross_entropy(x.transpose([0, 2, 1]), label, weight)
    np.testing.assert_allclose(found.numpy(), expected.numpy(), 1e-13, strict=True)
    with pytest.raises(ValueError, match=r"classes on axis 1, and needs labels of shape \(2, 4\)"):
        F.nll_loss(x.transpose([0, 2, 1]), label)
