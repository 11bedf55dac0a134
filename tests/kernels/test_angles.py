"""The angle functions, `tanh`, `rsqrt` and `lerp` against NumPy, and with the reference's bits."""

import numpy as np
import pytest

from dualopt.kernels.ir.angles import atan2, cos, sin
from dualopt.kernels.ir.elementary import lerp, rsqrt, tanh
from tests.bits import assert_same_bits
from tests.kernels.harness import all_pairs, awkward, evaluate

each_float = pytest.mark.parametrize("dtype", ["float32", "float64"])

# Of all the numbers of each type, these lie nearest to a multiple of pi / 2.
_HARDEST = {"float32": 16367173 * 2.0**72, "float64": 6381956970095103 * 2.0**797}


def arguments(dtype):
    """Every exponent, the neighbours of multiples of pi / 2, small numbers and special ones."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    powers = np.arange(info.minexp - info.nmant, info.maxexp).repeat(2)
    spread = np.ldexp(rng.uniform(1, 1.99, powers.size), powers) * rng.choice([-1, 1], powers.size)
    parts = [spread, np.arange(1000) * np.pi / 2, rng.normal(0, 2, 3000), [_HARDEST[dtype]]]
    return np.concatenate([np.concatenate(parts).astype(dtype), awkward(dtype)])


@np.errstate(all="ignore")
def assert_within_ulps(actual, oracle, *inputs, ulps):
    """Zeros, infinities and NaNs must be the oracle's own."""
    precise = oracle(*(x.astype(np.longdouble) for x in inputs))
    rounded = precise.astype(inputs[0].dtype)
    special = ~np.isfinite(rounded) | (rounded == 0)
    assert_same_bits(actual[special], rounded[special])
    assert (abs(actual - precise) / np.spacing(abs(rounded)))[~special].max() <= ulps


@each_float
def test_functions_of_one_value_are_accurate_at_every_magnitude(device, dtype):
    x = arguments(dtype)
    found = evaluate(device, lambda x: [sin(x), cos(x), tanh(x), rsqrt(x)], x)
    circular = 0.51 if dtype == "float32" else 3
    assert_within_ulps(found[0], np.sin, x, ulps=circular)
    assert_within_ulps(found[1], np.cos, x, ulps=circular)
    assert_within_ulps(found[2], np.tanh, x, ulps=3)
    assert_within_ulps(found[3], lambda x: 1 / np.sqrt(x), x, ulps=1.5)


@each_float
def test_atan2_is_accurate_in_each_quadrant_and_for_zeros_and_infinities(device, dtype):
    rng = np.random.default_rng(0)
    pairs = [all_pairs(awkward(dtype)), rng.normal(size=(2, 5000)).astype(dtype)]
    y, x = np.concatenate(pairs, axis=1)
    (angle,) = evaluate(device, lambda y, x: [atan2(y, x)], y, x)
    assert_within_ulps(angle, np.arctan2, y, x, ulps=3)


@each_float
def test_lerp_meets_both_ends_and_does_not_overflow_between_them(device, dtype):
    largest = np.finfo(dtype).max
    a, b = all_pairs(np.array([0, 0.1, -3, 1e-30, 7e20, largest, -largest], dtype))
    weights = [0, 1, 0.25, 0.9]
    found = evaluate(device, lambda a, b: [lerp(a, b, w) for w in weights], a, b)
    assert_same_bits(found[:2], [a, b])
    for weight, actual in zip(weights[2:], found[2:], strict=True):
        error = actual - ((1 - weight) * a.astype(float) + weight * b.astype(float))
        assert (abs(error) <= 2 * np.finfo(dtype).eps * np.maximum(abs(a), abs(b))).all()
        assert_same_bits(actual[a == b], a[a == b])


def test_a_python_number_takes_the_type_of_the_value_beside_it(device):
    x = np.float32([1])
    found = evaluate(device, lambda x: [atan2(0, -x), atan2(x, 0), lerp(2, x, 0.5)], x)
    assert_same_bits(np.concatenate(found), np.float32([np.pi, np.pi / 2, 1.5]))
