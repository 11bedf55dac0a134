"""`interpreted()`: a rule sees real values, and the step leaves the kernel's bits or nothing."""

import gc
import weakref

import numpy as np
import pytest

import dualopt
from dualopt import nn, optimizer
from dualopt.optimizer import Accumulator
from dualopt.optimizer.rules import (
    TraceError,
    interpreted,
    isfinite,
    matrix,
    mean,
    norm,
    overall,
    parameter_name,
    report,
    sqrt,
    total,
)
from dualopt.optimizer.state.placement import Placement
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.catalog import ADAMW, both_modes
from tests.dualopt.optimizer.runs import SETUPS, Stepper, everything, parameters, run, values
from tests.dualopt.optimizer.test_shaped_rules import Factored, Preconditioned, Together, ruled

SHAPES = [(2, 3), (300,)]
STAND_INS = "each value reads as 1"


def stepper(kind, shapes=SHAPES, dtype="float32", scaler=None, **options):
    params = parameters(shapes, dtype)
    return Stepper(kind(0.5, params, **options), params, scaler)


def watching(seen, look):
    """Return momentum that appends what `look` makes of its values to `seen`."""

    def rule(p, g, state, hyper):
        m = 0.5 * state.m + g
        if name := parameter_name():
            seen.append((name, look(p=p, g=g, m=m, old=state.m, hyper=hyper)))
        return p - hyper.lr * m, {"m": m}

    return ruled(rule, m=Accumulator())


@both_modes
def test_a_rule_sees_each_updated_parameter_even_in_a_program_that_has_been_joined(mode):
    seen = []
    step = stepper(watching(seen, lambda m, **_: m.numpy()))
    for _ in range(4):
        step(mode, values(SHAPES))
    assert not seen
    for gradients in (values(SHAPES, seed=1), values(SHAPES, seed=2), [None, values(SHAPES)[1]]):
        with interpreted():
            step(mode, gradients)
        state = everything(step.opt)["state"]
        assert_same_bits(seen, [(k, state[k]["m"]) for k in state if gradients[int(k)] is not None])
        seen.clear()
    step(mode, values(SHAPES))
    assert not seen


@pytest.mark.not_emulated
def test_values_work_with_print_python_and_numpy():
    def look(g, hyper, **_):
        texts = [str(g), f"{norm(g):.2f}", f"{g:.1f}", repr(hyper.lr), str(g > 3)]
        numbers = [float(norm(g)), int(hyper.step), "ab"[hyper.step], bool(norm(g) > 10)]
        arrays = [np.max(g), np.isnan(g).any(), np.stack([g, g]).shape, np.asarray(g).tolist()]
        with pytest.raises(TraceError, match=r"shape \[2\] is not one number"):
            float(g)
        return texts, numbers, arrays, g

    seen = []
    with interpreted():
        stepper(watching(seen, look), [(2,)])("eager", [np.float32([3, 4])])
    texts, numbers, arrays, kept = seen[0][1]
    assert texts == ["[3. 4.]", "5.00", "[3.0 4.0]", "0.5", "[False  True]"]
    assert (numbers, arrays) == ([5.0, 1, "b", False], [4, False, (2, 2), [3, 4]])
    with pytest.raises(TraceError, match="only during the call"):
        kept.numpy()


@pytest.mark.not_emulated
@pytest.mark.parametrize("setup", list(SETUPS)[-2:])
def test_each_format_leaves_the_kernels_bits(setup):
    modes = ["eager", "static"] * 3
    with interpreted():
        found = run(ADAMW, setup, modes)
    assert_same_bits(found, run(ADAMW, setup, modes))


