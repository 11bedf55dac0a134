"""Every optimizer leaves the same bits in both modes, with any threads, and in every rendering."""

import numpy as np
import pytest

import dualopt
from dualopt import nn, optimizer, static
from dualopt.kernels.cpu.device import CPU
from dualopt.kernels.reference import ReferenceRunner
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.catalog import CASES, every_optimizer
from tests.dualopt.optimizer.runs import SETUPS, build, every_setup, everything, run


def test_the_list_holds_every_optimizer():
    public = [getattr(optimizer, name) for name in optimizer.__all__]
    kinds = {x for x in public if isinstance(x, type) and issubclass(x, optimizer.Optimizer)}
    with_rules = {kind for kind in kinds if "rule" in vars(kind)}
    with_rules.remove(optimizer.Muon)  # it takes no vectors, and test_muon.py covers it
    assert with_rules - {optimizer.Optimizer} == {case.kind for case in CASES}


@every_setup
@every_optimizer
def test_modes_and_the_numpy_rendering_agree(case, setup, monkeypatch):
    eager = run(case, setup, ["eager"] * 6)
    assert_same_bits(run(case, setup, ["static"] * 6), eager)
    assert_same_bits(run(case, setup, ["static", "eager"] * 3), eager)
    dualopt.set_device("cpu")
    monkeypatch.setattr(CPU, "runner", ReferenceRunner)
    assert_same_bits(run(case, setup, ["eager"] * 6), eager)


@pytest.mark.parametrize("setup", ["float64-global-l2", "bfloat16-masters-global"])
@every_optimizer
def test_the_number_of_threads_changes_no_bit(case, setup):
    shapes = [(300,), (5,), (300_001,), (70, 1000)]
    dualopt.set_num_threads(1)
    alone = run(case, setup, ["eager"] * 2, shapes)
    dualopt.set_num_threads(2)
    assert_same_bits(run(case, setup, ["static", "eager"], shapes), alone)


def _train_network(case, setup, modes):
    dualopt.seed(3)
    dtype = getattr(dualopt, SETUPS[setup][0])
    model = nn.Sequential(nn.Linear(6, 20), nn.Tanh(), nn.Linear(20, 3))
    model.to(dtype=dtype)
    opt, schedule = build(case, setup, model.parameters())

    def step(x, y):
        loss = nn.functional.cross_entropy(model(x), y)
        opt.minimize(loss)
        opt.clear_grad()
        return loss

    main, executor, random, losses = (
        static.Program(),
        static.Executor(),
        np.random.default_rng(0),
        [],
    )
    with static.program_guard(main):
        loss = step(static.data("x", [None, 6], dtype), static.data("y", [None], "int64"))
    for at, mode in enumerate(modes):
        x, y = (
            random.standard_normal((4 + at % 2, 6)).astype(dtype),
            random.integers(3, size=4 + at % 2),
        )
        if mode == "eager":
            losses.append(step(dualopt.to_tensor(x), dualopt.to_tensor(y)).numpy())
        else:
            losses += executor.run(main, {"x": x, "y": y}, [loss])
        schedule.step()
    return {"losses": losses, **everything(opt)}


@pytest.mark.parametrize(
    "setup", ["float32", "float16-masters-value-l1", "bfloat16-masters-global"]
)
@every_optimizer
def test_a_network_trains_to_the_same_bits_in_either_mode(case, setup):
    eager = _train_network(case, setup, ["eager"] * 4)
    assert_same_bits(_train_network(case, setup, ["static"] * 4), eager)
    assert_same_bits(_train_network(case, setup, ["eager", "static"] * 2), eager)
