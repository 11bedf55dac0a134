"""Rules that use rows, columns, whole matrices and sums over all parameters."""

import copy
import pickle

import numpy as np
import pytest

import dualopt
from dualopt import optimizer
from dualopt.optimizer import Accumulator, Number, Optimizer
from dualopt.optimizer.rules import (
    TraceError,
    fan_in,
    fan_out,
    matrix,
    mean,
    ndim,
    norm,
    overall,
    report,
    require,
    total,
    where,
)
from dualopt.optimizer.step import stacks
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.runs import Stepper, everything, parameters, values


def ruled(rule, **accumulators):
    return type("Own", (Optimizer,), {"rule": staticmethod(rule), "accumulators": accumulators})


def stepped(kind, shapes, modes=("eager",), dtype="float64", **options):
    params = parameters(shapes, dtype)
    opt = kind(0.5, params, **options)
    step = Stepper(opt, params)
    for at, mode in enumerate(modes):
        step(mode, values(shapes, dtype, seed=at))
    return opt, params


def assert_follows(params, shapes, formula, steps):
    for at, param in enumerate(params):
        p, state = values(shapes, "float64", 1000)[at], {}
        for step in range(steps):
            p = formula(p, values(shapes, "float64", step)[at], state)
        np.testing.assert_allclose(param.numpy(), p, rtol=1e-11, atol=1e-11)


def factored(p, g, state, hyper):
    rows = 0.5 * state.rows + mean(g * g, axis=-1)
    columns = 0.5 * state.columns + total(g * g, axis=-2)
    both = rows / mean(rows, axis=-2) * where(columns > 3, columns, 3.0) + state.rows
    m = 0.5 * state.m + g / both
    return p - m * mean(rows) + total(columns, axis=-1), {"rows": rows, "columns": columns, "m": m}


def factored_formula(p, g, s):
    old = s.get("rows", 0)
    s["rows"] = 0.5 * old + (g * g).mean(-1, keepdims=True)
    s["columns"] = 0.5 * s.get("columns", 0) + (g * g).sum(-2, keepdims=True)
    both = s["rows"] / s["rows"].mean(-2, keepdims=True) * np.maximum(s["columns"], 3) + old
    s["m"] = 0.5 * s.get("m", 0) + g / both
    return p - s["m"] * s["rows"].mean() + s["columns"].sum(-1, keepdims=True)


Factored = ruled(
    factored, rows=Accumulator(per="row"), columns=Accumulator(per="column"), m=Accumulator()
)


def test_sums_along_axes_and_factored_state_follow_numpy():
    shapes = [(3, 5), (3, 5), (131, 300), (2, 130, 3), (2, 2, 3, 257), (300, 1), (1, 4), (1, 1)]
    opt, params = stepped(Factored, shapes, ["eager", "static"])
    assert_follows(params, shapes, factored_formula, 2)
    state = opt.state_dict()["state"]["4"]
    assert (state["rows"].shape, state["columns"].shape) == ([2, 2, 3, 1], [2, 2, 1, 257])


@pytest.mark.host_only
def test_a_column_adds_its_bands_in_order_on_any_number_of_threads():
    summed = ruled(lambda p, g, s, h: (p, {"c": total(g, axis=-2)}), c=Accumulator(per="column"))
    opt, _ = stepped(summed, [(1000, 700)])
    g = values([(1000, 700)], "float64")[0]
    expected = sum(sum(g[at : at + 64]) for at in range(0, 1000, 64))
    assert_same_bits(opt.state_dict()["state"]["0"]["c"].numpy()[0], expected)


