"""Each op of the IR gives what NumPy or Python gives, in every rendering."""

import math
import operator as op

import numpy as np
import pytest

from dualopt.kernels.dtypes import FLOAT32, FLOAT64, INT64, UINT32
from dualopt.kernels.ir import trace
from dualopt.kernels.ir.access import index, size, store, word
from dualopt.kernels.ir.nodes import Level, Slot
from tests.bits import assert_same_bits
from tests.kernels.harness import all_pairs, awkward, evaluate, item, run_against_reference

ARITHMETIC = [op.add, op.sub, op.mul, op.lt, op.le, op.gt, op.ge, op.eq, op.ne]
TYPES = [np.dtype(code) for code in "? u1 u2 u4 u8 i1 i2 i4 i8 f4 f8".split()]  # noqa: SIM905


def assert_like_numpy(device, formulas, *inputs):
    with np.errstate(all="ignore"):
        expected = formulas(np, *inputs)
    assert_same_bits(evaluate(device, lambda *xs: formulas(trace, *xs), *inputs), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float_ops_are_exactly_rounded(device, dtype):
    def formulas(lib, a, b):
        others = [a / b, -a, +a, abs(a), lib.sqrt(a), lib.isnan(a), lib.isfinite(a)]
        return [*(f(a, b) for f in ARITHMETIC), *others, lib.where(a < b, a, b), a * b + a, 0.1 - a]

    assert_like_numpy(device, formulas, *all_pairs(awkward(dtype)))


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_signed_integers_wrap_and_floor_their_quotients(device, dtype):
    def formulas(lib, a, b):
        others = [-a, abs(a), a % 7, a // 4, a // 7, lib.maximum(a, b), lib.sign(a)]
        return [*(f(a, b) for f in ARITHMETIC), *others]

    assert_like_numpy(device, formulas, *all_pairs(awkward(dtype)))


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64"])
def test_unsigned_integers_have_bitwise_ops(device, dtype):
    def formulas(lib, a, b):
        return [*(f(a, b) for f in ARITHMETIC), a & b, a | b, a ^ b, a << 3, a >> 7, a // 7, a % 7]

    assert_like_numpy(device, formulas, *all_pairs(awkward(dtype)))


def test_booleans_combine_with_each_other_and_with_python_flags(device):
    def formulas(lib, a, b):
        return [a & b, a | b, a ^ b, ~a, a == b, True & a, False | a, np.True_ ^ a]

    assert_like_numpy(device, formulas, *all_pairs(awkward("bool")))


def test_extremes_and_sign_pass_nan_on(device):
    a, b = (x.astype("f4") for x in all_pairs(np.array([-np.inf, -2, 0, 0.5, 3, np.nan])))
    assert_like_numpy(
        device,
        lambda lib, a, b: [lib.maximum(a, b), lib.minimum(a, b), lib.clip(a, -1, 1), lib.sign(a)],
        a,
        b,
    )


def converted(values, dtype):
    if values.dtype.kind != "f" or dtype.kind not in "iu":
        with np.errstate(all="ignore"):
            return values.astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    numbers = [0 if math.isnan(x) else int(min(max(x, low), high)) for x in values.tolist()]
    return np.array(numbers, dtype)


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_casts_match_numpy_and_saturate_from_floats(device, source):
    values = awkward(source)
    results = evaluate(device, lambda x: [x.astype(dtype) for dtype in TYPES], values)
    assert_same_bits(results, [converted(values, dtype) for dtype in TYPES])


def test_a_constant_is_cast_like_a_loaded_value(device):
    def formulas(x):
        minus_one, huge = trace.typed(-1, INT64), trace.typed(1e300, FLOAT64)
        return [minus_one.astype(UINT32), huge.astype(FLOAT32), huge.astype(INT64)]

    results = evaluate(device, formulas, np.zeros(1))
    assert [x.item() for x in results] == [2**32 - 1, math.inf, 2**63 - 1]


def test_a_view_keeps_the_bits(device):
    assert_like_numpy(device, lambda lib, x: [x.view(UINT32)], awkward("float32"))


def test_size_index_and_word_describe_the_row(device):
    value = index() + 1000 * size() + word(Slot("shift", INT64))
    rows = [{"out": np.zeros(n, "i8"), "shift": -n} for n in (3, 700)]
    results = run_against_reference(device, [store(item("out", "i8"), value)], [3, 700], rows)
    assert_same_bits(results, [{"out": np.arange(n) + 999 * n} for n in (3, 700)])


def test_a_power_of_the_step_count_is_near_pow(device):
    counts = [0, 1, 2, 7, 1000, -3, 10**5, 2**62]
    power = 0.999 ** word(Slot("count", INT64))
    rows = [{"out": np.zeros(1), "count": count} for count in counts]
    stores = [store(item("out", "f8", Level.TENSOR), power)]
    results = run_against_reference(device, stores, [1] * len(counts), rows)
    for count, result in zip(counts, results, strict=True):
        bound = min(abs(count), 2**20) * 2.0**-52  # each squaring doubles the error so far
        assert math.isclose(result["out"][0], 0.999**count, rel_tol=bound)
