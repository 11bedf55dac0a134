"""The 8-bit codec, held to a NumPy reading of the format in docs/low-bit-state.md."""

import numpy as np
import pytest

from dualopt.kernels.codecs.low_bit import EightBit
from dualopt.kernels.codecs.plain import Plain
from dualopt.kernels.ir.access import index
from dualopt.kernels.ir.access import row as row_number
from tests.bits import assert_same_bits
from tests.kernels.harness import EDGE_SIZES, run_against_reference

both_kinds = pytest.mark.parametrize("signed", [False, True], ids=["unsigned", "signed"])
MOST_NOISE = 2**32 - 1


def decode(codes, ranges, signed):
    """Return the float32 values of one tensor's codes."""
    flat = np.asarray(codes).astype(np.int64).ravel()
    top, gap = np.asarray(ranges).astype(np.int64).reshape(2, -1)[:, np.arange(flat.size) // 256]
    n = 127 if signed else 255
    rank = flat % (n + 1)
    sizes = np.where(rank == 0, 0, top - (n - rank) * gap).astype(np.uint32).view(np.float32)
    return np.where(flat > n, -sizes, sizes).reshape(np.shape(codes))


def round_trip(device, x, signed, noise=None, keeps_sign=False):
    """Return what `x` reads as once stored, which NumPy, `read` and `rounded` must agree on."""
    drawn = None if noise is None else Plain("noise", np.dtype("uint32")).read()
    codec = EightBit("codes", x.dtype, signed, keeps_sign, noise=drawn)
    given, out = Plain("x", x.dtype).read(), Plain("out", x.dtype)
    row = {
        "x": x,
        "out": np.zeros_like(x),
        "noise": np.full(x.size, 0 if noise is None else noise, np.uint32),
        "codes": np.zeros(x.size, np.uint8),
        "codes.range": np.zeros(2 * -(-x.size // 256), np.int32),
    }
    stores = [*codec.write(given), *out.write(codec.rounded(given))]
    (written,) = run_against_reference(device, stores, [x.size], [row])
    blank = written | {"out": row["out"]}
    (read,) = run_against_reference(device, out.write(codec.read()), [x.size], [blank])
    decoded = decode(written["codes"], written["codes.range"], signed).astype(x.dtype)
    assert_same_bits([written["out"], read["out"]], [decoded, decoded])
    return decoded


def spread(count, octaves, signed):
    random = np.random.default_rng(count)
    signs = random.choice([-1, 1], count) if signed else 1
    return (signs * 2 ** random.uniform(-octaves, 0, count)).astype(np.float32)


def bits(x):
    return abs(x).view(np.int32).astype(np.int64)


@both_kinds
@pytest.mark.parametrize("count", EDGE_SIZES[1:])
def test_a_value_lands_within_half_a_gap(device, signed, count):
    x = spread(count, 20, signed)
    stored = round_trip(device, x, signed)
    assert (np.sign(stored) == np.sign(x)).all()
    for at in range(0, count, 256):
        given, got = bits(x[at : at + 256]), bits(stored[at : at + 256])
        widest = np.ptp(given) * (1.5 / 123 if signed else 2 / 252)  # the next grid that fits
        assert abs(got - given).max() <= widest / 2


@both_kinds
@pytest.mark.parametrize("octaves", [7, 9, 30])
def test_rounding_averages_to_the_value_over_the_noise(device, signed, octaves):
    x, draws = spread(256, octaves, signed), 1024
    noise = np.repeat(np.arange(draws) * 2**14 + 2**13, 256)  # evenly over the 24 bits used
    stored = round_trip(device, np.tile(x, draws), signed, noise).reshape(draws, 256).astype("f8")
    np.testing.assert_allclose(stored.mean(0), x, rtol=1 / 8 / draws + 2e-5)  # thirds are inexact


@both_kinds
@pytest.mark.parametrize("noise", [0, MOST_NOISE])
def test_a_value_that_has_not_changed_keeps_its_bits(device, signed, noise):
    x = np.concatenate([spread(256, octaves, signed) for octaves in np.geomspace(1e-5, 80, 40)])
    stored = round_trip(device, x, signed)
    assert_same_bits(round_trip(device, stored, signed, noise), stored)


@both_kinds
def test_zeros_stay_zero_and_cost_their_neighbours_nothing(device, signed):
    x = np.zeros(600, np.float32)
    x[[300, 301, 599]] = 3, -0.0, 1e-30
    assert (round_trip(device, x, signed, MOST_NOISE) == x).all()


@both_kinds
@pytest.mark.parametrize("noise", [0, None, MOST_NOISE])
def test_the_smallest_subnormal_survives_any_noise(device, signed, noise):
    x = np.array([1, 100, 0], np.int32).view(np.float32)
    assert_same_bits(round_trip(device, x, signed, noise), x)


def test_below_the_span_an_unsigned_value_rounds_up_and_a_signed_one_vanishes(device):
    x = np.array([1, 2.0**-31, 2.0**-32, 2.0**-100], np.float32)
    assert round_trip(device, x, False, MOST_NOISE)[3] == 1.5 * 2.0**-64
    assert (round_trip(device, x, True, MOST_NOISE) != 0).tolist() == [True, True, False, False]


@pytest.mark.parametrize("noise", [0, MOST_NOISE])
def test_a_value_that_keeps_its_sign_never_vanishes(device, noise):
    x = np.concatenate([spread(256, 80, True), spread(256, 9, True) * np.float32(2.0**-126)])
    assert (np.sign(round_trip(device, x, True, noise, keeps_sign=True)) == np.sign(x)).all()


def test_an_unsigned_float64_too_small_for_float32_does_not_vanish(device):
    assert (round_trip(device, np.array([1e-60, 0.0]), False) > 0).tolist() == [True, False]


@both_kinds
@pytest.mark.parametrize("bad", [np.inf, np.nan, np.finfo(np.float32).max])
def test_an_extreme_value_is_kept_and_spares_other_blocks(device, signed, bad):
    x = np.ones(512, np.float32)
    x[7] = bad
    stored = round_trip(device, x, signed, MOST_NOISE)
    assert_same_bits(stored[7], x[7])
    assert np.isfinite(np.delete(stored, 7)).all()
    assert (stored[256:] == 1).all()


@pytest.mark.parametrize("width", [1, 65, 256, 257, 600])
def test_blocks_by_rows_hold_what_each_row_would_alone(device, width):
    x, blocks = spread(3 * width, 20, signed=True), -(-width // 256)
    codec = EightBit("codes", x.dtype, signed=True, by_rows=True)
    given, out = Plain("x", x.dtype).read(), Plain("out", x.dtype)
    columns = Plain("columns", np.dtype("int64"))
    arrays = {"x": x, "out": np.zeros_like(x), "columns": np.zeros(x.size, np.int64)}
    arrays |= {"codes": np.zeros(x.size, np.uint8), "codes.range": np.zeros(6 * blocks, np.int32)}

    def after(stores):
        return run_against_reference(device, stores, [x.size], [arrays], row_size=width)[0]

    arrays = after([*codec.write(given), *columns.write(index() - row_number() * width)])
    assert arrays["columns"].tolist() == 3 * list(range(width))
    alone = np.concatenate([round_trip(device, part, signed=True) for part in np.split(x, 3)])
    assert_same_bits(after(out.write(codec.read()))["out"], alone)
