"""Products on the CPU: right for every layout, and with bits that only the shapes decide."""

import numpy as np
import pytest

import dualopt
from dualopt.kernels.calls import parts
from dualopt.kernels.cpu.device import CPU
from dualopt.kernels.cpu.native import Native
from dualopt.kernels.cpu.products import bind_product
from dualopt.kernels.cpu.target import Target, host
from tests.bits import assert_same_bits

pytestmark = pytest.mark.host_only

SHAPES = [
    ((3, 5), (5, 2)),
    ((33, 70), (70, 45)),
    ((1, 700), (700, 1)),
    ((1, 2100), (2100, 1100)),
    ((1100, 2100), (2100, 1)),
    ((9000, 4), (4, 1)),
    ((1, 5), (5, 9000)),
    ((300, 1), (1, 9000)),
    ((20, 600), (600, 30)),
    ((130, 600), (600, 530)),
    ((3, 2, 70, 90), (90, 110)),
    ((2, 1, 40, 30), (3, 30, 50)),
    ((110, 120), (2, 3, 120, 100)),
]


def spaced(x, gap, offset=0):
    """The same values and order of axes, with gaps between rows and at another alignment."""
    if x.ndim > 1 and x.strides[-2] < x.strides[-1]:
        return spaced(x.swapaxes(-1, -2), gap, offset).swapaxes(-1, -2)
    shape = (*x.shape[:-1], x.shape[-1] + gap)
    room = np.full(offset + np.prod(shape), np.nan, x.dtype)[offset:].reshape(shape)
    room[..., : x.shape[-1]] = x
    return room[..., : x.shape[-1]]


def product(x, y, bias, gap=0):
    shape = (*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
    out = spaced(np.full(shape, np.nan, x.dtype), gap)
    call = CPU.product(out, x, y, bias)
    assert all(isinstance(part, Native) for part in parts(call))
    call()
    assert np.isnan(out.base).sum() == out.base.size - out.size
    return out


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_a_product_is_right_whatever_the_threads_gaps_and_alignment(shapes, dtype):
    rng = np.random.default_rng(0)
    x, y, bias = (rng.normal(size=s).astype(dtype) for s in (*shapes, shapes[1][-1:]))
    exact = x.astype(float) @ y.astype(float)
    summing = np.finfo(np.result_type(dtype, "float32")).eps * (abs(x) @ abs(y).astype(float))
    error = 4 * summing + np.finfo(dtype).eps * (abs(exact) + abs(bias))
    turned = [a.swapaxes(-1, -2).copy().swapaxes(-1, -2) for a in (x, y)]
    for a, b, added in [(x, y, bias), (turned[0], y, None), (x, turned[1], None), (*turned, bias)]:
        dualopt.set_num_threads(1)
        found = product(a, b, added)
        expected = exact if added is None else exact + added
        assert (abs(found - expected) <= error).all()
        dualopt.set_num_threads(3)
        assert_same_bits(product(spaced(a, 3, 1), spaced(b, 5, 3), added), found)
    assert (abs(product(x, y, bias, gap=2) - exact - bias) <= error).all()


@pytest.mark.parametrize(("m", "k", "n"), [(9, 30, 20), (131, 203, 131), (301, 77, 563)])
def test_a_matrix_has_the_same_bits_alone_and_in_any_stack(m, k, n):
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal(shape, "float32") for shape in [(17, m, k), (17, n, k)])
    alone = product(x[0], y[0].T, None)
    for count in (1, 2, 5, 17):
        assert_same_bits(product(x[:count], y[:count].mT, None)[0], alone)


def test_reversed_and_repeated_operands_are_packed_first():
    x = np.random.default_rng(0).normal(size=(90, 240))[::-1, ::2]
    y = np.broadcast_to(np.arange(70.0), (120, 70))
    np.testing.assert_allclose(product(x, y, y[0, ::-1]), x @ y + y[0, ::-1], atol=1e-10)


def test_operands_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="does not fit a result"):
        CPU.product(np.empty((2, 4, 4)), np.ones((3, 4, 5)), np.ones((5, 4)))


def test_a_small_product_has_the_same_bits_at_any_vector_width():
    if not host().features >= (avx2 := frozenset({"+avx", "+avx2", "+fma"})):
        pytest.skip("small products need AVX2")
    rng, out = np.random.default_rng(0), np.empty((2, 33, 45), "float32")
    x, y, bias = (rng.standard_normal(s, "float32") for s in [(33, 70), (2, 45, 70), 45])
    bind_product(CPU, Target(host().triple, "x86-64-v3", avx2), out, x, y.mT, bias)()
    assert_same_bits(out, product(x, y.mT, bias))
