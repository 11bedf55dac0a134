"""The options around any rule: percentile clipping, stochastic rounding and `maximize`."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dualopt
from dualopt import amp, nn, optimizer
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.catalog import both_modes, every_optimizer
from tests.dualopt.optimizer.runs import Stepper, everything, parameters, values


@both_modes
@pytest.mark.in_turns("clip")
@pytest.mark.parametrize("clip", [None, 30.0])
@pytest.mark.parametrize("percent", [0, 37, 99])
def test_a_gradient_is_scaled_to_the_percentile_that_a_sort_gives(percent, clip, mode):
    params = [dualopt.Parameter(np.zeros(2)) for _ in range(2)]
    by_norm = clip and nn.ClipGradByGlobalNorm(clip)
    opt = optimizer.SGD(1.0, params, grad_clip=by_norm, percentile_clipping=percent)
    step = Stepper(opt, params, amp.GradScaler(init_loss_scaling=4.0))
    random, seen, expected = np.random.default_rng(0), [[], []], np.zeros((2, 2))
    for at in range(260):
        grads = [np.array([3.0, 4.0]) * random.integers(1, 9) for _ in range(1 + (at % 7 != 3))]
        if at % 31 == 5:  # the scaler skips this step, so it enters no window
            grads[0][0] = np.inf
        else:
            shrink = min(1, (clip or np.inf) / np.linalg.norm(grads))
            for k, g in enumerate(grads):
                seen[k].append(norm := np.linalg.norm(g) * shrink)
                window = np.sort(seen[k][-100:])
                expected[k] -= g * shrink * min(1, window[percent * len(window) // 100] / norm)
        step(mode, grads)
        assert_allclose([p.numpy() for p in params], expected, rtol=1e-12)


def rounded_run(seed, steps=64):
    """Return two parameters after steps that are each 1/16 of bfloat16's spacing."""
    dualopt.seed(seed)
    ones = np.ones(8192, dualopt.bfloat16)
    params = [dualopt.Parameter(ones.copy()) for _ in range(2)]
    step = Stepper(optimizer.SGD(2.0**-11, params, stochastic_rounding=True), params)
    with warnings.catch_warnings(action="error"):
        for _ in range(steps):
            step("eager", [-ones, -ones])
    return np.array([p.numpy() for p in params], np.float64)


def test_stochastic_rounding_is_unbiased_independent_between_steps_and_silent():
    ups = (rounded_run(0) - 1) * 2**7
    variance = 64 * (1 / 16) * (15 / 16)
    assert abs(ups.mean() - 4) < 4 * np.sqrt(variance / ups.size)
    assert ups.var() == pytest.approx(variance, rel=0.05)


def test_stochastic_rounding_repeats_from_the_seed_and_differs_between_seeds_and_parameters():
    first = rounded_run(1)
    assert_same_bits(rounded_run(1), first)
    for other in (first[1], rounded_run(2)[0]):
        assert abs(np.corrcoef(first[0], other)[0, 1]) < 0.05


def test_stochastic_rounding_keeps_what_bfloat16_holds_exactly():
    start = np.array([0, -1.5, np.inf, -np.inf, np.nan] * 200, dualopt.bfloat16)
    p = dualopt.Parameter(start.copy())
    p.grad = dualopt.zeros_like(p)
    optimizer.SGD(1.0, [p], stochastic_rounding=True).step()
    np.testing.assert_array_equal(p.numpy().astype(np.float32), start.astype(np.float32))


def test_stochastic_rounding_refuses_float16():
    params = parameters(dtype="float16")
    with pytest.raises(ValueError, match="is for bfloat16"):
        Stepper(optimizer.SGD(1.0, params, stochastic_rounding=True), params)(
            "eager", values(dtype="float16")
        )


@every_optimizer
def test_maximize_descends_the_negated_gradient_and_still_decays(case):
    results, decay = [], {"weight_decay": 0.125} if case.takes_regularizer else {}
    for sign in (1, -1):
        params = parameters()
        opt = case.make(params, maximize=sign < 0, **decay)
        for at in range(3):
            Stepper(opt, params)("eager", [np.asarray(sign * g) for g in values(seed=at)])
        results.append(everything(opt))
    assert_same_bits(*results)
