"""L-BFGS: where it arrives, what its line search promises, its state, and what it refuses."""

import contextlib
import copy
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dualopt
from dualopt import amp, jit, nn, optimizer, static
from dualopt.optimizer.line_search import Trial, strong_wolfe
from tests.bits import assert_same_bits

WOLFE = {"line_search_fn": "strong_wolfe"}


def parameter(values):
    return dualopt.Parameter(np.array(values, np.float64))


def closure_of(loss):
    def closure():
        (found := loss()).backward()
        return found

    return closure


def valley(w):
    return closure_of(lambda: (1 - w[0]) ** 2 + 100 * (w[1] - w[0] ** 2) ** 2)


@pytest.mark.parametrize("search", [WOLFE, {}], ids=["wolfe", "fixed"])
@pytest.mark.not_emulated
def test_it_solves_ridge_regression_and_leaves_frozen_and_unused_parameters(search):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(8, 3)), random.normal(size=8)
    w, b, frozen, unused = parameter([0, 0]), parameter(0), parameter([1]), parameter([2])
    frozen.stop_gradient = True
    groups = [{"params": [w, frozen, unused]}, {"params": [b], "weight_decay": 0}]
    opt = optimizer.LBFGS(parameters=groups, weight_decay=0.5, tolerance_change=0, **search)
    first = opt.step(
        closure_of(lambda: (((w * x[:, :2]).sum(1) + b * x[:, 2] - y * frozen) ** 2).sum() / 2)
    )
    assert first.item() == pytest.approx(y @ y / 2)
    exact = np.linalg.solve(x.T @ x + np.diag([0.5, 0.5, 0]), x.T @ y)
    assert_allclose([*w.tolist(), b.item()], exact, atol=1e-6)
    assert (frozen.item(), unused.item()) == (1, 2)


@pytest.mark.not_emulated
def test_an_l1_decay_of_a_parameters_own_wins():
    w = parameter([1, -1])
    w.regularizer = dualopt.regularizer.L1Decay(0.5)
    opt = optimizer.LBFGS(parameters=[w], weight_decay=9, **WOLFE)
    opt.step(closure_of(lambda: ((w - np.array([3.0, -2])) ** 2).sum() / 2))
    assert_allclose(w.numpy(), [2.5, -1.5], atol=1e-6)


@pytest.mark.host_only
@pytest.mark.parametrize("first", [1e-4, 0.3, 1, 50, 1e3, 1e4])
@pytest.mark.parametrize(
    "function",
    [
        lambda t: (-t / (t * t + 2), (t * t - 2) / (t * t + 2) ** 2),
        lambda t: ((t - 1) ** 4, 4 * (t - 1) ** 3),
        lambda t: (-math.log(2 - t) - t, 1 / (2 - t) - 1) if t < 2 else (math.nan, math.nan),
        lambda t: (math.exp(t) - 3 * t, math.exp(t) - 3) if t < 9 else (math.inf, math.inf),
    ],
    ids=["flat", "quartic", "barrier", "overflow"],
)
def test_the_line_search_meets_the_strong_wolfe_conditions(function, first):
    start = Trial(0, *function(0), None)
    found = strong_wolfe(lambda t: Trial(t, *function(t), None), start, first, 1)
    assert found.loss <= start.loss + 1e-4 * found.step * start.slope
    assert abs(found.slope) <= 0.9 * abs(start.slope)


@pytest.mark.not_emulated
def test_a_saved_or_copied_optimizer_and_a_captured_closure_go_on_to_the_same_bits(tmp_path):
    def build(w):
        schedule = optimizer.lr.ExponentialDecay(1.0, 0.5)
        return optimizer.LBFGS(schedule, 3, 9, history_size=2, parameters=[w], **WOLFE), schedule

    opt, schedule = build(w := parameter([-1.2, 1]))
    opt.step(valley(w)), schedule.step()
    dualopt.save(opt.state_dict(), tmp_path / "state")
    twin, twin_opt = copy.deepcopy((w, opt))
    resumed, _ = build(other := parameter(w.numpy()))
    resumed.set_state_dict(dualopt.load(tmp_path / "state", return_numpy=True))
    with dualopt.no_grad():
        opt.step(valley(w)), twin_opt.step(valley(twin)), resumed.step(jit.to_static(valley(other)))
    assert_same_bits([twin, twin_opt.state_dict()], [w, opt.state_dict()])
    assert_same_bits([other, resumed.state_dict()], [w, opt.state_dict()])
    assert (opt.state_dict()["state"]["n_iter"], len(opt.state_dict()["state"]["ro"])) == (6, 2)


