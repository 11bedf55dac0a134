"""Products match a float64 formula however their operands lie, and leave one set of bits."""

import numpy as np
import pytest

import dualopt
from dualopt import amp, jit, nn
from dualopt.kernels.dtypes import as_dtype
from dualopt.kernels.places import device_at
from tests.bits import assert_same_bits

ROUNDING = {"float64": 2.0**-53, "float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def _flipped(shape):
    return (*shape[:-2], *shape[:-3:-1])


def _shifted(items):
    return lambda make, s: make((int(np.prod(s)) + items,))[items:].reshape(list(s))


LAYOUTS = {
    "dense": lambda make, s: make(s),
    "transposed": lambda make, s: make(_flipped(s)).transpose(_flipped(range(len(s)))),
    "unaligned": _shifted(1),
    "barely aligned": _shifted(8),
    "with gaps": lambda make, s: make((*s[:-1], s[-1] + 9))[..., 1 : s[-1] + 1],
    "backwards": lambda make, s: make(s)[..., ::-1, :],
    "repeated": lambda make, s: make((1, *s[1:])).expand(list(s)),
}
SHAPES = [
    ((7, 13), (13, 5)),
    ((16, 40), (40, 24)),
    ((1, 13), (13, 1)),
    ((5, 1), (1, 3)),
    ((3, 5, 33), (33, 6)),
    ((5, 7), (3, 7, 2)),
    ((3, 1, 7), (3, 7, 5)),
    ((2, 1, 4, 3), (3, 3, 5)),
]


def maker(dtype, seed=0):
    rng = np.random.default_rng(seed)
    return lambda shape: dualopt.to_tensor(rng.standard_normal(shape).astype(as_dtype(dtype)))


def wide(x):
    return x.numpy().astype(np.float64)


def assert_is_product(out, x, y, bias=None):
    """Within the error of float32 (or float64) sums, and of rounding before and after the bias."""
    dtype, a, b, shift = out.dtype.name, wide(x), wide(y), 0 if bias is None else wide(bias)
    product, summing = a @ b, min(ROUNDING[dtype], ROUNDING["float32"])
    bound = 2 * (a.shape[-1] + 1) ** 0.5 * summing * (abs(a) @ abs(b) + abs(shift))
    bound += 1.01 * ROUNDING[dtype] * (abs(product) + abs(product + shift))
    bound += 2.0**-24 * (dtype == "float16")  # its subnormal numbers
    assert out.shape == list(product.shape) and out.dtype == x.dtype
    assert (abs(wide(out) - (product + shift)) <= bound).all()


def check_layouts(dtype, shapes):
    make, layouts = maker(dtype), list(LAYOUTS.values())
    for turn, (left, right) in enumerate(shapes):
        for at, layout in enumerate(layouts):
            x, y = layout(make, left), layouts[(at + turn) % len(layouts)](make, right)
            assert_is_product(x @ y, x, y)
            if len(right) == 2:
                bias = make((2 * right[1] + 1,))[1::2] if at % 2 else make(right[1:])
                assert_is_product(nn.functional.linear(x, y, bias), x, y, bias)


@pytest.mark.parametrize("dtype", ROUNDING)
def test_a_product_matches_the_formula_however_its_operands_lie(dtype):
    check_layouts(dtype, SHAPES)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 5, 33), (33, 8)),
        pytest.param(((1, 1024), (1024, 512)), marks=pytest.mark.not_emulated),
        pytest.param(((64, 2048), (2048, 72)), marks=pytest.mark.not_emulated),
    ],
    ids=["stack", "row", "long"],
)
def test_capture_keeps_a_products_bits_though_it_moves_the_operands(shapes, dtype):
    make, captured = maker(dtype), jit.to_static(lambda x, y: x @ y)
    for layout in LAYOUTS.values():
        x, y = (layout(make, shape) for shape in shapes)
        assert_same_bits([captured(x, y) for _ in range(3)], [x @ y] * 3)


