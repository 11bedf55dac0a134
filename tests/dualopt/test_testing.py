"""`assert_modes_agree` passes a sound model, and says where an unsound one first differs."""

import itertools

import numpy as np
import pytest

import dualopt
from dualopt import amp, nn, optimizer, static
from dualopt.testing import assert_modes_agree

BATCHES = [np.random.default_rng(n).standard_normal((n, 3), np.float32) for n in (4, 4, 5, 2)]


class Net(nn.Layer):
    """Counts its calls in Python, which a program does not run again."""

    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(3, 2), 0
        self.register_buffer("seen", dualopt.zeros([]), persistable=False)

    def forward(self, x):
        self.calls += 1
        return (self.linear(x) ** 2).mean()


def build():
    model = Net()
    return model, optimizer.Adam(0.1, parameters=model.named_parameters())


def noisy(model, x):
    return model(x + dualopt.randn([3]))


def test_a_sound_model_trains_alike_in_both_modes_on_batches_of_any_size():
    seen = []
    assert_modes_agree(
        build, noisy, iter(BATCHES), after_step=lambda m, _: seen.append(m.linear.bias.tolist())
    )
    assert seen[::2] == seen[1::2]
    assert len({tuple(bias) for bias in seen}) == len(BATCHES)


def test_a_python_counter_is_caught_at_the_step_where_it_first_matters():
    with pytest.raises(AssertionError, match="first differ at step 3") as caught:
        assert_modes_agree(build, lambda m, x: m(x) * (2.0 if m.calls > 2 else 1.0), BATCHES)
    for name in ("loss: eager", "parameter linear.weight: 6 of 6 values, first at [0, 0]"):
        assert name in str(caught.value)


def test_a_buffer_that_differs_only_in_the_sign_of_zero_is_named_alone():
    def loss_fn(model, x):
        dualopt.assign(dualopt.to_tensor(-0.0 if model.calls else 0.0), model.seen)
        return model(x)

    with pytest.raises(
        AssertionError, match=r"step 2, in:\n  buffer seen: eager -0.0, static 0.0$"
    ):
        assert_modes_agree(build, loss_fn, BATCHES)


def test_optimizer_state_is_compared_where_the_parameters_agree():
    betas = iter([0.5, 0.25])

    def resting():
        model = Net()
        return model, optimizer.Adam(0.0, next(betas), parameters=model.named_parameters())

    with pytest.raises(AssertionError, match=r"in:\n  optimizer state/linear.weight/moment1"):
        assert_modes_agree(resting, noisy, BATCHES)


def test_any_nan_equals_any_nan():
    def loss_fn(model, x):
        dualopt.assign(dualopt.to_tensor(-np.nan if model.calls else np.nan), model.seen)
        return model(x)

    seen = []
    assert_modes_agree(build, loss_fn, BATCHES, after_step=lambda m, _: seen.append(m.seen.item()))
    assert np.isnan(seen).tolist() == [True] * 8


def test_a_scaler_is_stepped_and_compared():
    periods = iter([2, 3])

    def scaled():
        return *build(), amp.GradScaler(incr_every_n_steps=next(periods))

    with pytest.raises(AssertionError, match=r"step 2, in:\n  scaler scale: eager 131072.0"):
        assert_modes_agree(scaled, noisy, BATCHES)


@pytest.mark.parametrize("fails", [False, True])
def test_the_callers_mode_program_and_random_state_stay(fails):
    dualopt.rand([1])
    before, main = dualopt.get_rng_state(), static.Program()
    with static.program_guard(main):
        if fails:
            with pytest.raises(AssertionError, match="step 2"):
                assert_modes_agree(build, lambda m, x: noisy(m, x) * m.calls, BATCHES, seed=7)
        else:
            assert_modes_agree(build, noisy, BATCHES, seed=7)
        assert not dualopt.in_dynamic_mode()
    assert (dualopt.get_rng_state(), len(main)) == (before, 0)


def test_a_build_that_does_not_repeat_is_not_blamed_on_the_modes():
    values = itertools.count()

    def drifting():
        model, opt = build()
        model.seen.set_value(float(next(values)))
        return model, opt

    with pytest.raises(AssertionError, match="two calls of build differ before any step"):
        assert_modes_agree(drifting, noisy, BATCHES)


def test_misuse_is_refused():
    built = build()
    with pytest.raises(ValueError, match="a new model at each call"):
        assert_modes_agree(lambda: built, noisy, BATCHES)
    with pytest.raises(TypeError, match=r"must return \(model, optimizer\)"):
        assert_modes_agree(Net, noisy, BATCHES)
    with pytest.raises(TypeError, match="loss_fn must return a tensor"):
        assert_modes_agree(build, lambda model, x: None, BATCHES)
    with pytest.raises(ValueError, match="batches is empty"):
        assert_modes_agree(build, noisy, [])
    with pytest.raises(ValueError, match="batch 2 holds .*rank 1"):
        assert_modes_agree(build, noisy, [BATCHES[0], BATCHES[0][0]])
