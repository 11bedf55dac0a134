"""Sums and norms are accurate, follow one tree, and do not overflow."""

import math

import numpy as np
import pytest

from dualopt.kernels.ir.access import store
from dualopt.kernels.ir.nodes import Level
from dualopt.kernels.ir.reductions import norm, total
from tests.bits import assert_same_bits
from tests.kernels.harness import EDGE_SIZES, item, run_against_reference


def reduce(device, reduction, arrays):
    stores = [store(item("out", "f8", Level.TENSOR), reduction(item("x", arrays[0].dtype)))]
    rows = [{"x": array, "out": np.ones(1)} for array in arrays]
    results = run_against_reference(device, stores, [array.size for array in arrays], rows)
    return [result["out"].item() for result in results]


def tree_sum(terms):
    """The documented order, in Python floats: halve each run of 256, then start again."""
    sums = []
    for start in range(0, len(terms), 256):
        run = (terms[start : start + 256] + [0.0] * 255)[:256]
        while half := len(run) // 2:
            run = [a + b for a, b in zip(run[:half], run[half:], strict=True)]
        sums += run
    return tree_sum(sums) if len(sums) > 1 else sum(sums, 0.0)


def samples(dtype):
    rng = np.random.default_rng(0)
    sizes = [*EDGE_SIZES, 65_536, 65_537]
    return [(rng.standard_normal(n) * 10 ** rng.uniform(-4, 4, n)).astype(dtype) for n in sizes]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_total_follows_the_fixed_tree(device, dtype):
    arrays = samples(dtype)
    assert_same_bits(reduce(device, total, arrays), [tree_sum(a.tolist()) for a in arrays])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_norm_follows_the_tree_and_is_close_to_the_exact_one(device, dtype):
    arrays = samples(dtype)
    for array, result in zip(arrays, reduce(device, norm, arrays), strict=True):
        squares = [x * x for x in array.tolist()]
        assert result == math.sqrt(tree_sum(squares))
        assert math.isclose(result, math.sqrt(math.fsum(squares)), rel_tol=1e-15)


@pytest.mark.parametrize(
    ("dtype", "scale"), [("f4", 2.0**125), ("f4", 2.0**-149), ("f8", 2.0**510), ("f8", 2.0**1020)]
)
def test_a_norm_survives_squares_that_leave_the_range(device, dtype, scale):
    assert reduce(device, norm, [np.array([3 * scale, 0, -4 * scale], dtype)]) == [5 * scale]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_norm_is_finite_only_if_every_element_is(device, dtype):
    huge = np.finfo(dtype).max / 4
    arrays = [np.array([huge, 1, bad], dtype) for bad in (np.inf, -np.inf, np.nan)]
    assert_same_bits(reduce(device, norm, arrays), [math.inf, math.inf, math.nan])
