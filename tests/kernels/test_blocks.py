"""Sweeps, folds and block-level memory are right for every size, width and thread count."""

import numpy as np
import pytest

import dualopt
from dualopt.kernels.dtypes import INT64
from dualopt.kernels.ir.access import store, word
from dualopt.kernels.ir.nodes import BLOCK, Level, Slot
from dualopt.kernels.ir.reductions import fold, mean, norm, serial_sum, total
from dualopt.kernels.ir.trace import sqrt
from dualopt.kernels.launch import count_blocks
from dualopt.kernels.staging import stage
from tests.bits import assert_same_bits
from tests.kernels.harness import EDGE_SIZES, item, run, run_against_reference


def blocks_of(values):
    return [values[at : at + BLOCK] for at in range(0, len(values), BLOCK)]


def test_every_size_up_to_two_blocks_is_updated_in_place(device):
    rng = np.random.default_rng(0)
    rows = [{"x": rng.random(n, "f4"), "y": rng.random(n, "f4")} for n in range(514)]
    x, y = item("x", "f4"), item("y", "f4")
    results = run_against_reference(device, [store(x, x * y + 1), store(y, x)], range(514), rows)
    assert_same_bits(results, [{"x": row["x"] * row["y"] + 1, "y": row["x"]} for row in rows])


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64"])
def test_block_extremes_ignore_the_padding_of_a_short_block(device, dtype):
    rng, info = np.random.default_rng(0), np.iinfo(dtype)
    rows = [
        {"x": rng.integers(*bounds, n, dtype)}
        | {kind: np.zeros(count_blocks(n), dtype) for kind in ("min", "max")}
        for bounds in ((1, info.max), (info.min, info.min + 99), (info.min, info.max))
        for n in EDGE_SIZES
    ]
    stores = [store(item(k, dtype, Level.BLOCK), fold(k, item("x", dtype))) for k in ("min", "max")]
    for result in run_against_reference(device, stores, EDGE_SIZES * 3, rows):
        assert result["min"].tolist() == [block.min() for block in blocks_of(result["x"])]
        assert result["max"].tolist() == [block.max() for block in blocks_of(result["x"])]


def test_values_cross_phases_and_block_items_are_read_before_they_are_written(device):
    x, scale = item("x", "i4"), item("scale", "i4", Level.BLOCK)
    scaled, odd = x * scale, x % 2 == 1
    shifted = scaled - fold("min", scaled)
    top = fold("max", shifted)
    stores = [store(x, top - shifted + odd), store(scale, top), store(item("early", "i4"), scaled)]
    rng = np.random.default_rng(0)
    rows = [
        {
            "x": rng.integers(-99, 99, n, "i4"),
            "scale": rng.integers(1, 9, count_blocks(n), "i4"),
            "early": np.zeros(n, "i4"),
        }
        for n in EDGE_SIZES
    ]
    results = run_against_reference(device, stores, EDGE_SIZES, rows)
    for row, result in zip(rows, results, strict=True):
        for k, block in enumerate(blocks_of(row["x"])):
            product = block * row["scale"][k]
            assert_same_bits(blocks_of(result["early"])[k], product)
            assert_same_bits(blocks_of(result["x"])[k], product.max() - product + block % 2)
            assert result["scale"][k] == np.ptp(product)


def test_block_sums_agree_with_the_reference_at_every_size(device):
    rng = np.random.default_rng(0)
    rows = [{"x": rng.random(n, "f4"), "sum": np.ones(count_blocks(n), "f4")} for n in range(514)]
    rows[5]["x"][:] = -0.0
    stores = [store(item("sum", "f4", Level.BLOCK), fold("sum", item("x", "f4")))]
    results = run_against_reference(device, stores, range(514), rows)
    assert_same_bits(results[5]["sum"], np.array([-0.0], "f4"))


@pytest.mark.parametrize("threads", [1, 2])
def test_large_rows_with_dependent_sums_agree_with_the_reference(device, threads):
    dualopt.set_num_threads(threads)
    x = item("x", "f4")
    centred = x - mean(x)
    stores = [store(x, centred / norm(centred) + sqrt(abs(x)))]
    sizes = [300_001, 0, 77, 65_537]
    rows = [{"x": np.random.default_rng(n).standard_normal(n, "f4")} for n in sizes]
    results = run_against_reference(device, stores, sizes, rows)
    wide = rows[0]["x"].astype("f8")
    expected = (wide - wide.mean()) / np.linalg.norm(wide - wide.mean()) + np.sqrt(abs(wide))
    np.testing.assert_allclose(results[0]["x"], expected, rtol=0, atol=5e-7)


def test_elements_see_the_count_from_before_the_launch_and_it_picks_their_slice(device):
    count = item("count", "i8", Level.TENSOR)
    stores = [store(count, count + 1), store(item("history", "i8", offset=count % 3 * 2), count)]
    rows = [{"count": np.array([4]), "history": np.zeros(6, "i8")}]
    (result,) = run_against_reference(device, stores, [2], rows)
    assert_same_bits(result, {"count": np.array([5]), "history": np.array([0, 0, 4, 4, 0, 0])})


def test_a_row_whose_guard_is_false_is_not_touched(device):
    x = item("x", "f8")
    rows = [{"x": np.ones(300), "on": on} for on in (0, 1)]
    when = word(Slot("on", INT64)) != 0
    results = run_against_reference(device, [store(x, total(x))], [300, 300], rows, when)
    assert_same_bits(results, [{"x": np.ones(300)}, {"x": np.full(300, 300.0)}])


def test_a_serial_sum_adds_first_to_last(device):
    stores = [store(item("sum", "f8", Level.TENSOR), serial_sum(Slot("x", np.dtype("f8"))))]
    rows = [{"x": np.array(x, "f8"), "sum": np.ones(1)} for x in ([], [1, 1e30, -1e30, 2])]
    results = run_against_reference(device, stores, [0, 4], rows)
    assert [result["sum"][0] for result in results] == [0, 2]


def test_a_launch_without_rows_leaves_its_neighbours_alone(device):
    x = item("x", "f8")
    array = device.upload(np.ones(3))
    pipeline = stage("test", [store(x, total(x))])
    empty = pipeline.bind(device, np.zeros(0, "i8"), {"x": []})
    full = pipeline.bind(device, np.array([3]), {"x": [device.address(array)]})
    device.runner([*empty, *full, *empty]).run([])
    assert device.download(array).tolist() == [3, 3, 3]


def test_the_guard_bytes_catch_a_write_past_the_end(device):
    with pytest.raises(AssertionError):
        run(device, [store(item("x", "f4"), 1)], [5], [{"x": np.zeros(4, "f4")}])