@pytest.mark.not_emulated
def test_a_large_product_with_an_odd_side_matches_the_formula_forward_and_backward():
    make = maker("bfloat16")
    x, table, bias, slopes = make((512, 256)), make((8193, 256)), make((8193,)), make((512, 8193))
    x.stop_gradient = table.stop_gradient = False
    out = nn.functional.linear(x, table.T, bias)
    out.backward(slopes)
    assert_is_product(out, x, table.T, bias)
    assert_is_product(x.grad, slopes, table)
    assert_is_product(table.grad, slopes.T, x)


@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool"])
def test_integers_and_booleans_multiply_as_in_numpy(dtype):
    a, b = (np.random.default_rng(0).integers(200, size=s) % 97 for s in ((2, 3, 4), (5, 4)))
    a, b = (a > 60, b > 60) if dtype == "bool" else (a.astype(dtype), b.astype(dtype))
    assert_same_bits(dualopt.to_tensor(a) @ dualopt.to_tensor(b).T, a @ b.T)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_product_without_terms_is_its_bias_and_one_without_rows_is_empty(dtype):
    make = maker(dtype)
    x, y, bias = make((2, 3, 0)), make((0, 4)), make((4,))
    assert (x @ y).tolist() == np.zeros((2, 3, 4)).tolist()
    assert nn.functional.linear(x, y, bias).tolist() == [[bias.tolist()] * 3] * 2
    assert (make((0, 2, 3)) @ make((3, 4))).shape == [0, 2, 4]


@pytest.mark.parametrize("right", [(6, 4), (2, 6, 4)])
def test_a_result_with_gaps_is_filled_and_its_gaps_are_left(right):
    make, device = maker("float32"), device_at(None)
    x, y, bias, whole = make((2, 3, 6)), make(right), make((4,)), dualopt.full([2, 5, 7], 9.0)
    with device.active():
        device.product(whole._data[:, 1:4, 2:6], x._data, y._data, bias._data)()
    assert_is_product(whole[:, 1:4, 2:6], x, y, bias)
    assert (whole.numpy() == 9).sum() == 70 - 24


def test_a_linear_layer_under_auto_cast_is_one_op_on_half_precision_operands():
    layer = nn.Linear(8, 4)
    forward = jit.to_static(amp.auto_cast(dtype="bfloat16")(layer.forward))
    steps = forward.program(dualopt.ones([2, 3, 8]))._instructions
    (product,) = (step for step in steps if step.op.name != "cast")
    assert [x.dtype.name for x in product.inputs] == ["bfloat16"] * 3


@pytest.fixture
def tf32_off_afterwards():
    yield
    amp.set_tf32(False)


@pytest.mark.usefixtures("tf32_off_afterwards")
def test_tf32_is_off_until_it_is_turned_on_and_a_captured_function_follows_it():
    make = maker("float32")
    x, y = make((256, 128)), make((128, 256))
    x.stop_gradient = False

    def results(multiply):
        x.clear_grad()
        out = multiply(x, y)
        out.backward(out.detach())
        return [out.detach(), x.grad.clone()]

    captured, seen = jit.to_static(lambda x, y: x @ y), []
    assert not amp.get_tf32()
    for enabled in (False, True, False):
        amp.set_tf32(enabled)
        seen.append(results(dualopt.matmul))
        assert_same_bits([results(captured) for _ in range(3)], [seen[-1]] * 3)
    assert_is_product(seen[0][0], x, y)
    assert_same_bits(seen[2], seen[0])
    device, error = device_at(None), abs(wide(seen[1][0]) - wide(seen[0][0])).max()
    has_tf32 = not device.is_host and int(device.architecture[3:]) >= 80
    assert 1e-3 < error < 0.1 if has_tf32 else error == 0


def test_tf32_cannot_be_switched_inside_a_captured_function():
    with pytest.raises(RuntimeError, match="set_tf32 inside a to_static function"):
        jit.to_static(lambda x: amp.set_tf32(True))(dualopt.ones([1]))
    assert not amp.get_tf32()