def test_eight_bit_state_beside_factored_state_is_cut_by_rows_and_resumes():
    shapes, options = [(5, 300), (4, 256), (40, 9)], {"optim_bits": 8, "min_8bit_size": 1}
    wide, _ = stepped(Factored, shapes, ["eager"] * 2, "float32")
    opt, params = stepped(Factored, shapes, ["eager"] * 2, "float32", **options)
    state = opt.state_dict()["state"]
    assert [s["m.range"].shape if "m.range" in s else None for s in state.values()] == [
        [2, 5, 2],
        [2, 4],
        None,
    ]
    twins = copy.deepcopy(params)
    resumed = Factored(0.5, twins, **options)
    resumed.set_state_dict(opt.state_dict())
    for own, each in ((opt, params), (resumed, twins)):
        Stepper(own, each)("eager", values(shapes))
    assert_same_bits(everything(resumed), everything(opt))
    widened = Factored(0.5, copy.deepcopy(params))
    widened.set_state_dict(opt.state_dict())
    Stepper(wide, wide.param_groups[0]["params"])("eager", values(shapes))
    found, wanted = (everything(o)["state"]["0"]["m"] for o in (widened, wide))
    assert np.linalg.norm(found - wanted) < 0.1 * np.linalg.norm(wanted)


def gram_and_product(g, left, rate, factor):
    gram = dualopt.matmul(g, g, transpose_y=True)
    return gram, (rate * factor) * (left @ g), gram.sum([1, 2], keepdim=True)


def preconditioned(p, g, state, hyper):
    gram, moved, size = matrix(gram_and_product, g, state.left, hyper.lr, 0.25)
    left = 0.5 * state.left + gram
    left = matrix(lambda x: x.transpose([0, 2, 1]) / 2, left, every=2, otherwise=left)
    return p - moved / norm(g) + size * (fan_out() / fan_in()), {"left": left}


def preconditioned_formula(p, g, s):
    flat = g.reshape(len(g), -1)
    gram, old, s["t"] = flat @ flat.T, s.get("left", np.zeros((len(g), len(g)))), s.get("t", 0) + 1
    s["left"] = (0.5 * old + gram) / (1 if s["t"] % 2 else 2)
    fans = flat.shape[1] / len(g) if g.ndim == 2 else len(g) / flat.shape[1]
    return p - (0.125 * old @ flat).reshape(g.shape) / np.linalg.norm(g) + gram.sum() * fans


Preconditioned = ruled(preconditioned, left=Accumulator(shape=lambda rows, columns: (rows, rows)))


@pytest.mark.parametrize("room", [1, 2**20])
def test_matrix_functions_follow_numpy_in_stacks_of_any_height(monkeypatch, room):
    monkeypatch.setattr(stacks, "_ROOM_ON_CPU", room)
    monkeypatch.setattr(stacks, "_ROOM_ON_GPU", room)
    shapes = [(3, 5), (4, 4), (3, 5), (2, 3, 2, 2), (1, 3)]
    _, params = stepped(Preconditioned, shapes, ["eager", "static", "static", "static"])
    assert_follows(params, shapes, preconditioned_formula, 4)


def test_a_matrix_without_a_gradient_is_left_alone_and_keeps_its_own_turns():
    shapes = [(3, 5), (3, 5)]
    params = parameters(shapes, "float64")
    step = Stepper(Preconditioned(0.5, params), params)
    first, second = (values(shapes, "float64", seed) for seed in range(2))
    for gradients in (first, [second[0], None], [None, second[1]]):
        step("eager", gradients)
    assert_follows(params, shapes, preconditioned_formula, 2)


class Together(Optimizer):
    hyperparameters = {"keep": Number(0.5)}
    accumulators = {
        "d": Accumulator(per="optimizer", initial=1.0),
        "start": Accumulator(initial="parameter"),
    }

    def rule(self, p, g, state, hyper):
        size = overall(g * g)
        d = hyper.keep * state.d + overall(abs(p - state.start + g) / size)
        return p - hyper.lr * d * g, {"d": d}


