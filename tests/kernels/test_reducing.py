"""Generated reductions give float64's values along any axes, in an order that the shape decides."""

import numpy as np
import pytest

from dualopt.kernels.calls import Joinable, parts
from dualopt.kernels.dtypes import BFLOAT16, FLOAT32, FLOAT64
from dualopt.kernels.ir.reductions import line_sum
from dualopt.kernels.pointwise import bind_pointwise, unchanged
from dualopt.kernels.reducing import bind_reduction
from tests.bits import assert_same_bits

CASES = [
    ((5, 3), (0,)),
    ((1100, 12), (0,)),
    ((70, 1300), (0,)),
    ((3, 700), (1,)),
    ((2, 17001), (1,)),
    ((4, 3, 5, 6), (0, 2, 3)),
    ((4, 3, 5, 6), (1, 2)),
    ((4, 1, 5), (0, 1, 2)),
    ((4, 1), (1,)),
    ((0, 3), (0,)),
    ((3, 0), (0,)),
]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(BFLOAT16).astype(FLOAT32)


def summed(device, x, axes):
    out = device.empty([n for at, n in enumerate(x.shape) if at not in axes], FLOAT32)
    with device.active():
        call = bind_reduction(device, unchanged, out, x, axes=axes)
        assert device.is_host or all(isinstance(part, Joinable) for part in parts(call))
        call()
    return device.download(out)


@pytest.mark.parametrize(("shape", "axes"), CASES, ids=str)
def test_a_sum_is_right_and_has_one_order_for_all_dtypes_and_layouts(device, shape, axes):
    x = normal(*shape) * 2.0 ** (np.arange(shape[-1], dtype=FLOAT32) % 9)
    x *= (2.0 ** -(np.arange(shape[0]) % 11)).astype(FLOAT32).reshape(-1, *[1] * (x.ndim - 1))
    got = summed(device, device.upload(x), axes)
    error = abs(got - x.sum(axes, FLOAT64))
    assert (error <= 3e-7 * abs(x).sum(axes, FLOAT64)).all()
    shifted = device.upload(np.concatenate([np.zeros((*shape[:-1], 1)), x], -1).astype(BFLOAT16))
    assert_same_bits(summed(device, shifted[..., 1:], axes), got)
    assert_same_bits(summed(device, device.upload(x.T.copy()).T, axes), got)


def _moments(x, center):
    return x, (x - center) * (x - center)


def _scaled(total, squares, count, factor):
    return total / count, squares * factor


def test_several_sums_of_several_operands_are_finished_together(device):
    x, center = normal(6, 3, 4, 5), normal(3, 1, 1, seed=1)
    outs = (device.empty((3,), FLOAT32), device.empty((3,), FLOAT32))
    inputs = (device.upload(x), device.upload(center))
    late = (120, inputs[1])
    with device.active():
        bind_reduction(
            device, _moments, outs, *inputs, axes=(0, 2, 3), finish=_scaled, finish_inputs=late
        )()
    wide = x.astype(FLOAT64)
    expected = wide.mean((0, 2, 3)), ((wide - center) ** 2).sum((0, 2, 3)) * center.ravel()
    np.testing.assert_allclose(list(map(device.download, outs)), expected, rtol=1e-5)


def _centered(x):
    total = line_sum(x)
    return x - total * 0.01, total


def _centered_and_its_columns(x):
    return (*_centered(x), _centered(x)[0])


@pytest.mark.parametrize("shape", [(7,), (1027, 20), (2, 35, 300), (3, 4500)], ids=str)
def test_columns_summed_beside_other_results_have_the_bits_of_a_pass_of_their_own(device, shape):
    x, last = device.upload(normal(*shape) / 3), len(shape) - 1
    apart, beside = (
        (device.empty(shape, FLOAT32), device.empty((*shape[:-1], 1), FLOAT32)) for _ in range(2)
    )
    columns, axes = device.empty(shape[-1:], FLOAT32), tuple(range(last))
    with device.active():
        bind_pointwise(device, _centered, apart, x, along=last)()
        bind_reduction(
            device, _centered_and_its_columns, columns, x, axes=axes, beside=beside, along=last
        )()
    for ours, theirs in zip(beside, apart, strict=True):
        assert_same_bits(device.download(ours), device.download(theirs))
    assert_same_bits(device.download(columns), summed(device, apart[0], axes))
    totals = device.download(x).sum(-1, FLOAT64, keepdims=True)
    np.testing.assert_allclose(device.download(apart[1]), totals, atol=1e-4)
