"""What is particular to AdEMAMix, Adafactor, schedule-free AdamW and Prodigy."""

import math
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dualopt import optimizer
from tests.bits import assert_same_bits
from tests.dualopt.optimizer.runs import Stepper, everything, parameters, values

KINDS = [optimizer.AdEMAMix, optimizer.Adafactor, optimizer.ScheduleFreeAdamW, optimizer.Prodigy]


@pytest.mark.parametrize(
    ("kind", "narrow"),
    [
        (optimizer.AdEMAMix, {"moment1"}),
        (optimizer.ScheduleFreeAdamW, {"moment2"}),
        (optimizer.Prodigy, {"moment1", "moment2"}),
    ],
)
@pytest.mark.not_emulated
def test_long_averages_and_copies_of_the_weights_never_take_8_bits(kind, narrow):
    params = parameters([(4096,)])
    Stepper(opt := kind(parameters=params, optim_bits=8), params)("eager", values([(4096,)]))
    state = everything(opt)["state"]["0"]
    assert {name for name, array in state.items() if array.dtype == np.uint8} == narrow


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.not_emulated
def test_zero_gradients_at_the_start_move_nothing_and_leave_finite_state(kind):
    params = parameters(shapes := [(3, 5), (0, 3), (4,)])
    step = Stepper(opt := kind(parameters=params), params)
    step("eager", [np.zeros(shape, np.float32) for shape in shapes])
    assert_same_bits(params, parameters(shapes))
    step("eager", values(shapes))
    for p, state in zip(params, everything(opt)["state"].values(), strict=True):
        assert all(np.isfinite(array).all() for array in (p.numpy(), *state.values()))


@pytest.mark.not_emulated
def test_adafactor_scales_a_tiny_row_like_the_others():
    (p,), rows = parameters([(3, 5)]), np.float32([[1e4], [1], [1e-17]])
    start, opt = p.numpy().copy(), optimizer.Adafactor(0.5, epsilon=(1e-30, 8), parameters=[p])
    Stepper(opt, [p])("eager", [rows * np.ones(5, np.float32)])
    assert_allclose(start - p.numpy(), 4, rtol=1e-5)


@pytest.mark.host_only
def test_adafactor_allocates_nothing_near_a_tensors_size():
    (p,) = parameters([(1024, 1024)])
    p.grad = p.detach().clone()
    optimizer.Adafactor(parameters=[p]).step()  # compiles
    tracemalloc.start()
    optimizer.Adafactor(parameters=[p]).step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < p.numpy().nbytes // 4


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (optimizer.Adafactor, {"epsilon": 1e-3}, "epsilon must be a pair"),
        (optimizer.Adafactor, {"epsilon": (0.0, 1e-3)}, r"epsilon\[0\] must be in \(0"),
        (optimizer.Adafactor, {"beta2_decay": 0.8}, "beta2_decay must be in"),
        (optimizer.AdEMAMix, {"decouple": False, "fixed_decay": True}, "needs decouple=True"),
        (optimizer.ScheduleFreeAdamW, {"beta1": 0.0}, r"beta1 must be in \(0, 1\]"),
        (optimizer.Prodigy, {"beta3": 0.0}, r"beta3 must be in \(0, 1\]"),
        (optimizer.Prodigy, {"growth_rate": 0.5}, r"growth_rate must be in \[1, inf\]"),
        (optimizer.Prodigy, {"d_coef": math.inf}, r"d_coef must be in \(0, inf\)"),
    ],
)
def test_a_bad_option_is_named(kind, options, message):
    params = parameters([(2,)])
    with pytest.raises(ValueError, match=message):
        Stepper(kind(parameters=params, **options), params)("eager", values([(2,)]))
    assert_same_bits(params, parameters([(2,)]))
