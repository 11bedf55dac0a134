"""The layers of real models, by formulas and finite differences, and the mistakes they refuse."""

import numpy as np
import pytest

import dualopt as do
from dualopt import amp, nn, static
from dualopt.nn import functional as F
from tests.dualopt.nn.checks import assert_gradient_matches_differences, assert_modes_agree

RNG = np.random.default_rng(0)
IMAGES, FILTERS = RNG.normal(size=(2, 2, 5, 4)), RNG.normal(size=(4, 2, 2, 3))


def test_a_convolution_is_the_sum_over_its_windows():
    padded = np.pad(IMAGES, [(0, 0), (0, 0), (1, 0), (2, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, :, ::2, ::2]
    found = F.conv2d(*map(do.to_tensor, (IMAGES, FILTERS)), None, (1, 2), [1, 0, 2, 1], (2, 1))
    np.testing.assert_allclose(found.numpy(), np.einsum("nchwij,ocij->nohw", windows, FILTERS))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.conv2d(x, do.to_tensor(FILTERS[:, :1]), None, 2, "SAME", groups=2),
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: F.avg_pool2d(x, 2, 2, 1, data_format="NHWC"),
        lambda x: F.adaptive_avg_pool2d(x, [2, 3]),
        lambda x: F.batch_norm(x, do.zeros([2]), do.ones([2]), training=True).sin(),
        lambda x: F.layer_norm(x, [5, 4]),
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.5),
        lambda x: F.embedding(do.to_tensor([3, 1, 3, 0]), x.reshape([20, 4]), 1),
        lambda x: x.tril(1) + x.triu(),
    ],
)
def test_gradients_match_differences_and_modes_agree(function):
    assert_gradient_matches_differences(function, IMAGES)
    assert_modes_agree(function, IMAGES.astype("float32"))


def test_of_equal_values_the_first_gets_the_gradient_and_nan_wins():
    x = do.to_tensor([[[[1.0, 1.0, 2.0, np.nan]]]], stop_gradient=False)
    (out := F.max_pool2d(x, (1, 2))).sum().backward()
    assert np.isnan(out.numpy()).ravel().tolist() == [False, True]
    assert x.grad.flatten().tolist() == [1, 0, 0, 1]


def test_dropout_drops_its_share_along_its_axes_and_routes_the_gradient():
    x = do.to_tensor(np.ones((3, 4000), "float32"), stop_gradient=False)
    (out := F.dropout(x, 0.25, axis=1)).sum().backward()
    assert (out.numpy() == out.numpy()[0]).all() and (x.grad == out).all()
    assert (out == 0).mean().item() == pytest.approx(0.25, abs=0.025)
    assert out.mean().item() == pytest.approx(1, abs=0.04)
    assert not F.dropout(x, 1).any() and F.dropout(x, mode="downscale_in_infer").max() == 1


def test_running_statistics_skip_an_empty_batch_and_a_startup_program_resets_them():
    with static.program_guard(static.Program(), startup := static.Program()):
        layer = nn.BatchNorm1D(1, momentum=0.5)
    for rows in ([[0.0], [4.0]], np.zeros((0, 1), "float32")):
        layer(do.to_tensor(rows))
    assert [layer._mean.item(), layer._variance.item()] == [1, 2.5]
    static.Executor().run(startup)
    assert [layer._mean.item(), layer._variance.item()] == [0, 1] and "buffer" in str(startup)


def test_decoding_with_a_cache_equals_attention_under_a_causal_mask():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 4), 2).eval()
    x, steps = do.randn([2, 4, 8]), []
    cache = encoder.gen_cache(x)
    for at in range(4):
        out, cache = encoder(x[:, at : at + 1], None, cache)
        steps.append(out)
    whole = encoder(x, do.ones([4, 4], "bool").tril())
    np.testing.assert_allclose(do.concat(steps, 1).numpy(), whole.numpy(), atol=1e-5)
    attention = encoder.layers[0].self_attn
    fixed = attention.gen_cache(x, x, attention.StaticCache)
    assert (attention(x[:, :1], cache=fixed)[0] == attention(x[:, :1], x, x)).all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_decorating_spares_normalization_and_the_model_stays_in_half_precision(dtype):
    layers = [
        nn.Conv2D(2, 3, 2),
        nn.BatchNorm2D(3),
        nn.MaxPool2D(2),
        nn.AvgPool2D(1),
        nn.LayerNorm(1),
    ]
    model = amp.decorate(nn.Sequential(*layers), level="O2", dtype=dtype)
    (out := model(do.to_tensor(IMAGES, dtype))).sum().backward()
    assert out.dtype == dtype
    assert [p.grad.dtype for p in model.parameters()] == [dtype] * 2 + ["float32"] * 4


def test_a_layer_list_inserts_and_removes():
    first, second = nn.Linear(1, 1), nn.ReLU()
    layers = nn.LayerList([first])
    layers.insert(0, second)
    assert list(layers) == [second, first] and next(iter(layers.state_dict())) == "1.weight"
    with pytest.raises(TypeError, match="holds instances of Layer"):
        layers.insert(0, 3)
    assert layers.pop(0) is second and next(iter(layers.state_dict())) == "0.weight"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: nn.Embedding(3, 2)(do.to_tensor([-1])).numpy(), r"in \[0, 3\), got -1"),
        (lambda x: nn.Embedding(3, 2)(x), "must hold integers"),
        (lambda x: nn.Dropout(1.5), r"p must be in \[0, 1\]"),
        (lambda x: nn.LayerNorm(5)(x), "does not end in"),
        (lambda x: nn.Conv2D(3, 2, 1)(x), "has 2 channels"),
        (lambda x: nn.Conv2D(2, 2, 5)(x), "a window of 5 does not fit an axis of size 4"),
        (lambda x: nn.Conv2D(2, 3, 1, groups=2), "must divide"),
        (lambda x: nn.Conv2D(2, 2, 1, padding=[1, 2, 3]), "padding must be"),
        (lambda x: nn.MaxPool2D(2, padding=2), "less than kernel_size"),
        (lambda x: nn.AvgPool2D(2)(x[0]), "have 4 axes"),
        (lambda x: nn.BatchNorm2D(3)(x), "has 2 channels"),
        (lambda x: nn.BatchNorm1D(2)(x), r"takes \[2, 3\] axes"),
        (lambda x: nn.MultiHeadAttention(4, 3), "multiple of num_heads"),
        (lambda x: nn.MultiHeadAttention(4, 2)(x[0], attn_mask=x), "does not broadcast"),
        (lambda x: nn.TransformerEncoderLayer(4, 2, 4, activation="swish"), "activation must be"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        mistake(do.to_tensor(IMAGES, "float32"))
