"""Half-precision storage rounds as NumPy and ml_dtypes do, and a master follows its array."""

import numpy as np
import pytest

from dualopt.kernels.codecs.masters import Mastered
from dualopt.kernels.codecs.plain import Plain
from dualopt.kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests.bits import assert_same_bits
from tests.kernels.harness import EDGE_SIZES, awkward, evaluate, run_against_reference

pytestmark = pytest.mark.parametrize("half", [FLOAT16, BFLOAT16], ids=str)


def every_value(half):
    return np.arange(2**16, dtype="u2").view(half)


def cast(values, dtype):
    with np.errstate(all="ignore"):
        return values.astype(dtype)


def test_every_value_widens_exactly(device, half):
    values = every_value(half)
    assert_same_bits(evaluate(device, lambda x: [x], values), [cast(values, "f4")])


def test_every_value_every_tie_and_their_neighbours_round_to_nearest_even(device, half):
    exact = cast(every_value(half), "f4")
    rising = exact[np.isfinite(exact) & ~np.signbit(exact)].astype("f8")
    rising = np.append(rising, 2 * rising[-1] - rising[-2])  # the tie with infinity
    ties = ((rising[1:] + rising[:-1]) / 2).astype("f4")
    near = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], "u4").view("f4")
    values = np.concatenate([exact, near, -near, nans, awkward("f4")])
    stores = Plain("out", half).write(Plain("x", FLOAT32).read())
    row = {"x": values, "out": np.zeros(values.size, half)}
    (result,) = run_against_reference(device, stores, [values.size], [row])
    assert_same_bits(result["out"], cast(values, half))


def step_with_master(device, half, rows):
    codec = Mastered(Plain("p", half), "master")
    sizes = [row["p"].size for row in rows]
    return run_against_reference(device, codec.write(codec.read() + 2.0**-14), sizes, rows)


def test_a_master_keeps_what_rounding_loses(device, half):
    masters = [np.random.default_rng(n).standard_normal(n, "f4") for n in EDGE_SIZES]
    results = step_with_master(device, half, [{"p": m.astype(half), "master": m} for m in masters])
    stepped = [master + 2.0**-14 for master in masters]
    assert_same_bits(results, [{"p": m.astype(half), "master": m} for m in stepped])


def test_a_master_restarts_only_where_the_array_was_written_from_outside(device, half):
    master = np.array([1.0001, 1.0001, np.nan, 1.0001, 0], "f4")
    p = np.array([1, 2, 3, np.inf, 5], half)
    (result,) = step_with_master(device, half, [{"p": p, "master": master}])
    assert_same_bits(result["master"], np.array([1.0001, 2, 3, np.inf, 5], "f4") + 2.0**-14)