def test_overall_sums_and_shared_state_span_late_missing_and_frozen_parameters():
    shapes = [(3,), (300,), (2, 2)]
    params, expected = parameters(shapes, "float64"), values(shapes, "float64", 1000)
    starts, d = [p.copy() for p in expected], 1.0
    groups = [{"params": params[:1]}, {"params": params[1:], "maximize": False}]
    opt = Together(0.5, groups)
    for at, chosen in enumerate([{1}, {0, 2}, {0, 1, 2}, {2}, {0, 1}]):
        for k, param in enumerate(params):
            param.stop_gradient = k == 1 and at in (1, 3)
        opt.set_state_dict(opt.state_dict())  # so that the plan leaves the frozen one out
        g = values(shapes, "float64", at)
        Stepper(opt, params)("eager", [x if k in chosen else None for k, x in enumerate(g)])
        size = sum((g[k] ** 2).sum() for k in chosen)
        d = 0.5 * d + sum(abs(expected[k] - starts[k] + g[k]).sum() for k in chosen) / size
        expected = [p - 0.5 * d * g[k] * (k in chosen) for k, p in enumerate(expected)]
    for param, wanted in zip(params, expected, strict=True):
        np.testing.assert_allclose(param.numpy(), wanted, rtol=0, atol=1e-13)


def test_groups_must_agree_on_the_numbers_of_the_state_that_they_share():
    a, b = parameters([(3,), (3,)])
    opt = Together(0.5, [{"params": [a]}, {"params": [b], "keep": 0.25}])
    with pytest.raises(ValueError, match=r"keep must be equal in all groups.* got \[0.5, 0.25\]"):
        opt.minimize((a * b).sum())


def test_a_report_reads_the_old_state_and_costs_no_pass():
    def rule(p, g, state, hyper):
        report("ratio", hyper.step * norm(state.m + g) / norm(p))
        return p - g, {"m": state.m + g}

    shapes = [(600,), (3, 2)]
    opt, _ = stepped(ruled(rule, m=Accumulator()), shapes, ["eager", "static"])
    start, first, second = (values(shapes, "float64", seed) for seed in (1000, 0, 1))
    for at, found in enumerate(opt.reported()["ratio"].values()):
        ratio = np.linalg.norm(first[at] + second[at]) / np.linalg.norm(start[at] - first[at])
        assert found.item() == pytest.approx(2 * ratio, rel=1e-13)
    assert opt.explain().count("    launch ") == 1
    assert set(opt.state_dict()["state"]["0"]) == {"step", "m"}


def test_a_shape_that_a_rule_cannot_take_is_named_before_anything_changes():
    def rule(p, g, state, hyper):
        require(ndim() == 2, "a matrix")
        return p - g, {}

    params = parameters([(2, 2), (3,)])
    opt = ruled(rule)(0.5, zip(["weight", "bias"], params, strict=True))
    with pytest.raises(ValueError, match=r"Own needs a matrix.*'bias'.*\[3\].*\"rule\": AdamW"):
        Stepper(opt, params)("eager", values([(2, 2), (3,)]))
    assert_same_bits([p.numpy() for p in params], values([(2, 2), (3,)], seed=1000))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda p, g, s, h: (g.T, {}), r"rules.matrix"),
        (lambda p, g, s, h: (g @ g, {}), r"rules.matrix"),
        (lambda p, g, s, h: (p, {"row": g}), r"'row' has the shape \[2, 1\].*\[2, 3\]"),
        (lambda p, g, s, h: (p + s.square, {}), r"\[2, [23]\] and \[2, [23]\] cannot be combined"),
        (lambda p, g, s, h: (p, {"one": total(g)}), "one number for all parameters"),
        (lambda p, g, s, h: (p, {"one": h.step}), "each parameter's own"),
        (lambda p, g, s, h: (matrix(lambda x: x[0], g), {}), r"\[count, rows, columns\]"),
        (lambda p, g, s, h: (matrix(lambda x: x + dualopt.rand([1]), g), {}), "must be pure"),
        (lambda p, g, s, h: (matrix(lambda x: x / x.sum(), g), {}), "across axis 0"),
        (lambda p, g, s, h: (matrix(abs, g, every=2), {}), "needs otherwise="),
        (lambda p, g, s, h: (p + (overall(g) if fan_out() == 3 else 0), {}), "in the same way"),
        (lambda p, g, s, h: (report("g", g), {}), "one number for the tensor"),
    ],
)
def test_a_misused_language_is_explained(rule, message):
    kind = ruled(
        rule,
        row=Accumulator(per="row"),
        square=Accumulator(shape=lambda rows, columns: (rows, rows)),
        **{"one": Accumulator(per="optimizer")} if "one" in str(rule.__code__.co_consts) else {},
    )
    with pytest.raises(TraceError, match=message):
        stepped(kind, [(2, 3), (2, 4)])