@pytest.mark.not_emulated
@pytest.mark.parametrize("kind", [Factored, Preconditioned, Together])
def test_each_part_of_the_language_shows_and_leaves_the_kernels_bits(kind):
    seen = []

    class Shown(kind):
        def rule(self, *arguments):
            new, changed = super().rule(*arguments)
            if parameter_name():
                seen.append((new.numpy(), {name: x.numpy() for name, x in changed.items()}))
            return new, changed

    shapes = [(3, 5), (3, 5), (2, 3, 2)]
    plain, shown = stepper(kind, shapes), stepper(Shown, shapes)
    for at in range(2):
        plain("eager", values(shapes, seed=at))
        with interpreted():
            shown("eager", values(shapes, seed=at))
        assert_same_bits(everything(shown.opt), wanted := everything(plain.opt))
        found = zip(seen[-3:], wanted["parameters"], wanted["state"].values(), strict=True)
        for (new, changed), p, state in found:
            assert_same_bits(new, p)
            assert_same_bits(changed, {name: state[name] for name in changed})


@pytest.mark.not_emulated
def test_eight_bit_state_can_be_summed_along_an_axis_that_the_kernel_does_not_use():
    seen, shapes = [], [(5, 100)]
    kind = watching(seen, lambda old, m, **_: (old.numpy(), total(old, axis=-1).numpy(), m.numpy()))
    step = stepper(kind, shapes, optim_bits=8, min_8bit_size=1)
    with interpreted():
        for _ in range(2):
            step("eager", values(shapes))
    (_, (_, _, first)), (_, (old, sums, _)) = seen
    assert 0 < np.linalg.norm(old - first) < 0.05 * np.linalg.norm(first)
    np.testing.assert_allclose(sums, old.sum(-1, np.float64, keepdims=True), rtol=1e-13)


@pytest.mark.not_emulated
def test_the_rule_sees_the_unscaled_clipped_mean_and_only_on_calls_that_update():
    seen, scaler = [], dualopt.amp.GradScaler(init_loss_scaling=8.0)
    options = {"accumulate_steps": 2, "grad_clip": nn.ClipGradByGlobalNorm(2.5)}
    step = stepper(watching(seen, lambda g, **_: g.numpy()), [(2,)], scaler=scaler, **options)
    with interpreted():
        for gradient in ([1, np.inf], [1, 1], [2, 8]):
            step("eager", [np.float32(gradient)])
        assert not seen
        step("eager", [np.float32([4, 0])])
    np.testing.assert_allclose([g for _, g in seen], [[1.5, 2]], rtol=1e-6)


@pytest.mark.not_emulated
def test_an_error_in_the_rule_changes_nothing_not_even_the_gates_counts():
    def look(g, **_):
        if norm(g) > 100:
            raise OverflowError

    options = {"accumulate_steps": 2, "percentile_clipping": 50}
    failed, plain = (stepper(watching([], look), **options) for _ in range(2))
    for step in (failed, plain):
        step("eager", values(SHAPES))
    with interpreted(), pytest.raises(OverflowError):
        failed("eager", [values(SHAPES)[0], 1000 * values(SHAPES)[1]])
    failed.opt.clear_grad()
    assert_same_bits(everything(failed.opt), everything(plain.opt))
    for step in (failed, plain):
        step("eager", values(SHAPES, seed=1))
    assert_same_bits(everything(failed.opt), everything(plain.opt))


@pytest.mark.not_emulated
@pytest.mark.parametrize("bits", [8, 32])
@both_modes
def test_a_negative_value_for_a_nonnegative_accumulator_stops_the_step(bits, mode):
    kind = ruled(lambda p, g, s, h: (p - g, {"v": g}), v=Accumulator(nonnegative=True))
    clip = nn.ClipGradByGlobalNorm(10.0)
    step = stepper(kind, [(2,), (2,)], optim_bits=bits, min_8bit_size=1, grad_clip=clip)
    with interpreted():
        step(mode, [np.float32([1, 2]), np.float32([-0.0, 2])])
        before = everything(step.opt)
        with pytest.raises(ValueError, match=r"'v' .* parameter '1' .* -0.25 at \[1\] \(1 of 2"):
            step(mode, [np.float32([1, 2]), np.float32([1, -0.25])])
    assert_same_bits(everything(step.opt), before)
    assert float(step.opt.grad_norm()) == 3


