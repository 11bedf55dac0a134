"""L-BFGS, gradient clipping, data loading and accuracy beside Paddle's."""

import inspect
import itertools

import numpy as np
import paddle
import pytest
from numpy.testing import assert_allclose

import dualopt
from tests.bits import assert_same_bits

LOSSES = {
    "valley": lambda a, b: ((1 - a) ** 2).sum() + 100 * ((b - a * a) ** 2).sum(),
    "wavy": lambda a, b: (3 * a).sin().sum() + (0.125 * (a - b) ** 4 + b.tanh() ** 2).sum(),
    "far": lambda a, b: (1 + (a - 64) ** 2 + (b + a) ** 2).sqrt().sum(),
}


def parameters(lib, *values):
    assign = lib.nn.initializer.Assign
    return [
        lib.create_parameter([len(v)], "float64", default_initializer=assign(np.float64(v)))
        for v in values
    ]


@pytest.mark.filterwarnings("ignore:To copy construct")  # from inside Paddle
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 0.25, "max_iter": 4},
        {"line_search_fn": "strong_wolfe", "max_iter": 5, "history_size": 3},
        {"line_search_fn": "strong_wolfe", "max_iter": 4, "max_eval": 30, "learning_rate": 32.0},
        {"line_search_fn": "strong_wolfe", "tolerance_grad": 0.1, "learning_rate": 2.0**-8},
    ],
    ids=["fixed", "short history", "too far", "too near"],
)
def test_lbfgs_tries_the_same_points(loss, options):
    def run(lib):
        a, b = parameters(lib, [-1.25, 0.5], [1, 2])
        opt, points = lib.optimizer.LBFGS(parameters=[a, b], **options), []

        def closure():
            opt.clear_grad()
            (found := LOSSES[loss](a, b)).backward()
            points.append([*a.tolist(), *b.tolist(), found.item()])
            return found

        firsts = [opt.step(closure).item() for _ in range(2)]
        state = opt.state_dict()["state"]
        counts = [state["func_evals"], state["n_iter"], len(state["ro"])]
        return points, [*firsts, *a.tolist(), *b.tolist(), *counts], state["d"].numpy()

    for ours, theirs in zip(run(dualopt), run(paddle), strict=True):
        assert_allclose(ours, theirs, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize(
    "clip",
    [
        lambda nn, ps: nn.utils.clip_grad_norm_(ps, 2.0),
        lambda nn, ps: nn.utils.clip_grad_norm_(ps, 2.0, 1),
        lambda nn, ps: nn.utils.clip_grad_norm_(ps, 2.0, float("inf")),
        lambda nn, ps: nn.utils.clip_grad_value_(ps, 2.0),
        lambda nn, ps: nn.ClipGradByGlobalNorm(2.0)([(p, p.grad) for p in ps])[0][1],
        lambda nn, ps: nn.ClipGradByValue(2.0)([(p, p.grad) for p in ps])[0][1],
    ],
)
def test_clips(clip):
    def run(lib):
        a, b = parameters(lib, [-1.25, 0.5], [1, 2, 3])
        ((a * a).sum() + (b * b).sum()).backward()
        result = clip(lib.nn, [a, b])
        return np.concatenate([x.numpy() for x in (result, a.grad, b.grad) if x is not None], None)

    assert_allclose(run(dualopt), run(paddle), rtol=1e-12)


@pytest.mark.parametrize("name", [*paddle.io.__all__, "LBFGS"])
def test_the_arguments_have_paddles_names_order_and_defaults(name):
    def listed(lib):
        found = inspect.signature(getattr(lib.optimizer if name == "LBFGS" else lib.io, name))
        own = [p for p in found.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        return [(p.name, p.default) for p in own]

    assert listed(dualopt) == listed(paddle)


def test_each_rank_gets_paddles_indices_in_each_epoch():
    for samples, size, ranks, shuffle, drops in itertools.product(
        [1, 10, 23], [1, 4], [1, 3], [False, True], [False, True]
    ):
        for rank in range(ranks):
            arguments = range(samples), size, ranks, rank, shuffle, drops
            ours, theirs = (x.io.DistributedBatchSampler(*arguments) for x in (dualopt, paddle))
            assert (len(ours), list(ours), list(ours)) == (len(theirs), list(theirs), list(theirs))


@pytest.mark.parametrize("batch_size", [2, None])
@pytest.mark.parametrize(
    "sample",
    [
        lambda at: np.float32([at, 1]),
        lambda at: (np.int32([at]), at, at / 2, np.float32(at), str(at)),
        lambda at: {"x": np.ones((2, 2)) * at, "y": [np.uint8([at]), True]},
    ],
)
def test_batches_have_paddles_form(sample, batch_size):
    def form(batch):
        if isinstance(batch, dict):
            return {key: form(item) for key, item in batch.items()}
        if isinstance(batch, list):
            return ["list", *map(form, batch)]
        return ["tensor", batch.numpy()] if hasattr(batch, "numpy") else batch

    samples = [sample(at) for at in range(3)]
    ours, theirs = (x.io.DataLoader(samples, batch_size=batch_size) for x in (dualopt, paddle))
    assert_same_bits([form(batch) for batch in ours], [form(batch) for batch in theirs])


@pytest.mark.parametrize("topk", [(1,), (3, 1)])
@pytest.mark.parametrize("form", [np.ravel, np.asarray, lambda x: np.eye(5)[x[:, 0]]])
def test_accuracy_in_paddles_calls(topk, form):
    def run(lib):
        accuracy, random = lib.metric.Accuracy(topk), np.random.default_rng(0)
        found = [accuracy.accumulate()]
        for rows in (9, 4):
            pred, label = random.random((rows, 5)), form(random.integers(5, size=(rows, 1)))
            correct = accuracy.compute(lib.to_tensor(pred), lib.to_tensor(label))
            found += [correct.tolist(), accuracy.update(correct), accuracy.accumulate()]
        accuracy.reset()
        return np.concatenate([*found, accuracy.accumulate()], None)

    assert_allclose(run(dualopt), run(paddle), rtol=1e-6)
