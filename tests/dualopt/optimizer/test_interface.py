"""The base's calls: arguments and their errors, minimize, state dicts and reports."""

import copy

import numpy as np
import pytest

import dualopt
from dualopt import nn, optimizer, static
from dualopt.regularizer import L2Decay
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.catalog import every_optimizer
from tests.dualopt.optimizer.runs import Halving, Stepper, everything, parameters, values


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda w: optimizer.SGD(None, w), ValueError, "learning_rate must be a number"),
        (lambda w: optimizer.SGD(-1.0, w), ValueError, r"learning_rate must be in \[0, inf\)"),
        (lambda w: optimizer.SGD(np.nan, w), ValueError, "got nan"),
        (lambda w: optimizer.SGD("0.1", w), TypeError, "must be a number"),
        (lambda w: optimizer.SGD(dualopt.ones([2]), w), ValueError, "one value"),
        (lambda w: optimizer.SGD(1, w, weight_decay=-1), ValueError, "at least 0, got -1"),
        (lambda w: optimizer.SGD(1, w, grad_clip=1.0), TypeError, "ClipGradBy"),
        (lambda w: optimizer.SGD(1, w, momentum=0.9), TypeError, "unknown option 'momentum'"),
        (lambda w: optimizer.SGD(1, w[0]), TypeError, "must be a list"),
        (lambda w: optimizer.SGD(1, set(w)), TypeError, "must be a list"),
        (lambda w: optimizer.SGD(1, []), ValueError, "empty"),
        (lambda w: optimizer.SGD(1, [w[0] * 2]), ValueError, "computed from others"),
        (lambda w: optimizer.SGD(1, [("a", w[0]), ("a", w[1])]), ValueError, "name 'a'"),
        (
            lambda w: optimizer.SGD(1, [{"params": w, "lr": 1}]),
            ValueError,
            "unknown group key 'lr'",
        ),
        (lambda w: optimizer.SGD(1, [{"learning_rate": 1}]), ValueError, "'params'"),
        (lambda w: optimizer.Adam(beta1=1.5), ValueError, r"beta1 must be in \[0, 1\), got 1.5"),
        (lambda w: optimizer.Adam(epsilon=-1), ValueError, "epsilon"),
        (lambda w: optimizer.AdamW(weight_decay=L2Decay(1)), TypeError, "must be a number"),
        (lambda w: optimizer.AdamW(lr_ratio=2), TypeError, "function"),
        (lambda w: optimizer.ASGD(batch_num=0), ValueError, "at least 1"),
        (lambda w: optimizer.SGD(Halving(1), w).set_lr(1), RuntimeError, "scheduler"),
        (lambda w: optimizer.SGD().step(), RuntimeError, "no parameters"),
        (lambda w: optimizer.SGD(1, w).kernel_sources("c"), ValueError, "llvm"),
        (lambda w: optimizer.SGD(1, w).param_groups[0].update(params=[]), ValueError, "fixed"),
        (lambda w: nn.ClipGradByNorm(0), ValueError, "above 0"),
        (lambda w: nn.ClipGradByValue(-1), ValueError, "min <= max"),
    ],
)
def test_a_bad_argument_gets_an_error_that_names_it(make, error, message):
    with pytest.raises(error, match=message):
        make(parameters([(1,), (1,)]))


def test_minimize_after_backward_counts_the_gradient_once():
    w = dualopt.Parameter([1.0])
    loss = (w * 3).sum()
    loss.backward()
    _, [(parameter, gradient)] = optimizer.SGD(1.0, [w]).minimize(loss)
    assert (parameter is w, gradient.item(), w.item()) == (True, 3, -2)


def test_minimize_without_parameters_takes_the_trainable_ones_of_its_loss():
    first, unused, second, frozen, spared = (dualopt.Parameter([1.0]) for _ in range(5))
    frozen.trainable = False
    opt, main = optimizer.SGD(1.0), static.Program()
    with static.program_guard(main):
        _, pairs = opt.minimize(
            (second * 2 + first + frozen + spared).sum(), no_grad_set={spared.name}
        )
    static.Executor().run(main)
    assert [id(p) for p, _ in pairs] == [id(first), id(second)]
    assert [p.item() for p in (first, unused, second, frozen, spared)] == [0, 1, -1, 1, 1]
    assert str(main).count("fused_update") == 1
    assert "fused_update" not in str(main.clone(for_test=True))


