"""Long runs leave memory flat, and work and memory grow in step with the number of tensors."""

import gc
import itertools
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import dualopt
from dualopt import jit, nn, optimizer, static

MODES = ["eager", "static", "to_static"]


def trainer(mode):
    """Return a training step on a batch of any number of rows."""
    model, schedule = nn.Sequential(nn.Linear(8, 4), nn.Dropout()), optimizer.lr.NoamDecay(8, 10)
    opt = optimizer.AdamW(schedule, parameters=model.parameters(), grad_clip=nn.ClipGradByNorm(1))

    def step(x):
        opt.minimize(loss := nn.functional.gelu(model(x)).mean())
        opt.clear_grad()
        return loss

    with static.program_guard(main := static.Program()):
        loss = step(static.data("x", [None, 8]))
    executor, captured = static.Executor(), jit.to_static(step, [static.InputSpec([None, 8])])
    run = {
        "eager": lambda x: step(dualopt.to_tensor(x)),
        "static": lambda x: executor.run(main, {"x": x}, [loss]),
        "to_static": captured,
    }[mode]
    return lambda rows: (run(np.ones((rows, 8), "float32")), schedule.step())


def held():
    """Return Python's live blocks, and the resident kilobytes, which include compiled code."""
    gc.collect()
    return np.array(
        [sys.getallocatedblocks(), 4 * int(Path("/proc/self/statm").read_text().split()[1])]
    )


def assert_flat(step, first, then):
    for rows in first:
        step(rows)
    before = held()
    for rows in then:
        step(rows)
    blocks, kilobytes = held() - before
    assert blocks < 500 and kilobytes < 3000


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("count", [2000, pytest.param(100_000, marks=pytest.mark.huge)])
def test_many_steps(count, mode):
    assert_flat(trainer(mode), [4] * 100, itertools.repeat(4, count))


@pytest.mark.parametrize("mode", MODES)
def test_a_thousand_batch_shapes(mode):
    """The first shapes fill the caches, which all have a limit."""
    assert_flat(trainer(mode), range(1700, 1100, -1), range(1100, 100, -1))


def cost(count, mode, path):
    """Return the calls, which unlike time can be counted exactly, and the peak of memory."""
    calls = itertools.count()
    tracemalloc.start()
    sys.setprofile(lambda *event: next(calls))
    try:
        parameters = [dualopt.Parameter(np.ones(4, "float32")) for _ in range(count)]
        opt = optimizer.AdamW(parameters=parameters, grad_clip=nn.ClipGradByGlobalNorm(1.0))
        for parameter in parameters:
            parameter.grad = parameter.numpy()
        step = opt.step if mode == "eager" else jit.to_static(opt.step)
        for _ in range(2):
            step()
        dualopt.save(opt.state_dict(), path)
        opt.set_state_dict(dualopt.load(path))
        return np.array([next(calls), tracemalloc.get_traced_memory()[1]])
    finally:
        sys.setprofile(None)
        tracemalloc.stop()


@pytest.mark.huge
@pytest.mark.parametrize("mode", ["eager", "to_static"])
def test_ten_times_the_tensors_cost_ten_times_as_much(mode, tmp_path):
    _, few, many = (cost(count, mode, tmp_path / "state") for count in (300, 1000, 10_000))
    assert (many < 11 * few).all()
