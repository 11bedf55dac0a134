"""Sparse gradients beside Paddle's and torch's own optimizers."""

import copy

import numpy as np
import paddle
import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close

import dualopt
import dualopt.torch as ours
from benchmarks import sparse as benchmark
from tests.dualopt.optimizer.runs import values

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

SHAPE = (30, 6)
START = values([SHAPE], seed=99)[0]


def batch(at):
    return np.random.default_rng(at).integers(0, 25, (2, 4)), values([(2, 4, SHAPE[1])], seed=at)[0]


LAZY = {"lazy_mode": True, "beta1": 0.875, "beta2": 0.96875}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"weight_decay": 0.125}),
        ("Momentum", {}),
        ("Adagrad", {}),
        ("RMSProp", {"rho": 0.875}),
        ("Adam", LAZY | {"lazy_mode": False}),
        ("Adam", LAZY),
        ("Adam", LAZY | {"grad_clip": 2.0}),
    ],
)
def test_paddle_ends_on_the_same_table(name, options):
    def train(lib):
        layer = lib.nn.Embedding(*SHAPE, sparse=True)
        layer.weight.set_value(START)
        clip = {"grad_clip": lib.nn.ClipGradByGlobalNorm(2.0)} if "grad_clip" in options else {}
        opt = getattr(lib.optimizer, name)(2.0**-5, parameters=layer.parameters(), **options | clip)
        if lib is dualopt and name == "Adam":  # Paddle's sparse kernel counts its first step as 2
            opt.minimize(layer(np.zeros(0, int)).sum())
        for at in range(12):
            ids, slopes = batch(at)  # Paddle's Momentum and RMSProp miss rows that are out of order
            ids, slopes = (
                lib.to_tensor(np.sort(ids, None).reshape(ids.shape)),
                lib.to_tensor(slopes),
            )
            (layer(ids) * slopes).sum().backward()
            opt.step()
            opt.clear_grad()
        return layer.weight.numpy()

    assert_allclose(train(dualopt), train(paddle), rtol=0, atol=2e-6)


def model(weight=None):
    """A table, between two dense parameters."""
    table = torch.tensor(START) if weight is None else weight
    return [torch.nn.Parameter(x) for x in (torch.ones(SHAPE[1]), table, torch.zeros(()))]


def loss_of(params, at, sparse=True):
    ids, slopes = map(torch.tensor, batch(at))
    rows = torch.nn.functional.embedding(ids, params[1], padding_idx=3, sparse=sparse)
    return ((rows * params[0] + params[2]) * slopes).sum()


def train(opt, params, steps=range(8), sparse=True):
    for at in steps:
        for call in range(1 + at % 2):
            loss_of(params, 2 * at + call, sparse).backward()
        opt.step()
        opt.zero_grad()
    return params


def only_table(params):
    for other in params[::2]:
        other.requires_grad_(False)
    return params[1:2]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.25}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
        ("SparseAdam", {"eps": 0.01}),
        ("SparseAdam", {"betas": (0.5, 0.9), "maximize": True}),
    ],
)
def test_torch_ends_on_the_same_table_and_state_dicts_pass_both_ways(name, options):
    def run(*libraries):
        params, opt = model(), None
        for at, library in enumerate(libraries):
            saved = opt and copy.deepcopy(opt.state_dict())
            chosen = only_table(params) if name == "SparseAdam" else params
            opt = getattr(library, name)(chosen, 0.01, **options)
            if saved:
                opt.load_state_dict(saved)
            train(opt, params, range(4 * at, 4 * at + 4))
        return params

    expected = run(torch.optim, torch.optim, torch.optim)
    assert_close(run(ours, ours, ours), expected)
    last = ours if "nesterov" in options else torch.optim  # torch cannot add our dense momentum
    assert_close(run(torch.optim, ours, last), expected)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_these_touch_only_the_gradients_rows(name):
    params = model()
    train(opt := getattr(ours, name)(params, 0.01), params, [0])
    opt.param_groups[0]["lr"] /= 2
    assert "sparse rows" in opt.explain()


