"""Random ops: their distributions and bounds, and what a seed promises in both modes."""

import math

import numpy as np
import pytest

import dualopt as do
from dualopt import static
from dualopt.eager.ops.random import truncated_normal
from tests.bits import assert_same_bits
from tests.eager.cases import DRAWS, FLOATS

N = 20_000


def above(x):
    return math.erfc(x / math.sqrt(2)) / 2


@pytest.mark.parametrize(
    ("draw", "cdf"),
    [
        (lambda: do.rand([N]), lambda x: x),
        (lambda: do.uniform([N], "float64", -2, 6), lambda x: (x + 2) / 8),
        (lambda: do.randn([N]), lambda x: above(-x)),
        (lambda: do.normal(3, 2, [N]), lambda x: above((3 - x) / 2)),
        (
            lambda: truncated_normal([N], None, 0, 1, -1, 2),
            lambda x: (above(-1) - above(x)) / (above(-1) - above(2)),
        ),
        (lambda: truncated_normal([N], None, 0, 1, low=9), lambda x: 1 - above(x) / above(9)),
        (lambda: truncated_normal([N], None, 0, 1, high=-9), lambda x: above(-x) / above(9)),
    ],
)
def test_draws_pass_the_kolmogorov_smirnov_test(draw, cdf):
    levels = np.array([cdf(x) for x in sorted(draw().tolist())])
    assert np.abs(levels - (np.arange(N) + 0.5) / N).max() < 1.95 / math.sqrt(N)  # p = 0.001


def test_neighbours_and_successive_draws_are_uncorrelated():
    a, b = do.rand([N]).numpy(), do.rand([N]).numpy()
    correlations = np.corrcoef([a[1:], a[:-1], b[1:], b[:-1]]) - np.eye(4)
    assert np.abs(correlations).max() < 4 / math.sqrt(N)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("low", "high"), [(0, 1), (0.1, 0.11), (-0.3, 0.3)])
def test_rounding_never_takes_a_uniform_draw_out_of_its_bounds(dtype, low, high):
    values = do.uniform([N], dtype, low, high).numpy().astype(float)
    assert low <= values.min() < values.max() < high


def test_integers_and_coins_come_up_evenly():
    counts = np.bincount(do.randint(-2, 3, [N]).numpy() + 2)
    np.testing.assert_allclose(counts / N, [0.2] * 5, atol=2 / math.sqrt(N))
    heads = do.bernoulli(do.to_tensor([0.0, 0.25, 1.0]).expand([N, 3])).mean(0).tolist()
    assert heads == [0, pytest.approx(0.25, abs=2 / math.sqrt(N)), 1]


def test_randperm_shuffles_each_number_in_once():
    order = do.randperm(100).tolist()
    assert order != sorted(order) == list(range(100))


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_seed_gives_the_same_draws_in_both_modes_and_another_seed_others(draw, dtype):
    expected = [draw(dtype).numpy() for _ in range(2)]
    assert not np.array_equal(*expected)
    do.seed(0)
    with static.program_guard(main := static.Program()):
        drawn = draw(dtype)
    executor = static.Executor()
    assert_same_bits([executor.run(main, fetch_list=drawn)[0] for _ in range(2)], expected)
    do.seed(1)
    assert not np.array_equal(draw(dtype).numpy(), expected[0])


def test_a_pruned_draw_is_still_counted():
    expected = [do.rand([3]).numpy() for _ in range(7)]
    do.seed(0)
    with static.program_guard(main := static.Program()):
        _, middle, _ = (do.rand([3]) for _ in range(3))
    runs = [static.Executor().run(main, fetch_list=middle)[0] for _ in range(2)]
    assert_same_bits([*runs, do.rand([3]).numpy()], [expected[1], expected[4], expected[6]])


def test_a_saved_state_goes_on_with_the_same_draws():
    do.rand([1])
    state, expected = do.get_rng_state(), do.randn([4]).numpy()
    do.seed(5)
    do.set_rng_state(state)
    assert_same_bits(do.randn([4]).numpy(), expected)


def test_an_element_depends_on_its_position_and_not_on_the_shape():
    long = do.randn([1000]).numpy()
    do.seed(0)
    assert_same_bits(do.randn([3, 5]).numpy(), long[:15].reshape(3, 5))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: do.uniform([1], min=2, max=1), ValueError, "min <= max"),
        (lambda: do.uniform([1], seed=3), ValueError, "call dualopt.seed"),
        (lambda: do.rand([1], "int32"), TypeError, "float type"),
        (lambda: do.normal(0, -1), ValueError, "std must be at least 0"),
        (lambda: do.randint(0, 300, dtype="uint8"), ValueError, "fit uint8"),
        (lambda: do.bernoulli(do.ones([1]), 1.5), ValueError, r"in \[0, 1\], got 1.5"),
        (lambda: do.seed(0.5), TypeError, "seed must be an integer"),
    ],
)
def test_bad_arguments_take_no_draw(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert do.get_rng_state() == {"seed": 0, "draws": 0}
