"""Convolution, pooling and batch normalization against float64 formulas, in any layout."""

from itertools import product

import numpy as np
import pytest

import dualopt as do
from dualopt import jit, nn, optimizer, static
from dualopt.kernels import convolution
from dualopt.kernels.cuda.paths import plain_path
from dualopt.nn import functional as F
from tests.bits import assert_same_bits
from tests.dualopt.nn.checks import assert_gradient_matches_differences

# Of the largest value. Half precision allows two roundings: a library's sum, and then the bias.
TOLERANCE = {"float64": 1e-13, "float32": 1e-5, "float16": 2.0**-9, "bfloat16": 2.0**-6}
large = pytest.mark.not_emulated


def drawn(dtype, *shapes):
    """Float64 arrays whose values `dtype` holds exactly."""
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype).astype("float64") for shape in shapes]


def in_format(x, form):
    return x if form == "NCHW" else np.ascontiguousarray(x.transpose(0, 2, 3, 1))


def laid_out(x, dtype, layout):
    """A tensor of these values that is dense, off alignment, gapped or with its axes reversed."""
    if layout == "unaligned":
        return do.to_tensor(np.append(0, x), dtype)[1:].reshape(x.shape)
    if layout == "gapped":
        return do.to_tensor(np.repeat(x, 2, -1), dtype)[..., ::2]
    if layout == "reversed":
        return do.to_tensor(x.T.copy(), dtype).transpose(list(range(x.ndim))[::-1])
    return do.to_tensor(x, dtype)


def with_gradients(function, g, *inputs):
    inputs = [x.detach() for x in inputs]
    for x in inputs:
        x.stop_gradient = False
    (out := function(*inputs)).backward(g)
    return [out, *(x.grad for x in inputs)]


def assert_close(found, expected, dtype):
    for ours, wanted in zip(found, expected, strict=True):
        limit = TOLERANCE[dtype] * abs(wanted).max(initial=0)
        np.testing.assert_allclose(ours.numpy().astype("float64"), wanted, 0, limit, strict=True)