def test_a_startup_program_begins_parameters_and_their_state_anew():
    main, startup, executor, ends = static.Program(), static.Program(), static.Executor(), []
    with static.program_guard(main, startup):
        opt = optimizer.Adam(0.1)
        opt.minimize(nn.Linear(3, 2)(dualopt.ones([1, 3])).square().sum())
    for _ in range(2):
        executor.run(startup)
        executor.run(main)
        executor.run(main)
        ends.append(everything(opt))
    assert_same_bits(*ends)


def test_state_is_keyed_by_given_names_or_else_by_position():
    model = nn.Sequential(nn.Linear(1, 1, weight_attr=dualopt.ParamAttr(name="first")))
    assert list(optimizer.SGD(1, model.parameters()).state_dict()["state"]) == ["first", "1"]
    assert list(optimizer.SGD(1, model.named_parameters()).state_dict()["state"]) == [
        "0.weight",
        "0.bias",
    ]


@pytest.mark.parametrize("weights_first", [True, False])
@every_optimizer
def test_a_run_resumes_from_its_state_dict_in_the_other_mode(case, weights_first):
    def start():
        params, schedule = parameters(dtype="bfloat16"), Halving(0.03)
        return Stepper(case.make(params, schedule, multi_precision=True), params), schedule

    def advance(step, schedule, mode, steps):
        for at in steps:
            step(mode, values(dtype="bfloat16", seed=at))
            schedule.step()

    (unbroken, schedule), (resumed, later) = start(), start()
    advance(unbroken, schedule, "eager", range(3))
    loads = [
        lambda: [p.set_value(q) for p, q in zip(resumed.params, unbroken.params, strict=True)],
        lambda: resumed.opt.set_state_dict(unbroken.opt.state_dict()),
    ]
    for load in loads if weights_first else loads[::-1]:
        load()
    advance(unbroken, schedule, "eager", range(3, 6))
    advance(resumed, later, "static", range(3, 6))
    assert_same_bits(everything(resumed.opt), everything(unbroken.opt))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d.update(optimizer="SGD"), "saved by 'SGD'"),
        (lambda d: d["state"].pop("1"), r"missing keys \['1'\]"),
        (lambda d: d["state"].update(extra={}), r"unexpected keys \['extra'\]"),
        (lambda d: d["state"]["1"].pop("moment2"), "need"),
        (lambda d: d["state"]["1"].update(moment2=np.zeros(9)), r"shape \(9,\)"),
        (lambda d: d["state"]["1"].update(step=1.5), "dtype float64"),
        (lambda d: d["state"]["1"].update(step=-1), "step count"),
        (lambda d: d["LR_Scheduler"].pop("last_lr"), "Halving"),
    ],
)
def test_a_state_dict_that_does_not_fit_loads_nothing(damage, message):
    params = parameters([(2,), (3,)])
    step = Stepper(opt := optimizer.Adam(Halving(0.1), parameters=params), params)
    step("eager", values([(2,), (3,)]))
    damage(saved := copy.deepcopy(opt.state_dict()))
    step("eager", values([(2,), (3,)]))
    before = everything(opt)
    with pytest.raises(ValueError, match=message):
        opt.set_state_dict(saved)
    assert_same_bits(everything(opt), before)


def test_explain_counts_bytes_and_allocates_no_state():
    opt = optimizer.AdamW(parameters=parameters([(1000,)]), grad_clip=nn.ClipGradByGlobalNorm(1))
    report = opt.explain()
    assert "4 bytes per element (4 read, 0 written)" in report
    assert "28 bytes per element (16 read, 12 written)" in report
    assert "the state takes 8.008 kB" in report
    assert opt.state_dict()["state"] == {"0": {}}


@every_optimizer
def test_kernels_use_explicit_vectors_and_never_a_users_name(case):
    name = 'w"; call void @abort()'
    sources = case.make([dualopt.Parameter([1.0], name=name)], name=name).kernel_sources("llvm")
    assert any(" x float>" in text for text in sources.values())
    assert not any("abort" in text for text in sources.values())
