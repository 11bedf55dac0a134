"""The generated elementary functions agree with the standard library's."""

import math
from statistics import NormalDist

import numpy as np
import pytest

from dualopt.kernels.codecs.noise import derive, unit_interval
from dualopt.kernels.dtypes import INT64, UINT64
from dualopt.kernels.ir import elementary
from dualopt.kernels.ir.trace import typed
from tests.bits import assert_same_bits
from tests.kernels.harness import all_pairs, awkward, evaluate

each_float = pytest.mark.parametrize("dtype", ["float32", "float64"])


def assert_within_ulps(device, function, oracle, values, ulps):
    (actual,) = evaluate(device, lambda x: [function(x)], values)
    expected = np.array([oracle(x) for x in values.tolist()])
    assert (abs(actual - expected) / np.spacing(abs(expected).astype(values.dtype))).max() <= ulps


def exponents(dtype):
    """From the logarithm of the smallest subnormal number to nearly that of the largest."""
    info = np.finfo(dtype)
    return np.linspace(math.log(info.smallest_subnormal), math.log(info.max) - 0.01, 4001)


@each_float
def test_exp_is_accurate_from_subnormal_results_to_the_largest(device, dtype):
    assert_within_ulps(device, elementary.exp, math.exp, exponents(dtype).astype(dtype), 2)


@each_float
def test_log_is_accurate_over_all_magnitudes_and_near_one(device, dtype):
    values = np.concatenate([np.exp(exponents(dtype)), np.linspace(0.5, 2, 3001)]).astype(dtype)
    assert_within_ulps(device, elementary.log, math.log, values, 3)


@each_float
def test_sigmoid_and_erf_are_accurate(device, dtype):
    values = np.concatenate([np.linspace(-30, 30, 4001), np.geomspace(1e-20, 1, 500)]).astype(dtype)
    assert_within_ulps(device, elementary.sigmoid, lambda x: 1 / (1 + math.exp(-x)), values, 4)
    assert_within_ulps(device, elementary.erf, math.erf, values, 8)


@each_float
def test_the_normal_distribution_matches_the_statistics_module(device, dtype):
    x, p = np.linspace(-6, 6, 999, dtype=dtype), np.linspace(1e-6, 1 - 1e-6, 999, dtype=dtype)

    def formulas(x, p):
        return elementary.normal_cdf(x), elementary.normal_pdf(x), elementary.normal_quantile(p)

    cdf, pdf, quantile = evaluate(device, formulas, x, p)
    normal, eps = NormalDist(), float(np.finfo(dtype).eps)
    assert cdf.tolist() == pytest.approx(list(map(normal.cdf, x.tolist())), abs=4 * eps)
    assert pdf.tolist() == pytest.approx(list(map(normal.pdf, x.tolist())), abs=4 * eps)
    expected = list(map(normal.inv_cdf, p.tolist()))
    assert quantile.tolist() == pytest.approx(expected, abs=max(16 * eps, 1e-9))


@each_float
def test_special_values_give_their_limits(device, dtype):
    functions = (elementary.exp, elementary.log, elementary.sigmoid, elementary.erf)
    values = np.concatenate([np.array([0, np.inf, -np.inf, np.nan], dtype), awkward(dtype)])
    results = evaluate(device, lambda x: [f(x) for f in functions], values)
    inf, nan = np.inf, np.nan
    limits = [[1, inf, 0, nan], [-inf, inf, nan, nan], [0.5, 1, 0, nan], [0, 1, -1, nan]]
    assert_same_bits([result[:4] for result in results], list(np.array(limits, dtype)))


def test_powers_match_numpy_for_negative_bases_too(device):
    base, exponent = all_pairs(np.array([-3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, 2.7]))
    fixed = [0, 1, 2, 5, -2, 0.5, -0.5, 1.5]
    results = evaluate(device, lambda b, e: [b**k for k in (e, *fixed)], base, exponent)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(results, [base**k for k in (exponent, *fixed)], rtol=4e-15)


def test_noise_is_the_same_hash_in_python_and_in_kernels_and_is_uniform(device):
    def formulas(at):
        return derive(typed(7, UINT64), at.astype(UINT64)), unit_interval(typed(7, INT64), at)

    bits, uniform = evaluate(device, formulas, np.arange(10_000))
    assert bits.tolist() == [derive(7, at) for at in range(10_000)]
    assert np.abs(np.sort(uniform) - np.linspace(0, 1, 10_000)).max() < 0.02