def convolved(x, weight, bias, stride, padding, dilation, groups):
    """The result, a gradient for it, and the three that follow from that, one tap at a time."""
    (top, bottom, left, right), (outputs, inputs, *kernel) = padding, weight.shape
    padded = np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)])
    axes = list(zip(padded.shape[2:], kernel, stride, dilation, strict=True))
    counts = [(size - (k - 1) * d - 1) // s + 1 for size, k, s, d in axes]
    (g,) = drawn("bfloat16", (len(x), outputs, *counts))
    y, by_x, by_weight = np.zeros_like(g), np.zeros_like(padded), np.zeros_like(weight)
    for group, *tap in product(range(groups), *map(range, kernel)):
        made = slice(group * outputs // groups, (group + 1) * outputs // groups)
        steps = zip(tap, counts, stride, dilation, strict=True)
        seen = (slice(None), slice(group * inputs, (group + 1) * inputs))
        seen += tuple(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in steps)
        w = weight[made, :, *tap]
        y[:, made] += np.einsum("nchw,oc->nohw", padded[seen], w, optimize=True)
        by_x[seen] += np.einsum("nohw,oc->nchw", g[:, made], w, optimize=True)
        by_weight[made, :, *tap] = np.einsum(
            "nohw,nchw->oc", g[:, made], padded[seen], optimize=True
        )
    by_x = by_x[:, :, top : top + x.shape[2], left : left + x.shape[3]]
    return g, y + bias[:, None, None], by_x, by_weight, g.sum((0, 2, 3))


def check_convolution(dtype, form, layout, images, filters, stride, padding, dilation):
    x, weight, bias = drawn(dtype, images, filters, filters[:1])
    options = stride, padding, dilation, images[1] // filters[1]
    g, y, by_x, *by_weights = convolved(x, weight, bias, *options)
    given = [
        laid_out(a, dtype, layout) for a in (in_format(g, form), in_format(x, form), weight, bias)
    ]

    def run(*tensors):
        return with_gradients(lambda *inputs: F.conv2d(*inputs, *options, form), *tensors)

    found = run(*given)
    assert_close(found, [in_format(y, form), in_format(by_x, form), *by_weights], dtype)
    assert_same_bits(jit.to_static(run)(*given), found)


PLAIN, NONE = (1, 1), (0, 0, 0, 0)
CONVOLUTIONS = [
    ("bfloat16", "NCHW", "dense", (3, 3, 7, 5), (8, 3, 3, 3), PLAIN, (1, 1, 1, 1), PLAIN),
    ("bfloat16", "NHWC", "unaligned", (3, 6, 7, 9), (4, 3, 2, 3), (2, 1), (0, 1, 2, 1), (1, 2)),
    ("float32", "NCHW", "gapped", (2, 4, 8, 7), (8, 1, 3, 3), (2, 3), (2, 2, 0, 0), (2, 1)),
    *(
        pytest.param(case, marks=large)
        for case in [
            (
                "float16",
                "NCHW",
                "unaligned",
                (5, 8, 9, 9),
                (16, 8, 3, 3),
                (2, 2),
                (0, 1, 0, 1),
                PLAIN,
            ),
            ("float16", "NHWC", "reversed", (2, 1, 5, 1), (1, 1, 1, 1), PLAIN, NONE, PLAIN),
            ("float32", "NHWC", "dense", (1, 5, 12, 11), (7, 5, 7, 7), (2, 2), (3, 3, 3, 3), PLAIN),
            (
                "float32",
                "NCHW",
                "reversed",
                (4, 3, 8, 8),
                (5, 3, 1, 1),
                (3, 3),
                (2, 2, 2, 2),
                PLAIN,
            ),
            ("float64", "NCHW", "dense", (2, 4, 9, 8), (6, 2, 6, 6), PLAIN, (1, 2, 3, 0), PLAIN),
            ("bfloat16", "NCHW", "gapped", (2, 16, 3, 3), (8, 16, 3, 3), PLAIN, NONE, PLAIN),
            (
                "bfloat16",
                "NCHW",
                "dense",
                (3, 16, 11, 13),
                (16, 1, 3, 3),
                PLAIN,
                (2, 2, 2, 2),
                (2, 2),
            ),
            (
                "bfloat16",
                "NCHW",
                "dense",
                (9, 64, 16, 16),
                (32, 64, 3, 3),
                PLAIN,
                (1, 1, 1, 1),
                PLAIN,
            ),
            (
                "float32",
                "NCHW",
                "dense",
                (9, 32, 16, 16),
                (32, 32, 3, 3),
                PLAIN,
                (1, 1, 1, 1),
                PLAIN,
            ),
        ]
    ),
]


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_a_convolution_and_its_gradients_match_the_formula_in_both_modes(case):
    check_convolution(*case)


@pytest.mark.parametrize("form", ["NCHW", pytest.param("NHWC", marks=large)])
def test_the_plain_path_takes_a_batch_in_rounds(form, monkeypatch):
    for limit in ("_HOST_SCRATCH", "_GPU_SCRATCH"):
        monkeypatch.setattr(convolution, limit, 2000)
    with plain_path(True):
        sizes = (5, 4, 5, 4), (6, 2, 3, 3)
        check_convolution("bfloat16", form, "dense", *sizes, PLAIN, (1, 1, 1, 1), PLAIN)


@large
@pytest.mark.parametrize("shape", [(0, 2, 3, 3), (2, 2, 0, 3)])
def test_empty_images_give_the_bias_and_no_gradient(shape):
    x, weight, bias = do.ones(shape), do.ones([3, 2, 2, 2]), do.to_tensor([1.0, 2, 3])
    y, by_x, by_weight, _ = with_gradients(
        lambda *a: F.conv2d(*a, padding=1), None, x, weight, bias
    )
    assert (y == bias.reshape([3, 1, 1])).all() and not by_weight.any() and by_x.shape == x.shape
    for pool, value in ((F.max_pool2d, -np.inf), (F.avg_pool2d, np.nan)):
        y, by_x = with_gradients(lambda x, pool=pool: pool(x, 2, 1, 1), None, x)
        np.testing.assert_array_equal(y.numpy(), np.full((shape[0], 2, shape[2] + 1, 4), value))


def spans(size, kernel, stride, padding):
    starts = range(-padding, size + padding - kernel + 1, stride)
    return [slice(max(start, 0), start + kernel) for start in starts]


def tiles(size, count):
    return [slice(k * size // count, -(-(k + 1) * size // count)) for k in range(count)]


def pooled(x, rows, columns, largest):
    """The result, a gradient for it, the one that follows, and the largest values' positions."""
    (g,) = drawn("bfloat16", (*x.shape[:2], len(rows), len(columns)))
    y, mask, by_x = np.zeros_like(g), np.zeros(g.shape, "int32"), np.zeros_like(x)
    positions = np.arange(x[0, 0].size).reshape(x.shape[2:])
    for at in np.ndindex(g.shape):
        window = (*at[:2], rows[at[2]], columns[at[3]])
        mask[at] = positions[window[2:]].flat[x[window].argmax()]
        y[at] = x[window].max() if largest else x[window].mean()
        shares = positions[window[2:]] == mask[at] if largest else 1 / x[window].size
        by_x[window] += g[at] * shares
    return g, y, by_x, mask


@pytest.mark.parametrize(
    ("dtype", "form", "layout", "sizes"),
    [
        ("bfloat16", "NCHW", "dense", (2, 2, 0)),
        pytest.param("float32", "NHWC", "gapped", (3, 2, 1), marks=large),
        pytest.param("float16", "NCHW", "unaligned", (6, 1, 2), marks=large),
        pytest.param("float64", "NHWC", "reversed", (7, 1, 3), marks=large),
    ],
)
def test_pooling_and_its_gradients_match_the_formulas(dtype, form, layout, sizes):
    x = drawn(dtype, (2, 3, 9, 37))[0].round()  # with many ties
    given, windows = (
        laid_out(in_format(x, form), dtype, layout),
        [spans(n, *sizes) for n in (9, 37)],
    )
    counts = (2, 3) if sizes[0] > 3 else (5, 40)
    for function, covers, largest in [
        (lambda x: F.adaptive_avg_pool2d(x, counts, form), map(tiles, (9, 37), counts), False),
        (lambda x: F.avg_pool2d(x, *sizes, data_format=form), windows, False),
        (lambda x: F.max_pool2d(x, *sizes, data_format=form), windows, True),
    ]:
        g, *expected, mask = (in_format(a, form) for a in pooled(x, *covers, largest))
        assert_close(with_gradients(function, laid_out(g, dtype, layout), given), expected, dtype)
    found = F.max_pool2d(given, *sizes, return_mask=True, data_format=form)[1]
    np.testing.assert_array_equal(found.numpy(), mask, strict=True)


@pytest.mark.parametrize("kernel", [pytest.param(3, marks=large), 6])
def test_the_first_nan_wins_and_padding_never_does(kernel):
    x = np.full((1, 2, 7, 7), -np.inf)
    x[0, 0, 2, 3], x[0, 0, 3, 1], x[0, 0, 1, 1] = np.nan, np.nan, np.inf
    _, y, _, mask = pooled(x, *[spans(7, kernel, 1, 1)] * 2, True)
    found = F.max_pool2d(do.to_tensor(x, "float32"), kernel, 1, 1, True)
    for ours, expected in zip(found, (y, mask), strict=True):
        np.testing.assert_array_equal(ours.numpy(), expected)


@pytest.mark.parametrize(
    ("dtype", "form", "layout", "shape"),
    [
        ("bfloat16", "NCHW", "dense", (3, 5, 7, 3)),
        pytest.param("float32", "NHWC", "gapped", (3, 5, 7, 3), marks=large),
        pytest.param("float16", "NCHW", "unaligned", (33, 9, 17, 16), marks=large),
        pytest.param("float64", "NCHW", "reversed", (4, 1, 1, 2), marks=large),
    ],
)
def test_batch_norm_and_its_gradients_match_the_formula_in_both_modes(dtype, form, layout, shape):
    x, g, weight, bias = drawn(dtype, shape, shape, *[(shape[1], 1, 1)] * 2)
    x = (x + 30).astype(dtype).astype("float64")  # which a sum of plain squares would not survive
    mean, variance = (f(x, (0, 2, 3), keepdims=True) for f in (np.mean, np.var))
    standard = (x - mean) / np.sqrt(variance + 1e-5)
    by_weight, by_bias = ((g * t).sum((0, 2, 3), keepdims=True) for t in (standard, 1))
    by_x = (g - (by_bias + standard * by_weight) / x[:, 0].size) * weight / np.sqrt(variance + 1e-5)
    wide = "float64" if dtype == "float64" else "float32"

    def run(*tensors):
        running = do.zeros(shape[1:2], wide), do.ones(shape[1:2], wide)

        def normalize(x, *weights):
            return F.batch_norm(x, *running, *weights, True, 0.75, data_format=form)

        return [*with_gradients(normalize, *tensors), *running]

    given = [laid_out(in_format(a, form), dtype, layout) for a in (g, x)]
    given += [do.to_tensor(a.ravel(), wide) for a in (weight, bias)]
    found = run(*given)
    assert_close(found[:2], [in_format(a, form) for a in (standard * weight + bias, by_x)], dtype)
    vectors = by_weight, by_bias, mean / 4, 0.75 + variance / 4
    assert_close(found[2:], [a.ravel() for a in vectors], wide)
    assert_same_bits(jit.to_static(run)(*given), found)


@large
@pytest.mark.parametrize("at", range(5))
def test_with_given_statistics_every_input_has_its_gradient(at):
    arrays = [abs(a) + 0.5 for a in drawn("float64", (3, 2), *[(2,)] * 4)]
    tensors = list(map(do.to_tensor, arrays))
    assert_gradient_matches_differences(
        lambda x: F.batch_norm(*tensors[:at], x, *tensors[at + 1 :]), arrays[at]
    )


@large
def test_a_training_pass_may_come_between_an_evaluation_and_its_gradient():
    layer, x = nn.BatchNorm1D(1, epsilon=0), do.to_tensor([[1.0], [3.0]])
    out = layer.eval()(x)
    layer.train()(x)
    out.sum().backward()
    assert layer.weight.grad.item() == 4


def small_cnn():
    do.seed(0)
    stage = nn.Conv2D(3, 8, 3, padding=1), nn.BatchNorm2D(8), nn.ReLU(), nn.MaxPool2D(2)
    return nn.Sequential(*stage, nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(8, 4))


@large
def test_a_clone_for_evaluation_uses_the_running_statistics_that_training_left():
    (x,) = drawn("float32", (4, 3, 6, 6))
    with static.program_guard(main := static.Program(), static.Program()):
        model = small_cnn()
        out = model(static.data("x", [None, 3, 6, 6]))
        optimizer.SGD(0.1).minimize(out.square().mean())
    static.Executor().run(main, feed := {"x": x.astype("float32")}, out)
    (found,) = static.Executor().run(main.clone(for_test=True), feed, out)
    assert model[1]._mean.any()
    assert_same_bits(found, model.eval()(do.to_tensor(feed["x"])))


@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
def test_conv1d_correlates_each_sequence(data_format):
    x, weight = np.arange(7.0) ** 2, np.array([1.0, -2.0, 4.0])
    given = do.to_tensor(x.reshape((1, 1, 7) if data_format == "NCL" else (1, 7, 1)))
    out = F.conv1d(given, do.to_tensor(weight[None, None]), None, 2, [2, 1], 1, 1, data_format)
    assert_same_bits(out.flatten(), np.correlate(np.pad(x, (2, 1)), weight)[::2])
    with pytest.raises(ValueError, match=f"{data_format} has 3 axes"):
        nn.Conv1D(1, 1, 3, data_format=data_format)(given[0])
    with pytest.raises(ValueError, match="kernel_size must be an integer or a list of one"):
        nn.Conv1D(1, 1, (3, 3), data_format=data_format)