@pytest.mark.not_emulated
def test_unguarded_reads_warn_of_the_run_that_builds_the_kernel_and_fail_outside():
    seen, reading = [], [True]

    def rule(p, g, state, hyper):
        if reading:
            assert isfinite(norm(g)) and not norm(g) > 10
            seen.append((float(norm(g)), np.asarray(g)[1]))
        return p - g, {}

    step, gradients = stepper(ruled(rule), [(2,)]), [np.float32([3, 4])]
    with interpreted():
        with pytest.warns(UserWarning, match=STAND_INS):
            step("eager", gradients)
        step("eager", gradients)
    assert seen == [(1, 1), (5, 4), (5, 4)]
    before = everything(step.opt)
    with pytest.raises(TraceError, match="no truth value"):
        step("eager", gradients)
    assert_same_bits(everything(step.opt), before)
    reading.clear()
    step.opt.clear_grad()
    step("eager", gradients)
    assert_same_bits(step.params[0].numpy(), before["parameters"][0] - gradients[0])


def doubled(x):
    return x * (3 if parameter_name() else 2)


STEERED = {
    "if": lambda g: g / 2 if norm(g) > 2 else g,
    "float": lambda g: g / float(norm(g)),
    "numpy": lambda g: g / np.sqrt(mean(g * g)),
    "name": lambda g: -g if parameter_name() == "0" else g,
    "overall": lambda g: g * (float(overall(g)) if parameter_name() else 1),
    "report": lambda g: report("norm", float(norm(g))) or g,
    "argument": lambda g: matrix(abs, sqrt(g) if parameter_name() else g),
    "function": lambda g: matrix(doubled, g),
}


@pytest.mark.not_emulated
@pytest.mark.filterwarnings(f"ignore:.*{STAND_INS}")
@pytest.mark.parametrize("how", STEERED)
def test_a_result_that_python_has_steered_is_an_error(how):
    step = stepper(ruled(lambda p, g, s, h: (p - STEERED[how](g), {})), [(1, 2)])
    before = step.params[0].numpy()
    with interpreted(), pytest.raises(TraceError, match="parameter '0'.* than in its kernel"):
        step("eager", [np.float32([[3, 4]])])
    assert_same_bits(step.params[0].numpy(), before)


@both_modes
def test_a_matrix_function_sees_real_tensors_on_the_steps_on_which_it_runs(mode):
    seen = []

    def halved(x):
        if name := parameter_name():
            seen.append((name, x.numpy()))
        return (x / 2).astype("bfloat16")

    kind = ruled(lambda p, g, s, h: (p - matrix(halved, g, every=2, otherwise=g), {}))
    step = stepper(kind, shapes := [(2, 3), (2, 3)])
    with interpreted():
        for at in range(3):
            step(mode, values(shapes, seed=at))
    assert_same_bits(seen, [(str(k), g[None]) for k, g in enumerate(values(shapes, seed=1))])


@pytest.mark.not_emulated
def test_state_that_the_kernel_never_uses_has_no_values():
    def rule(p, g, state, hyper):
        if parameter_name():
            print(state.idle)
        return p - g, {}

    with interpreted(), pytest.raises(TraceError, match="'idle' has no values"):
        stepper(ruled(rule, idle=Accumulator()))("eager", values(SHAPES))


@pytest.mark.not_emulated
def test_the_trace_that_is_kept_for_the_interpreter_keeps_no_optimizer_alive():
    class Own(optimizer.Optimizer):
        def rule(self, p, g, state, hyper):
            return p - matrix(lambda x: x * len(self.accumulators), g), {}

    step = stepper(Own, [(2, 3)])
    step("eager", values([(2, 3)]))
    alive = weakref.ref(step.opt)
    del step
    gc.collect()
    assert alive() is None


@pytest.mark.not_emulated
def test_a_step_that_others_take_part_in_is_refused_before_any_exchange():
    exchanges, step = [], stepper(optimizer.SGD, grad_clip=nn.ClipGradByGlobalNorm(1.0))
    custody, placement = step.opt._custody, Placement(norms=lambda *_: lambda: exchanges.append(1))
    custody.hand_over(custody.engine.sibling(placement), None)
    with interpreted(), pytest.raises(ValueError, match="in one process and on one device"):
        step("eager", values(SHAPES))
    assert not exchanges
