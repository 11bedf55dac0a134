"""Lookups by integer tensors: their gradients' sums, and the errors of bad indices."""

import copy

import numpy as np
import pytest

import dualopt as do
from dualopt import amp, jit, nn, optimizer
from dualopt.kernels.places import device_at
from dualopt.nn import functional as F
from tests.bits import assert_same_bits

LARGE = pytest.mark.not_emulated


def summed(ids, values, rows):
    table = do.zeros([rows, values.shape[1]], values.dtype)
    table.stop_gradient = False
    (F.embedding(do.to_tensor(ids), table) * do.to_tensor(values)).sum().backward()
    return table.grad.numpy()


@pytest.mark.parametrize(
    ("count", "rows", "width"),
    [
        (1, 3, 2),
        (700, 4, 3),
        (700, 1, 1),
        pytest.param(8192, 5000, 96, marks=LARGE),
        pytest.param(1_000_000, 3, 2, marks=LARGE),
    ],
)
def test_an_embedding_s_gradient_sums_every_repeat(count, rows, width):
    rng = np.random.default_rng(0)
    ids, values = rng.integers(rows, size=count), rng.integers(-9, 9, (count, width))
    expected = np.zeros((rows, width), "float32")
    np.add.at(expected, ids, values.astype("float32"))
    np.testing.assert_array_equal(summed(ids, values.astype("float32"), rows), expected)


def test_a_few_repeats_are_added_in_the_order_given():
    rng = np.random.default_rng(0)
    ids = rng.integers(9, size=300)
    values = (rng.standard_normal((300, 3)) * 10.0 ** rng.integers(8, size=(300, 1))).astype("f4")
    expected, backwards = np.zeros((2, 9, 3), "float32")
    np.add.at(expected, ids, values)
    np.add.at(backwards, ids[::-1], values[::-1])
    assert_same_bits(summed(ids, values, 9), expected)
    assert (expected != backwards).any()


@pytest.mark.parametrize("capture", [lambda step: step, jit.to_static], ids=["eager", "captured"])
@pytest.mark.parametrize("calls_before", [4, 5], ids=["closed", "open"])
def test_a_bad_id_changes_no_state_and_is_raised_once(capture, calls_before):
    def trained(bad):
        do.seed(0)
        model = nn.Sequential(nn.Embedding(5, 2), nn.BatchNorm1D(2))
        opt = optimizer.Momentum(0.1, parameters=model.parameters(), accumulate_steps=2)
        scaler = amp.GradScaler(init_loss_scaling=2.0, incr_every_n_steps=3)

        @capture
        def step(ids):
            opt.clear_grad()
            scaler.minimize(opt, scaler.scale(model(ids)[0].sum()))
            opt.clear_grad()

        good = do.to_tensor([4, 0, 1])
        for _ in range(calls_before):
            step(good)
        if bad:
            with pytest.raises(IndexError, match=r"ids must be in \[0, 5\), got -1"):
                for ids in (do.to_tensor([1, -1, 2]), good, good):
                    step(ids)
                good.numpy()
        left = [copy.deepcopy((model.state_dict(), opt.state_dict(), scaler.state_dict()))]
        step(good)
        return [*left, model.state_dict(), opt.state_dict()]

    assert_same_bits(trained(bad=True), trained(bad=False))


LOSSES = {
    "cross_entropy": F.cross_entropy,
    "one_hot": lambda scores, labels: (scores * F.one_hot(labels, 3)).sum(),
    "accuracy": lambda scores, labels: scores.sum() + do.metric.accuracy(scores, labels),
}


@pytest.mark.parametrize("capture", [lambda step: step, jit.to_static], ids=["eager", "captured"])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_bad_label_never_reaches_the_weights(capture, loss):
    scores = do.Parameter([[1.0, 2.0, 4.0], [3.0, 1.0, 0.0]])
    opt = optimizer.Momentum(0.1, parameters=[scores])

    @capture
    def step(labels):
        opt.clear_grad()
        value = LOSSES[loss](scores, labels)
        opt.minimize(value)
        return value

    good = do.to_tensor([2, 0])
    for _ in range(4):  # by then a captured step is joined
        step(good)
    before = scores.numpy().copy(), copy.deepcopy(opt.state_dict())
    with pytest.raises(ValueError, match=r"a label must be in \[0, 3\).*, got 3"):
        for labels in (do.to_tensor([1, 3]), good):
            step(labels)
        good.numpy()
    assert_same_bits((scores.numpy(), opt.state_dict()), before)
    step(good)
    assert (scores.numpy() != before[0]).any()


@pytest.mark.parametrize("capture", [lambda step: step, jit.to_static], ids=["eager", "captured"])
@pytest.mark.parametrize("value", [128, -129, 128.0, -129.0, 1e30, np.nan])
def test_a_value_that_does_not_fit_is_named_and_not_written(capture, value):
    target = do.to_tensor([1, 2], "int8")
    write = capture(lambda x: do.assign(x, target))
    source = np.array([5, value])
    with pytest.raises(OverflowError) as caught:
        write(do.to_tensor(source))
        device_at(None).wait()
    assert f"{value!r} does not fit int8" in str(caught.value)
    assert target.tolist() == [1, 2]
    write(do.to_tensor(np.array([127.9, -128.9]).astype(source.dtype)))
    assert target.tolist() == [127, -128]


def test_a_write_at_a_bad_index_changes_nothing():
    x = do.ones([3])
    with pytest.raises(IndexError, match="index 3 is out of range"):
        x[[0, 3]] = 7.0
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize("step", [2**63, -(2**63), 2**70, 7, -7, 2, -2])
def test_bounds_and_steps_of_any_size_slice_as_a_list_does(step):
    x, listed = do.arange(5), list(range(5))
    for start in (None, 1, -2, 2**63, -(2**63)):
        for stop in (None, 0, 3, 2**63, -(2**63)):
            assert x[start:stop:step].tolist() == listed[start:stop:step]