def test_a_group_with_its_own_rule_steps_as_that_rule_alone_would():
    shapes = [(4, 3), (5,), (4096,)]
    mixed, alone = parameters(shapes), parameters(shapes)
    groups = [
        {"params": mixed[:1]},
        {"params": mixed[1:2], "rule": optimizer.AdamW, "beta2": 0.5, "learning_rate": 0.5},
        {"params": mixed[2:], "rule": optimizer.Adam8bit},
    ]
    opt = optimizer.Lion(0.25, parameters=groups, weight_decay=0.125, maximize=True)
    own = {"weight_decay": 0.125, "maximize": True}
    others = [
        optimizer.Lion(0.25, parameters=alone[:1], **own),
        optimizer.AdamW(0.125, beta2=0.5, parameters=alone[1:2], **own),
        optimizer.Adam8bit([("2", alone[2])], 0.25, maximize=True),
    ]
    for at, mode in enumerate(["eager", "static", "eager"]):
        gradients = values(shapes, seed=at)
        Stepper(opt, mixed)(mode, gradients)
        for other, param, g in zip(others, alone, gradients, strict=True):
            Stepper(other, [param])("eager", [g])
        mixed, opt = copy.deepcopy((mixed, opt))
    assert_same_bits([p.numpy() for p in mixed], [p.numpy() for p in alone])
    assert (opt.param_groups[1]["rule"], opt.param_groups[1]["beta1"]) == (optimizer.AdamW, 0.9)
    groups = [{"params": alone[:1]}, {"params": alone[1:], "rule": optimizer.Lamb}]
    with pytest.raises(ValueError, match="'1' was saved by 'AdamW', but its rule is now 'Lamb'"):
        optimizer.Lion(parameters=groups).set_state_dict(opt.state_dict())


def test_a_function_keeps_the_loop_variable_of_its_call():
    def rule(p, g, state, hyper):
        def scaled(x):
            return x * factor

        for factor in (2.0, 3.0):
            g = matrix(lambda x: scaled(x) + factor, g)  # noqa: B023
        return g, {}

    _, params = stepped(ruled(rule), [(3, 4)])
    assert_follows(params, [(3, 4)], lambda p, g, state: (g * 2 + 2) * 3 + 3, 1)


def test_a_result_of_one_by_one_is_summed_once():
    def rule(p, g, state, hyper):
        gram = matrix(lambda x: x @ x.mT, g) * hyper.lr
        return p + total(gram) + norm(-gram) + mean(gram, axis=-1) + overall(gram), {}

    _, params = stepped(ruled(rule), [(1, 4)])
    assert_follows(params, [(1, 4)], lambda p, g, state: p + 2 * g @ g.T, 1)


def test_matrix_state_declared_by_a_lambda_is_pickled():
    opt, params = stepped(optimizer.SGD, [(3, 3)])
    opt.add_param_group({"params": (more := parameters([(2, 2)])), "rule": optimizer.SOAP})
    gradients = [None, *values([(2, 2)])]
    Stepper(opt, params + more)("eager", gradients)
    pairs = [(opt, params + more), pickle.loads(pickle.dumps((opt, params + more)))]
    for pair in pairs:
        Stepper(*pair)("eager", gradients)
    assert_same_bits(*(everything(own) for own, _ in pairs))