def test_another_class_takes_the_dense_step():
    found, expected = model(), model()
    train(ours.AdamW(found), found)
    train(torch.optim.AdamW(expected), expected, sparse=False)
    assert_close(found, expected)


def test_a_gradient_may_be_sparse_at_one_step_and_dense_at_the_next():
    found, expected = model(), model()
    opt, theirs = ours.Adagrad(found), torch.optim.Adagrad(expected)
    for at, sparse in enumerate([True, True, False, False, True]):
        train(opt, found, [at], sparse)
        train(theirs, expected, [at], sparse)
    assert_close(found, expected)


def test_a_table_that_lies_by_columns_is_updated_by_rows():
    found, expected = model(torch.tensor(START).T.contiguous().T), model()
    for params in (found, expected):
        opt = ours.SparseAdam(params)
        train(opt, params, [0], sparse=False)
        train(opt, params)
    assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_a_gradient_may_have_several_sparse_axes(axes):
    found = []
    for kind in (ours.SparseAdam, torch.optim.SparseAdam):
        opt = kind([p := torch.nn.Parameter(torch.ones(4, 3, 2))], 0.1)
        for at in range(3):
            (gradient,) = values([(4, 3, 2)], seed=at)
            p.grad = torch.tensor(gradient * (gradient > 1)).to_sparse(axes)
            opt.step()
        found.append(p)
    assert_close(*found)


def test_a_scaler_a_clip_and_a_step_in_backward_take_sparse_gradients():
    found, expected, scaler = model(), model(), torch.amp.GradScaler("cpu")
    opt, theirs = ours.SGD(found, 0.1, max_grad_norm=1.0), torch.optim.SGD(expected, 0.1)
    for at, factor in enumerate([1.0, np.inf, 1.0]):
        scaler.scale(loss_of(found, at) * factor).backward()
        scaler.step(opt)
        scaler.update()
        if factor == 1:
            loss_of(expected, at, sparse=False).backward()
            torch.nn.utils.clip_grad_norm_(expected, 1.0)
            theirs.step()
        opt.zero_grad()
        theirs.zero_grad()
    assert_close(found, expected)
    found, expected = model(), model()
    with (early := ours.SparseAdam(found)).step_in_backward():
        train(early, found, [0, 2, 4])
    assert_close(found, train(ours.SparseAdam(expected), expected, [0, 2, 4]), rtol=0, atol=0)


def test_a_scaled_row_whose_repeats_would_overflow_is_unscaled_first():
    opt = ours.SGD([p := torch.nn.Parameter(torch.zeros(2, 1))], 1.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    scaler.scale(torch.nn.functional.embedding(torch.tensor([1, 1]), p, sparse=True)).backward(
        torch.ones(2, 1)
    )
    scaler.step(opt)
    assert p.tolist() == [[0], [-2]]


@pytest.mark.parametrize("indices", [[[2, 30]], [[2, 2], [0, 6]]])
def test_an_index_beyond_the_table_is_refused_before_anything_moves(indices):
    params, axis = model(), len(indices) - 1
    params[0].grad = torch.ones(SHAPE[1])
    params[1].grad = torch.sparse_coo_tensor(indices, torch.ones(2, *SHAPE[axis + 1 :]), SHAPE)
    with pytest.raises(IndexError, match=f"has index {SHAPE[axis]} on axis {axis}, not in"):
        ours.SGD(params).step()
    assert_close(params, model(), rtol=0, atol=0)


def test_the_benchmark_gives_each_library_the_same_job():
    job = benchmark.Job(5000, batches=3)
    own = benchmark.WithDualopt(job)
    theirs, adapted = (benchmark.WithTorch(job, lib.Adagrad) for lib in (torch.optim, ours))
    for step in (own.step, own.captured_step, own.step, *[theirs.step, adapted.step] * 3):
        step()
    expected = theirs.layer.weight.detach().numpy()
    assert abs(expected - job.table).max() > 0.01
    for found in (own.layer.weight.numpy(), adapted.layer.weight.detach().numpy()):
        assert_allclose(found, expected, rtol=0, atol=1e-5)
