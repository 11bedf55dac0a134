"""Faults that users of other optimizers have met, each with its right result."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dualopt
from dualopt import nn, optimizer, static
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.catalog import CASES, RATE, both_modes, every_optimizer
from tests.dualopt.optimizer.runs import Halving, Stepper, everything, parameters, values

ONE = np.float32([1])


@both_modes
def test_adamw_decays_the_master_under_mixed_precision(mode):
    w = dualopt.Parameter(dualopt.ones([3], "bfloat16"))
    opt = optimizer.AdamW(2.0**-6, parameters=[w], weight_decay=2.0**-6, multi_precision=True)
    Stepper(opt, [w])(mode, [np.zeros(3, dualopt.bfloat16)])
    assert opt.state_dict()["state"]["0"]["master"].tolist() == [1 - 2.0**-12] * 3


# Rprop reads the rate only once, and RMSProp's velocity holds earlier rates.
@pytest.mark.parametrize(
    "case",
    [c for c in CASES if c.id not in ("Rprop", "RMSProp-centered")],
    ids=lambda case: case.id,
)
def test_a_rate_of_zero_stops_a_recorded_program(case):
    params = parameters()
    step = Stepper(opt := case.make(params), params)
    step("static", values())
    before = [p.numpy() for p in params]
    opt.set_lr(0.0)
    step("static", values(seed=1))
    assert_same_bits(params, before)


def test_a_bad_feed_changes_no_state():
    params = parameters([(2,)])
    step = Stepper(opt := optimizer.Adam(parameters=params), params)
    step("static", values([(2,)]))
    before = everything(opt)
    for feed in ({}, {"0": np.ones((1, 2), "float32")}, {"0": np.ones(2, "int64")}, {"x": [1, 2]}):
        with pytest.raises((ValueError, TypeError), match="feed"):
            step.executor.run(step.programs["0",], feed)
    assert_same_bits(everything(opt), before)


@both_modes
def test_tied_weights_are_updated_once(mode):
    w = dualopt.Parameter([0.0])
    Stepper(optimizer.SGD(1.0, [w, w]), [w])(mode, [ONE])
    assert w.item() == -1


def test_a_parameter_in_two_groups_is_refused_and_nothing_is_added():
    a, b = parameters([(1,), (1,)])
    opt = optimizer.SGD(1.0, [a])
    with pytest.raises(ValueError, match="in two groups"):
        opt.add_param_group({"params": [b, a]})
    assert list(opt.state_dict()["state"]) == ["0"]


def test_two_parameters_on_one_memory_are_refused():
    base = dualopt.ones([6])
    params = [dualopt.Parameter(base[:4]), dualopt.Parameter(base[3:])]
    with pytest.raises(ValueError, match="share memory"):
        Stepper(optimizer.SGD(1.0, params), params)("eager", values([(4,), (3,)]))
    assert base.tolist() == [1] * 6


@both_modes
@every_optimizer
def test_a_parameter_without_a_gradient_waits_with_its_count(case, mode):
    params = parameters([(4,), (4,)], "float64")
    step, follow = (
        Stepper(opt := case.make(params), params),
        case.followers([p.numpy() for p in params]),
    )
    for at in range(6):
        a, b = values([(4,), (4,)], "float64", at)
        step(mode, gradients := [a, b if at % 2 else None])
        for p, expected in zip(params, follow(gradients), strict=True):
            assert_allclose(p.numpy(), expected, rtol=0, atol=1e-12)
    assert [int(s["step"]) for s in opt.state_dict()["state"].values()] == [6, 3]


@pytest.mark.parametrize("set_to_zero", [True, False])
def test_a_cleared_gradient_is_no_gradient(set_to_zero):
    w = dualopt.Parameter([1.0])
    opt = optimizer.SGD(0.5, [w], weight_decay=1.0)
    w.grad = ONE
    opt.clear_grad(set_to_zero)
    assert w.grad.tolist() == [0] if set_to_zero else w.grad is None
    opt.step()
    assert w.item() == 1


@pytest.mark.parametrize("between", ["eager", "static"])
def test_a_step_between_forward_and_backward_is_an_error(between):
    w = dualopt.Parameter([1.0])
    loss = (w * w).sum()
    Stepper(optimizer.SGD(0.5, [w]), [w])(between, [ONE])
    with pytest.raises(RuntimeError, match="was changed"):
        loss.backward()


def test_a_recorded_step_between_forward_and_backward_is_an_error():
    w = dualopt.Parameter([1.0])
    with static.program_guard(static.Program()):
        first, second = (w * w).sum(), (w * w * w).sum()
        optimizer.SGD(0.5, [w]).minimize(first)
        with pytest.raises(RuntimeError, match="was changed"):
            second.backward()


@both_modes
def test_a_frozen_parameter_does_not_decay(mode):
    params = parameters([(1,), (1,)])
    step = Stepper(optimizer.AdamW(0.5, parameters=params, weight_decay=0.5), params)
    step(mode, [ONE, ONE])
    before = [p.item() for p in params]
    params[0].trainable = False
    step(mode, [ONE, ONE])
    assert [p.item() == old for p, old in zip(params, before, strict=True)] == [True, False]


@both_modes
def test_a_later_group_follows_the_schedule_from_its_own_first_step(mode):
    params, schedule = [dualopt.Parameter([0.0]) for _ in range(2)], Halving(32.0)
    opt = optimizer.Adam(schedule, 0.5, 0.75, 0.0, params[:1])
    step = Stepper(opt, params)
    for _ in range(10):
        step(mode, [ONE, ONE])
        schedule.step()
    params[1].clear_gradient()
    opt.add_param_group({"params": params[1:], "learning_rate": 0.5})
    step(mode, [ONE, ONE])
    assert params[1].item() == -0.5
    assert int(opt.state_dict()["state"]["1"]["step"]) == 1


@both_modes
@every_optimizer
def test_strided_parameters_and_gradients_act_as_dense_ones(case, mode):
    start, g = values([(9, 40), (9, 40)])
    base = dualopt.to_tensor(start)
    strided, dense = dualopt.Parameter(base[1:8:2, 3:30].T), dualopt.Parameter(start[1:8:2, 3:30].T)
    for p in (strided, dense):
        opt = case.make([p], grad_clip=nn.ClipGradByGlobalNorm(1.0))
        Stepper(opt, [p])(mode, [g[:4, :27].T])
        view = dualopt.to_tensor(g)[5:, 13:].T
        p.grad = view if p is strided else view.clone()
        opt.step()
    start[1:8:2, 3:30] = dense.numpy().T
    assert_same_bits(base, start)


def test_a_wrong_gradient_is_refused_when_it_is_set():
    w = dualopt.Parameter([1.0, 2.0])
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        w.grad = dualopt.ones([3])
    with pytest.raises(TypeError, match="float64"):
        w.grad = dualopt.ones([2], "float64")
    assert w.grad is None


def test_read_only_memory_is_refused_before_any_parameter_moves():
    params = [dualopt.Parameter([1.0, 1.0]), dualopt.Parameter(dualopt.ones([1]).expand([2]))]
    with pytest.raises(ValueError, match="'1' lies in read-only memory"):
        Stepper(optimizer.SGD(1.0, params), params)("eager", values([(2,), (2,)]))
    assert params[0].tolist() == [1, 1]


@pytest.mark.huge
def test_the_last_of_more_than_two_to_the_31_values_is_updated():
    w = dualopt.Parameter(dualopt.zeros([2**31 + 300], "bfloat16"))
    w.grad = dualopt.zeros_like(w)
    w.grad[-1] = 4
    with pytest.warns(UserWarning, match="without masters"):
        optimizer.SGD(1.0, [w], grad_clip=nn.ClipGradByGlobalNorm(2.0)).step()
    assert w[-2:].tolist() == [0, -2]


@both_modes
def test_float16_with_a_tiny_epsilon_gives_no_nan_and_one_warning(mode):
    w = dualopt.Parameter(dualopt.ones([3], "float16"))
    step = Stepper(optimizer.Adam(parameters=[w], epsilon=1e-8), [w])
    with pytest.warns(UserWarning, match="multi_precision=True") as warned:
        for _ in range(2):
            step(mode, [np.zeros(3, "float16")])
    assert (w.tolist(), len(warned)) == ([1, 1, 1], 1)


@both_modes
def test_a_count_past_two_to_the_24_keeps_counting_and_correcting(mode):
    w, beta, count = dualopt.Parameter(np.zeros(1)), 1 - 2.0**-25, 2**24
    opt = optimizer.Adam(1.0, beta, 0.0, 0.0, [w])
    state = {"step": np.int64(count), "moment1": np.ones(1), "moment2": np.ones(1)}
    opt.set_state_dict({"optimizer": "Adam", "state": {"0": state}})
    Stepper(opt, [w])(mode, [np.ones(1)])
    assert int(opt.state_dict()["state"]["0"]["step"]) == count + 1
    assert w.item() == pytest.approx(-1 / (1 - beta ** (count + 1)), rel=1e-8)


@both_modes
@pytest.mark.parametrize("clip", [nn.ClipGradByGlobalNorm(5.0), nn.ClipGradByNorm(5.0)], ids=repr)
@pytest.mark.parametrize(("dtype", "scale"), [("float32", 2.0**124), ("float64", 2.0**1000)])
def test_huge_gradients_do_not_overflow_a_norm(dtype, scale, clip, mode):
    w = dualopt.Parameter(np.zeros(2, dtype))
    Stepper(optimizer.SGD(1.0, [w], grad_clip=clip), [w])(
        mode, [np.array([3 * scale, 4 * scale], dtype)]
    )
    assert w.tolist() == [-3, -4]


@both_modes
@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("clip", [nn.ClipGradByGlobalNorm(5.0), nn.ClipGradByNorm(5.0)], ids=repr)
def test_a_non_finite_gradient_shows_through_a_norm_clip(clip, bad, mode):
    w = dualopt.Parameter([0.0, 0.0])
    Stepper(optimizer.SGD(1.0, [w], grad_clip=clip), [w])(mode, [np.float32([bad, 1])])
    assert np.isnan(w.numpy()).all()


@both_modes
def test_a_master_starts_again_from_weights_that_were_loaded_alone(mode):
    w = dualopt.Parameter(dualopt.ones([2], "bfloat16"))
    opt = optimizer.SGD(2.0**-12, [w], multi_precision=True)
    step = Stepper(opt, [w])
    step(mode, [np.ones(2, dualopt.bfloat16)])
    w.set_value([1.0, 3.0])
    step(mode, [np.ones(2, dualopt.bfloat16)])
    assert opt.state_dict()["state"]["0"]["master"].tolist() == [1 - 2.0**-11, 3 - 2.0**-12]


def test_a_steady_step_makes_no_temporary_and_keeps_no_gradient():
    w = dualopt.Parameter(dualopt.ones([1 << 18], "bfloat16"))
    opt = optimizer.AdamW(
        RATE, parameters=[w], multi_precision=True, grad_clip=nn.ClipGradByGlobalNorm(1)
    )
    w.grad = dualopt.ones_like(w)
    opt.step()
    tracemalloc.start()
    opt.step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    gradient = weakref.ref(w.grad._data)
    opt.clear_grad()
    assert peak < w.size // 4
    assert gradient() is None


def test_dropping_an_optimizer_frees_its_state_at_once():
    w = dualopt.Parameter([1.0])
    opt = optimizer.Adam(parameters=[w])
    opt.minimize(w * w)
    moment = weakref.ref(opt.state_dict()["state"]["0"]["moment1"]._data)
    gc.disable()
    try:
        del opt
        assert moment() is None
    finally:
        gc.enable()
