"""A user's subclass gets all that a built-in optimizer gets, and clear errors for its mistakes."""

import math
import operator

import numpy as np
import pytest

import dualopt
from dualopt import amp, nn
from dualopt.optimizer import Accumulator, Choice, Number, Optimizer, rules
from dualopt.optimizer.rules import TraceError
from tests.bits import assert_same_bits

START, *GRADIENTS = np.random.default_rng(0).standard_normal((7, 300), np.float32)
RATE = 0.125


class Own(Optimizer):
    """Uses each kind of hyperparameter, accumulator and function."""

    hyperparameters = {
        "beta": Number(0.75, at_least=0, below=1),
        "delay": Choice(2, at_least=1),
        "smooth": Choice(False),
    }
    accumulators = {
        "level": Accumulator(initial=1.0, scalar=True),
        "past": Accumulator(history="delay"),
        "velocity": Accumulator(),
    }

    def rule(self, p, g, state, hyper):
        new = {"level": hyper.beta * state.level + rules.norm(g), "past": g}
        d = (g + state.past - rules.mean(g)) * rules.exp(-abs(p)) + rules.log(1 + g**2) ** 1.5
        if hyper.smooth:
            d = new["velocity"] = hyper.beta * state.velocity + d
        return p - hyper.lr * d / new["level"] / (1 - hyper.beta**hyper.step), new


def formula(gradients, start=START, lr=RATE, beta=0.75, delay=2, smooth=False, seen=None):
    p, level, past, velocity = start.astype("float64"), 1.0, [0] * delay, 0
    for t, given in enumerate(gradients, 1):
        g = given.astype("float64") if seen is None else seen(p, given.astype("float64"))
        level = beta * level + np.linalg.norm(g)
        d = (g + past.pop(0) - g.mean()) * np.exp(-abs(p)) + np.log(1 + g**2) ** 1.5
        past.append(g)
        if smooth:
            d = velocity = beta * velocity + d
        p = p - lr * d / level / (1 - beta**t)
    return p


def parameter(dtype="float32"):
    return dualopt.Parameter(dualopt.to_tensor(START, dtype))


def train(opt, parameters, gradients=GRADIENTS):
    for g in gradients:
        for p in parameters:
            p.grad = dualopt.to_tensor(g, p.dtype)
        opt.step()


def assert_close(tensor, expected):
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=0, atol=5e-6)


@pytest.mark.parametrize("options", [{}, {"smooth": True}, {"beta": 0.5, "delay": 3}])
def test_it_follows_its_formula_and_stores_only_what_it_touches(options):
    opt = Own(RATE, [("w", w := parameter())], **options)
    train(opt, [w])
    assert_close(w, formula(GRADIENTS, **options))
    state = opt.state_dict()["state"]["w"]
    assert ("velocity" in state) == ("smooth" in options)
    assert (state["level"].shape, state["past"].shape) == ([], [options.get("delay", 2), 300])


@pytest.mark.parametrize(
    ("clip", "clipped"),
    [
        (nn.ClipGradByValue(0.5), lambda g: g.clip(-0.5, 0.5)),
        (nn.ClipGradByNorm(2.0), lambda g: 2 * g / np.linalg.norm(g)),
        (nn.ClipGradByGlobalNorm(2.0), lambda g: 2 * g / np.linalg.norm([g, g])),
    ],
)
def test_its_gradient_is_clipped_and_then_decayed(clip, clipped):
    both = [parameter(), parameter()]
    train(Own(RATE, both, weight_decay=0.25, grad_clip=clip), both)
    assert_close(both[1], formula(GRADIENTS, seen=lambda p, g: clipped(g) + 0.25 * p))


def test_a_group_sets_its_rate_numbers_and_choices():
    a, b = parameter(), parameter()
    options = {"beta": 0.5, "smooth": True}
    train(Own(RATE, [{"params": [a]}, {"params": [b], "learning_rate": 0.5, **options}]), [a, b])
    assert_close(a, formula(GRADIENTS))
    assert_close(b, formula(GRADIENTS, lr=RATE / 2, **options))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_it_works_on_a_float32_master(dtype):
    opt = Own(RATE, [("w", w := parameter(dtype))], multi_precision=True)
    train(opt, [w])
    start, *rounded = (dualopt.to_tensor(x, dtype).numpy() for x in (START, *GRADIENTS))
    master = opt.state_dict()["state"]["w"]["master"]
    assert_close(master, formula(rounded, start))
    assert_same_bits(w.numpy(), master.astype(dtype).numpy())