def test_an_accumulator_starts_as_the_weights_that_a_spec_did_not_have():
    kind = ruled(lambda p, g, state, hyper: (state.z - g, {}), z=Accumulator(initial="parameter"))
    opt = kind(0.5).init([dualopt.static.InputSpec([1])])
    params, state = opt.get_function()([[5.0]], [[1.0]], opt.state)
    assert params[0].item() == 4
    assert opt.get_function()(params, [[2.0]], state)[0][0].item() == 3


@pytest.mark.parametrize("shape", [(3, 100), (30, 10)])
def test_evaluation_weights_sum_low_bit_state_along_an_axis_that_the_rule_does_not(shape):
    class Centred(Optimizer):
        accumulators = {"m": Accumulator()}

        def rule(self, p, g, state, hyper):
            require(ndim() == 2, "a matrix")
            return p, {"m": where(g > 0, 2.0, 0.0)}

        def evaluation_weights(self, p, state, hyper):
            return state.m - mean(state.m, axis=-1)

    opt, params = stepped(Centred, [shape], optim_bits=8, min_8bit_size=0)
    m = 2.0 * (values([shape], "float64")[0] > 0)
    with opt.averaged():
        np.testing.assert_allclose(params[0].numpy(), m - m.mean(-1, keepdims=True), atol=1e-12)


@pytest.mark.parametrize("shape", [(3, 100), (30, 10)])
def test_low_bit_state_is_cut_anew_when_an_option_brings_a_sum_along_an_axis(shape):
    class Later(Optimizer):
        hyperparameters = {"centring": Number(0.0, optional=True)}
        accumulators = {"m": Accumulator()}

        def rule(self, p, g, state, hyper):
            if hyper.centring is None:
                return p, {"m": where(g > 0, 2.0, 0.0)}
            return state.m - hyper.centring * mean(state.m, axis=-1), {}

    opt, params = stepped(Later, [shape], optim_bits=8, min_8bit_size=0)
    opt.param_groups[0]["centring"] = 1.0
    Stepper(opt, params)("eager", values([shape], "float64"))
    m = 2.0 * (values([shape], "float64")[0] > 0)
    np.testing.assert_allclose(params[0].numpy(), m - m.mean(-1, keepdims=True), atol=1e-12)


def test_two_rules_of_one_name_have_their_own_overall_sums():
    first, second = (ruled(lambda p, g, state, hyper: (p + overall(g), {})) for _ in range(2))
    params = parameters([(2,), (3,)], "float64")
    opt = first(0.5, [{"params": params[:1]}, {"params": params[1:], "rule": second}])
    Stepper(opt, params)("eager", values([(2,), (3,)], "float64"))
    assert_follows(params, [(2,), (3,)], lambda p, g, state: p + g.sum(), 1)


def test_a_shared_accumulator_is_returned_for_all_parameters_or_none():
    def rule(p, g, state, hyper):
        return p + state.n, {"n": state.n + 1} if ndim() == 2 else {}

    with pytest.raises(TraceError, match="must return the same accumulators"):
        stepped(ruled(rule, n=Accumulator(per="optimizer")), [(2,), (2, 2)])


def test_the_average_is_swapped_in_under_accumulation_and_a_global_clip():
    clip, weight = dualopt.nn.ClipGradByGlobalNorm(9.0), dualopt.Parameter([1.0])
    opt = optimizer.SGD(0.25, [weight], grad_clip=clip, accumulate_steps=2, ema_decay=0.5)
    for _ in range(4):
        opt.minimize(weight.sum())
        opt.clear_grad()
    with opt.averaged():
        assert weight.item() == 0.625
    assert (weight.item(), opt.grad_norm().item()) == (0.5, 1.0)
