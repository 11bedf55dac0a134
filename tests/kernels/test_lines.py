"""Line kernels give NumPy's values for any layout, and the same bits in each rendering."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dualopt
from dualopt.kernels.cpu.device import CPU
from dualopt.kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from dualopt.kernels.ir.access import index
from dualopt.kernels.ir.elementary import exp
from dualopt.kernels.ir.reductions import line_max, line_sum
from dualopt.kernels.ir.trace import where
from dualopt.kernels.pointwise import bind_pointwise
from tests.bits import assert_same_bits
from tests.kernels.harness import REFERENCE

FENCE = 40
LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.transpose(2, 1, 0),
    "sliced": lambda x: x[:, 1:, ::2],
    "reversed": lambda x: x[::-1, :, ::-1],
}


def fenced_result(device, formula, shape, dtype, *inputs, along=None):
    size = int(np.prod(shape))
    whole = device.upload(np.full(size + 2 * FENCE, 7, dtype))
    with device.active():
        out = whole[FENCE : FENCE + size].reshape(shape)
        bind_pointwise(device, formula, out, *inputs, along=along)()
    after = device.download(whole)
    assert (after[:FENCE] == 7).all() and (after[FENCE + size :] == 7).all()
    return after[FENCE : FENCE + size].reshape(shape)


def normal(*shape, dtype=FLOAT32):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


def chosen(x, y, keep, factor):
    return where(keep, x * factor + y, y)


def softmax(x):
    raised = exp(x - line_max(x))
    return raised / line_sum(raised)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16, FLOAT64], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_operands_of_any_layout_broadcast_as_in_numpy(device, layout, dtype):
    base = normal(3, 5, 70, dtype=dtype)
    x = LAYOUTS[layout](base)
    y, keep = normal(x.shape[-1], dtype=dtype), normal(x.shape[0], 1, 1) > 0
    wide = FLOAT64 if dtype == FLOAT64 else FLOAT32
    operands = (LAYOUTS[layout](device.upload(base)), device.upload(y), device.upload(keep))
    got = fenced_result(device, chosen, x.shape, dtype, *operands, wide.type(0.3))
    expected = np.where(keep, x.astype(wide) * wide.type(0.3) + y.astype(wide), y.astype(wide))
    assert_same_bits(got, expected.astype(dtype))


@pytest.mark.parametrize("along", [0, 1, 2])
@pytest.mark.parametrize("width", [1, 31, 32, 33, 100, 601])
def test_a_fold_along_any_axis_is_right_and_has_the_reference_bits_on_a_cpu(device, width, along):
    x = np.ascontiguousarray(np.moveaxis(normal(2, 3, width), 2, along))
    got = fenced_result(device, softmax, x.shape, FLOAT32, device.upload(x), along=along)
    if device.is_host:
        assert_same_bits(got, fenced_result(REFERENCE, softmax, x.shape, FLOAT32, x, along=along))
    raised = np.exp(x.astype(FLOAT64))
    np.testing.assert_allclose(got, raised / raised.sum(along, keepdims=True), rtol=2e-6)


@pytest.mark.parametrize("width", [0, 1, 45])
def test_a_result_may_have_one_value_for_each_line(device, width):
    x = normal(6, width, dtype=FLOAT64)
    got = fenced_result(device, line_sum, (6, 1), FLOAT64, device.upload(x), along=1)
    np.testing.assert_allclose(got, x.sum(1, keepdims=True), rtol=1e-12)


def test_index_counts_through_the_whole_result(device):
    got = fenced_result(device, index, (3, 9000), np.dtype("int64"))
    assert_same_bits(got, np.arange(27000).reshape(3, 9000))


@pytest.mark.parametrize("threads", [1, 3])
def test_long_work_is_shared_among_threads_with_the_same_bits(threads):
    dualopt.set_num_threads(threads)
    x = normal(700, 1001)
    got = fenced_result(CPU, softmax, x.shape, FLOAT32, x, along=1)
    for rows in (slice(0, 3), slice(697, 700)):
        alone = fenced_result(REFERENCE, softmax, (3, 1001), FLOAT32, x[rows], along=1)
        assert_same_bits(got[rows], alone)
    np.testing.assert_allclose(got.sum(1), 1, rtol=1e-5)


@settings(max_examples=100)
@given(st.data())
def test_random_shapes_and_strides_never_leave_the_result(data):
    shape = data.draw(st.lists(st.sampled_from([0, 1, 2, 5, 19]), max_size=3))

    def operand():
        sizes = [data.draw(st.sampled_from([1, size])) for size in shape]
        steps = [data.draw(st.sampled_from([1, 2, -1])) for _ in shape]
        base = normal(*(size * abs(step) for size, step in zip(sizes, steps, strict=True)))
        return base[(*(slice(None, None, step) for step in steps), ...)]

    x, y = operand(), operand()
    got = fenced_result(CPU, _difference, tuple(shape), FLOAT32, x, y)
    assert_same_bits(got, np.broadcast_to(x - y, shape))


def _difference(x, y):
    return x - y


def test_operands_that_do_not_fit_the_result_are_refused():
    with pytest.raises(ValueError, match="do not fit a result"):
        bind_pointwise(CPU, _difference, normal(1, 3), normal(4, 3), normal(3))