def test_it_accumulates_gradients():
    train(Own(RATE, [w := parameter()], accumulate_steps=2), [w])
    assert_close(w, formula(np.reshape(GRADIENTS, (3, 2, -1)).mean(axis=1)))


def test_a_scaler_unscales_for_it_and_skips_an_overflow_whole():
    opt, scaler = Own(RATE, [w := parameter()]), amp.GradScaler()
    for g in (*GRADIENTS[:3], START * np.inf, *GRADIENTS[3:]):
        scaler.minimize(opt, scaler.scale((w * dualopt.to_tensor(g)).sum()))
        opt.clear_grad()
    assert scaler.get_scale() == 2.0**15
    assert_close(w, formula(GRADIENTS))


def test_it_resumes_from_a_state_dict_on_the_same_bits():
    first = Own(RATE, [a := parameter()], smooth=True)
    train(first, [a], GRADIENTS[:3])
    second = Own(RATE, [b := dualopt.Parameter(a.numpy())], smooth=True)
    second.set_state_dict(first.state_dict())
    train(first, [a], GRADIENTS[3:])
    train(second, [b], GRADIENTS[3:])
    assert_same_bits(b.numpy(), a.numpy())


def test_both_modes_agree_with_everything_on():
    def build():
        model = nn.Linear(30, 4)
        clip = nn.ClipGradByGlobalNorm(0.5)
        opt = Own(RATE, model.parameters(), 0.01, clip, smooth=True, accumulate_steps=2)
        return *amp.decorate(model, opt, "O2"), amp.GradScaler(init_loss_scaling=2.0**10)

    def loss_fn(model, x):
        with amp.auto_cast(level="O2"):
            return (model(x) ** 2).mean()

    weights = []
    dualopt.testing.assert_modes_agree(
        build,
        loss_fn,
        [g.reshape(10, 30) for g in GRADIENTS],
        after_step=lambda model, _: weights.append(model.weight.numpy().tobytes()),
    )
    assert len(set(weights)) == 4


def test_its_pure_function_gives_the_bits_of_its_steps():
    opt = Own(RATE, smooth=True).init(params := [dualopt.to_tensor(START)])
    state = opt.state
    for g in GRADIENTS:
        params, state = opt.get_function()(params, [g], state)
    train(Own(RATE, [w := parameter()], smooth=True), [w])
    assert_same_bits(params[0].numpy(), w.numpy())


@pytest.mark.parametrize(("target", "mark"), [("cuda", "__global__"), ("llvm", "define")])
def test_its_kernels_are_rendered_for_each_target(target, mark):
    sources = Own(RATE, [parameter()]).kernel_sources(target)
    assert sources
    assert all(mark in text for text in sources.values())


