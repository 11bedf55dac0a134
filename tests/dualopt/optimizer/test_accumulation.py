"""Gradient accumulation, alone and under a loss scaler."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dualopt
from dualopt import amp, nn, optimizer, static
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.catalog import both_modes, every_optimizer
from tests.dualopt.optimizer.runs import Stepper, everything, parameters, values

SHAPES = [(300,), (2, 2)]


@both_modes
@every_optimizer
def test_each_third_call_steps_by_the_clipped_mean(case, mode):
    params = parameters(SHAPES, "float64")
    opt = case.make(params, accumulate_steps=3, grad_clip=nn.ClipGradByGlobalNorm(2.0))
    step, follow = Stepper(opt, params), case.followers([p.numpy() for p in params])
    for window in range(2):
        calls = [values(SHAPES, "float64", 3 * window + k) for k in range(3)]
        before = [p.numpy() for p in params]
        step(mode, calls[0])
        step(mode, [calls[1][0], None])
        assert_same_bits(params, before)
        step(mode, calls[2])
        means = [sum(call[0] for call in calls) / 3, (calls[0][1] + calls[2][1]) / 3]
        factor = 2 / np.sqrt(sum(np.sum(g * g) for g in means))
        for p, expected in zip(params, follow([g * factor for g in means]), strict=True):
            assert_allclose(p.numpy(), expected, rtol=0, atol=1e-12)


def _sgd(count=1, **options):
    params = [dualopt.Parameter([0.0]) for _ in range(count)]
    return optimizer.SGD(1.0, params, accumulate_steps=2, **options), params


def _each(*numbers):
    return [None if number is None else np.float32([number]) for number in numbers]


@both_modes
def test_a_parameter_rests_only_if_its_whole_window_had_no_gradient(mode):
    opt, params = _sgd(2)
    step = Stepper(opt, params)
    for gradients in [(2, 2), (2, None), (2, None), (2, None)]:
        step(mode, _each(*gradients))
    assert [p.item() for p in params] == [-4, -1]
    assert [int(state["step"]) for state in opt.state_dict()["state"].values()] == [2, 1]


def test_half_precision_gradients_add_up_in_float32():
    w = dualopt.Parameter(dualopt.zeros([1], "bfloat16"))
    opt = optimizer.SGD(1.0, [w], multi_precision=True, accumulate_steps=2)
    for g in (1024, 1):
        Stepper(opt, [w])("eager", [np.array([g], dualopt.bfloat16)])
    assert opt.state_dict()["state"]["0"]["master"].item() == -512.5


@both_modes
@pytest.mark.parametrize("bad_call", [0, 1])
def test_one_overflow_drops_its_whole_window_and_halves_the_scale_once(mode, bad_call):
    opt, params = _sgd(2)
    step = Stepper(opt, params, scaler := amp.GradScaler(init_loss_scaling=8.0))
    for call in range(2):
        step(mode, _each(np.inf if call == bad_call else 1, 1))
    assert ([p.item() for p in params], scaler.last_step_skipped()) == ([0, 0], True)
    step(mode, _each(2, None))
    scaler.set_init_loss_scaling(scaler.get_scale() * 16)
    step(mode, _each(4, None))
    assert ([p.item() for p in params], scaler.last_step_skipped()) == ([-3, 0], False)
    assert scaler.get_scale() == 64


def test_a_parameter_that_is_frozen_within_a_window_does_not_move():
    opt, params = _sgd(2)
    step = Stepper(opt, params)
    step("eager", _each(2, 2))
    params[1].trainable = False
    step("eager", _each(2, 2))
    assert [p.item() for p in params] == [-2, 0]


def test_a_state_dict_holds_an_open_window():
    (first, a), (second, b) = _sgd(), _sgd()
    Stepper(first, a)("eager", _each(2))
    second.set_state_dict(first.state_dict())
    Stepper(second, b)("static", _each(4))
    assert b[0].item() == -3
    with pytest.raises(ValueError, match="accumulate_steps=3"):
        optimizer.SGD(1.0, a, accumulate_steps=3).set_state_dict(first.state_dict())


def test_a_startup_program_closes_the_window():
    main, startup, executor, ends = static.Program(), static.Program(), static.Executor(), []
    with static.program_guard(main, startup):
        opt = optimizer.SGD(0.1, accumulate_steps=2)
        opt.minimize(nn.Linear(3, 2)(dualopt.ones([1, 3])).sum())
    for _ in range(2):
        executor.run(startup)
        for _ in range(3):
            executor.run(main)
        ends.append(everything(opt))
    assert_same_bits(*ends)
