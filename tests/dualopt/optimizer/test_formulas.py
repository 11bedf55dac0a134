"""Each rule, and all that stands around it, against formulas in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dualopt
from dualopt import nn, optimizer
from dualopt.regularizer import L1Decay, L2Decay
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.catalog import CASES, RATE, both_modes, every_optimizer
from tests.dualopt.optimizer.runs import Halving, Stepper, everything, parameters, values

ADAMW = next(case for case in CASES if case.id == "AdamW")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 5e-6)])
@every_optimizer
def test_a_rule_follows_its_formula(case, dtype, tolerance):
    params = parameters(dtype=dtype)
    step = Stepper(case.make(params), params)
    follow = case.followers([p.numpy() for p in params])
    for at in range(12):
        gradients = values(dtype=dtype, seed=at)
        step("eager", gradients)
        for p, expected in zip(params, follow(gradients), strict=True):
            assert_allclose(p.numpy(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@every_optimizer
def test_a_master_moves_as_a_float32_parameter_would(case, dtype):
    halves = parameters(dtype=dtype)
    fulls = [dualopt.Parameter(p.astype("float32").detach()) for p in halves]
    mixed, full = case.make(halves, multi_precision=True), case.make(fulls)
    for at in range(4):
        gradients = values(dtype=dtype, seed=at)
        Stepper(mixed, halves)("eager", gradients)
        Stepper(full, fulls)("eager", [g.astype(np.float32) for g in gradients])
    got, expected = everything(mixed), everything(full)
    assert_same_bits([s.pop("master") for s in got["state"].values()], expected["parameters"])
    assert_same_bits(got["state"], expected["state"])
    assert_same_bits(halves, [p.astype(dtype) for p in fulls])


def _norm(*arrays):
    return np.sqrt(sum(np.sum(a * a) for a in arrays))


CLIPS = {
    "value": (nn.ClipGradByValue(0.5, -0.25), lambda g, all: np.clip(g, -0.25, 0.5)),
    "norm": (nn.ClipGradByNorm(7.0), lambda g, all: g * 7 / max(_norm(g), 7)),
    "global": (nn.ClipGradByGlobalNorm(3.0), lambda g, all: g * 3 / max(_norm(*all), 3)),
}


@pytest.mark.parametrize("clip", CLIPS)
@every_optimizer
def test_clipping_comes_first_then_decay_and_own_attributes_win(case, clip):
    params = parameters(dtype="float64")
    params[0].need_clip = False
    params[0].optimize_attr["learning_rate"] = 0.5
    params[3].regularizer = L1Decay(0.25)
    shared = 0.125 if case.takes_regularizer else 0
    groups = [{"params": params[:4], "learning_rate": 3.0}, {"params": params[4:]}]
    opt = case.make(
        groups, grad_clip=CLIPS[clip][0], **({"weight_decay": shared} if shared else {})
    )
    follow, step = case.followers([p.numpy() for p in params]), Stepper(opt, params)
    for at in range(4):
        gradients = values(dtype="float64", seed=at)
        step("eager", gradients)
        clipped = [gradients[0], *(CLIPS[clip][1](g, gradients[1:]) for g in gradients[1:])]
        decayed = [
            lambda p, g=g, k=k: g + (0.25 * np.sign(p) if k == 3 else shared * p)
            for k, g in enumerate(clipped)
        ]
        rates = [RATE * rate for rate in (1.5, 3, 3, 3, 1)]
        for p, expected in zip(params, follow(decayed, rates), strict=True):
            assert_allclose(p.numpy(), expected, rtol=0, atol=1e-12)


@both_modes
def test_a_group_with_its_own_clip_is_outside_the_global_norm(mode):
    params = [dualopt.Parameter([0.0]) for _ in range(5)]
    groups = [
        {"params": params[:1]},
        {"params": params[1:3], "grad_clip": nn.ClipGradByGlobalNorm(6.5)},
        {"params": params[3:4], "grad_clip": None},
        {"params": params[4:]},
    ]
    opt = optimizer.SGD(1.0, groups, grad_clip=nn.ClipGradByGlobalNorm(2.5))
    Stepper(opt, params)(mode, [np.float32([g]) for g in (3, 5, 12, 100, 4)])
    assert [p.item() for p in params] == [-1.5, -2.5, -6, -100, -2]


@both_modes
def test_each_group_has_its_own_betas_epsilon_and_decay(mode):
    params, own = parameters(dtype="float64"), {"beta1": 0.5, "epsilon": 0.1, "weight_decay": 2.0}
    step = Stepper(ADAMW.make([{"params": params[:1], **own}, {"params": params[1:]}]), params)
    followers = [ADAMW.follower(p.numpy(), **({} if k else own)) for k, p in enumerate(params)]
    for at in range(3):
        step(mode, gradients := values(dtype="float64", seed=at))
        for p, g, follow in zip(params, gradients, followers, strict=True):
            assert_allclose(p.numpy(), follow(g), rtol=0, atol=1e-12)


@both_modes
def test_adamw_asks_its_callbacks_about_each_parameter(mode):
    kept, decayed = (dualopt.Parameter([4.0], name=name) for name in ("kept", "decayed"))
    opt = optimizer.AdamW(
        0.5,
        parameters=[kept, decayed],
        weight_decay=0.5,
        lr_ratio=lambda p: 0.5 if p is decayed else 1,
        apply_decay_param_fun=lambda name: name == decayed.name,
    )
    Stepper(opt, [kept, decayed])(mode, [np.float32([0])] * 2)
    assert (kept.item(), decayed.item()) == (4, 3.5)


@both_modes
def test_numbers_change_between_steps_without_a_new_plan(mode):
    w, rate = dualopt.Parameter([0.0]), dualopt.to_tensor([1.0])
    opt = optimizer.Momentum(
        rate, 0.0, [{"params": [w], "grad_clip": nn.ClipGradByValue(9.0)}], weight_decay=0.0
    )
    step, (group,), seen, plans = Stepper(opt, [w]), opt.param_groups, [], set()
    for change in [
        lambda: None,
        lambda: rate.set_value([2.0]),
        lambda: opt.set_lr(4),
        lambda: group.update(learning_rate=0.25, momentum=1.0),
        lambda: group.update(momentum=0.0, grad_clip=nn.ClipGradByValue(0.5)),
        lambda: group.update(weight_decay=L2Decay(1.0)),
        lambda: opt.set_lr_scheduler(Halving(8.0)),
    ]:
        change()
        step(mode, [np.float32([1])])
        seen.append(w.item())
        plans.add(opt._custody.engine._plan)
    assert seen == [-1, -3, -7, -9, -9.5, -0.5, -0.5]
    assert (len(plans), opt.get_lr()) == (1, 8)


@both_modes
def test_an_attribute_that_is_set_later_acts_from_the_next_step(mode):
    w = dualopt.Parameter([0.0])
    step, seen = Stepper(optimizer.SGD(1.0, [w], grad_clip=nn.ClipGradByValue(1.0)), [w]), []
    for change in [
        lambda: None,
        lambda: setattr(w, "need_clip", False),
        lambda: w.optimize_attr.update(learning_rate=0.5),
        lambda: setattr(w, "regularizer", L2Decay(1.0)),
    ]:
        change()
        step(mode, [np.float32([2])])
        seen.append(w.item())
    assert seen == [-1, -3, -4, -3]


def test_mixed_dtypes_and_all_small_sizes_share_one_optimizer():
    dtypes = ["float32", "float64", "float16", "bfloat16"]
    params = [dualopt.Parameter(dualopt.ones([n], dtypes[n % 4])) for n in range(514)]
    for p in params:
        p.grad = dualopt.full_like(p, 2)
    optimizer.SGD(0.25, params, multi_precision=True).step()
    assert all((p.numpy() == 0.5).all() and (p.grad.numpy() == 2).all() for p in params)


def test_a_rate_can_go_back_to_the_number_that_a_tensor_replaced():
    w = dualopt.Parameter([0.0])
    step = Stepper(opt := optimizer.SGD(0.5, [w]), [w])
    for rate in (0.5, dualopt.to_tensor(4.0), 0.5):
        opt.set_lr(rate)
        step("eager", [np.float32([1])])
    assert w.item() == -5