def failure_of(body, error, match):
    """Step with `body` as the rule, check that nothing changed, and return what was raised."""

    class Faulty(Optimizer):
        accumulators = {"m": Accumulator(), "level": Accumulator(scalar=True)}

        def rule(self, p, g, state, hyper):
            return body(p, g, state, hyper)

    opt = Faulty(RATE, [w := parameter()])
    for _ in range(2):
        with pytest.raises(error, match=match) as caught:
            train(opt, [w])
    assert_same_bits(w.numpy(), START)
    assert not any(opt.state_dict()["state"].values())
    return caught


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        (lambda p, g, s, h: p if g > 0 else -p, r"Use where\("),
        (lambda p, g, s, h: p if h.step > 1 else -p, r"Use where\("),
        (lambda p, g, s, h: max(g, 0), "maximum"),
        (lambda p, g, s, h: math.sqrt(g), "`math`.*optimizer.rules"),
        (lambda p, g, s, h: math.exp(h.lr), "`math`.*optimizer.rules"),
        (lambda p, g, s, h: np.sqrt(g), "numpy.sqrt.*optimizer.rules"),
        (lambda p, g, s, h: np.linalg.norm(g), "NumPy.*optimizer.rules"),
        (lambda p, g, s, h: g * dualopt.ones([1]), "as a hyperparameter"),
        (lambda p, g, s, h: setattr(s, "m", g), "return .*do not assign"),
    ],
)
def test_needing_a_traced_number_raises_at_the_users_line_with_advice(body, advice):
    caught = failure_of(body, TraceError, advice)
    ours = [entry for entry in caught.traceback if str(entry.path) == __file__]
    assert ours[-1].lineno + 1 == body.__code__.co_firstlineno


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda p, g, s, h: p - g, TraceError, "Faulty.rule must return the new parameter and"),
        (lambda p, g, s, h: (p, [g]), TraceError, "a dict of the new accumulators"),
        (lambda p, g, s, h: (None, {}), TraceError, "Faulty.rule returned None for the parameter"),
        (lambda p, g, s, h: (p, {"m": "g"}), TraceError, "returned 'g' for the accumulator 'm'"),
        (lambda p, g, s, h: (p, {"v": g}), TraceError, "returned 'v', but `accumulators` declares"),
        (lambda p, g, s, h: (p, {"level": g}), TraceError, "total, mean or norm"),
        (lambda p, g, s, h: s.v, AttributeError, "'v' is not declared in `accumulators`"),
        (lambda p, g, s, h: h.beta, AttributeError, "'beta' is not declared in `hyperparameters`"),
    ],
)
def test_a_bad_return_or_name_is_explained(body, error, message):
    assert failure_of(body, error, message).type is error


@pytest.mark.parametrize(
    ("body", "error", "advice"),
    [
        (lambda self, g, state: g.sqrt(), AttributeError, r"such as sqrt\(g\)"),
        (lambda self, g, state: g / g.shape[0], AttributeError, r"shape\(\)"),
        (lambda self, g, state: self.beta * g, AttributeError, "as hyper.beta"),
        (lambda self, g, state: self.m, AttributeError, "as state.m"),
        (lambda self, g, state: self.other, AttributeError, "'other'$"),
        (lambda self, g, state: dualopt.sqrt(g), TraceError, "nor can tensor ops"),
        (lambda self, g, state: operator.setitem(state, "m", g), TraceError, "do not assign it"),
    ],
)
def test_a_habit_from_torch_optim_gets_advice(body, error, advice):
    class Ported(Optimizer):
        hyperparameters = {"beta": Number(0.9)}
        accumulators = {"m": Accumulator()}

        def rule(self, p, g, state, hyper):
            return p - body(self, g, state), {}

    w = parameter()
    with pytest.raises(error, match=advice):
        train(Ported(RATE, [w]), [w])


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"hyperparameters": {"beta": 0.9}}, "'beta' must be a Number or a Choice"),
        ({"hyperparameters": {"lr": Number(1.0)}}, "'lr' must be .* other than"),
        ({"hyperparameters": ["beta"]}, "hyperparameters must be a dict"),
        ({"accumulators": ("m", "v")}, "accumulators must be a dict"),
        ({"accumulators": {"m": Accumulator}}, "'m' must be an Accumulator"),
        ({"accumulators": {"master": Accumulator()}}, "not named"),
        ({"accumulators": {"m": Accumulator(initial="eta")}}, "must start from a number or"),
        ({"accumulators": {"m": Accumulator(initial=None)}}, "must start from a number or"),
        ({"accumulators": {"m": Accumulator(history="n")}}, "must name a Choice"),
        ({"accumulators": {"m": Accumulator(history=4)}}, "must name a Choice"),
    ],
)
def test_a_bad_declaration_is_refused_when_the_optimizer_is_made(declared, message):
    with pytest.raises(TypeError, match=message):
        type("Declared", (Optimizer,), declared)(RATE, [parameter()])


def test_options_are_checked_against_the_declarations():
    with pytest.raises(ValueError, match=r"beta must be in \[0, 1\), got 1.5"):
        Own(RATE, [parameter()], beta=1.5)
    with pytest.raises(TypeError, match="smooth must be of type bool"):
        Own(RATE, [parameter()], smooth=1)
    with pytest.raises((TypeError, ValueError), match="betta"):
        Own(RATE, [parameter()], betta=0.5)