def test_freezing_a_parameter_starts_a_new_history():
    w = [parameter(-1.2), parameter(1)]
    opt = optimizer.LBFGS(max_iter=3, parameters=w, **WOLFE)
    opt.step(valley(w))
    w[0].stop_gradient, kept, opt.max_eval = True, w[0].item(), 20
    opt.step(valley(w))
    assert w[0].item() == kept and w[1].item() == pytest.approx(kept**2)


@pytest.mark.not_emulated
def test_an_interrupt_in_the_line_search_leaves_the_last_iteration():
    def run(max_iter, most_calls):
        w, calls = parameter([-1.2, 1]), []
        opt = optimizer.LBFGS(1, max_iter, 99, parameters=[w], **WOLFE)

        def closure():
            if len(calls) == most_calls:
                raise KeyboardInterrupt
            return calls.append(None) or valley(w)()

        with contextlib.suppress(KeyboardInterrupt):
            opt.step(closure)
        return len(calls), w, opt.state_dict()["state"] | {"func_evals": None}

    complete = run(2, None)
    assert_same_bits(run(9, complete[0]), complete)


@pytest.mark.not_emulated
def test_a_fixed_step_into_nan_is_undone_and_a_line_search_steps_back():
    w = parameter([0.5])
    closure = closure_of(lambda: (9 * w - w.log()).sum())
    with pytest.raises(FloatingPointError, match="was undone"):
        optimizer.LBFGS(parameters=[w]).step(closure)
    assert w.item() == 0.5
    optimizer.LBFGS(parameters=[w], **WOLFE).step(closure)
    assert w.item() == pytest.approx(1 / 9, rel=1e-4)
    with pytest.raises(FloatingPointError, match="cannot start"):
        optimizer.LBFGS(parameters=[w]).step(closure_of(lambda: (0 * w).sqrt().sum()))


def in_a_program(opt, w):
    with static.program_guard(static.Program()):
        opt.step(valley(w))


def loading(change):
    def load(opt, w):
        other = optimizer.LBFGS(max_iter=2, parameters=[twin := parameter([0, 0])], **WOLFE)
        other.step(valley(twin))
        change((saved := other.state_dict())["state"])
        opt.set_state_dict(saved)

    return load


@pytest.mark.host_only
@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (in_a_program, "cannot be recorded"),
        (lambda opt, w: jit.to_static(lambda: opt.step(valley(w)))(), "cannot be recorded"),
        (lambda opt, w: opt.step(), "needs a closure"),
        (lambda opt, w: opt.step(w.sum), "left no gradient"),
        (lambda opt, w: opt.step(lambda: w.sum().backward()), "must return the loss"),
        (lambda opt, w: opt.minimize(w.sum()), "only by step"),
        (lambda opt, w: opt.apply_gradients([(w, w)]), "only by step"),
        (lambda opt, w: amp.GradScaler().step(opt), "only by step"),
        (lambda opt, w: opt.step_in_backward(), "only by step"),
        (lambda opt, w: optimizer.SGD(1, [{"params": [w], "rule": type(opt)}]), "only by step"),
        (lambda opt, w: opt.add_param_group({"params": [], "learning_rate": 2}), "can set only"),
        (lambda opt, w: type(opt)(parameters=[w], grad_clip=nn.ClipGradByNorm(1)), "curvature"),
        (lambda opt, w: type(opt)(parameters=[w], line_search_fn="armijo"), "'strong_wolfe' or"),
        (lambda opt, w: opt.set_state_dict(optimizer.SGD(1, [w]).state_dict()), "saved by 'SGD'"),
        (loading(lambda state: state.pop("d")), r"lacks \['d'\]"),
        (loading(lambda state: state["ro"].append(1.0)), "lists of one length"),
        (loading(lambda state: state.update(sizes={"0": 3})), "saved for parameters of sizes"),
        (loading(lambda state: state.update(d=np.ones(3))), "vectors of 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named_and_changes_nothing(call, cause):
    opt = optimizer.LBFGS(parameters=[w := parameter([-1.2, 1])])
    with pytest.raises((TypeError, ValueError, RuntimeError), match=cause):
        call(opt, w)
    assert w.tolist() == [-1.2, 1] and opt.state_dict()["state"]["n_iter"] == 0


@pytest.mark.not_emulated
def test_a_state_that_is_saved_after_freezing_a_parameter_loads():
    a, b = dualopt.Parameter([1.0]), dualopt.Parameter([2.0])
    opt = optimizer.LBFGS(max_iter=1, parameters=[a, b])

    def closure():
        (loss := (a * a + b * b).sum()).backward()
        return loss

    opt.step(closure)
    a.stop_gradient = True
    opt.set_state_dict(opt.state_dict())
    assert opt.state_dict()["state"] == {"func_evals": 1, "n_iter": 1}
