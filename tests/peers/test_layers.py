"""The layers of real models beside Paddle's or torch's, forward and backward."""

import inspect
import warnings

import numpy as np
import pytest
import torch

import dualopt
from dualopt import nn

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import paddle

pytestmark = pytest.mark.filterwarnings("ignore:::paddle")

RNG = np.random.default_rng(0)
IMAGES, TOKENS = RNG.normal(size=(3, 4, 7, 6)), RNG.normal(size=(2, 5, 8))
MASK = RNG.random((2, 1, 5, 5)) < 0.6
MASK[..., 0] = True


def assert_close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-5 * max(1, abs(b).max()), strict=True)


def assert_as_paddle(make, x, call=lambda layer, x, library: layer(x)):
    """The output, all gradients and the state after it, from the same random weights."""
    ours, theirs = make(nn), make(paddle.nn)
    state = {k: RNG.uniform(0.1, 1, v.shape).astype("f") for k, v in theirs.state_dict().items()}
    state = {k: v if k == "_variance" else v - 0.55 for k, v in state.items()}
    results = []
    for library, layer in ((dualopt, ours), (paddle, theirs)):
        layer.set_state_dict(state)
        floats = x.dtype.kind == "f"
        given = library.to_tensor(x.astype("f") if floats else x, stop_gradient=not floats)
        out = call(layer, given, library)
        out.sin().sum().backward()
        tensors = [given, *layer.state_dict().values()]
        gradients = [t.grad for t in tensors if not t.stop_gradient]
        results.append([t.numpy() for t in (out, *tensors, *gradients)])
    assert_close(*results)


def evaluating(layer):
    layer.eval()
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda nn: nn.Conv2D(4, 5, 3),
        lambda nn: nn.Conv2D(4, 6, (2, 3), (2, 1), [1, 2], groups=2, bias_attr=False),
        lambda nn: nn.Conv2D(4, 4, 3, 2, [0, 1, 2, 3], 2, groups=4),
        lambda nn: nn.Conv2D(4, 2, 4, 3, "same"),
        lambda nn: nn.Conv2D(6, 2, 2, padding=[[0, 0], [1, 0], [2, 1], [0, 0]], data_format="NHWC"),
        lambda nn: nn.Conv2D(4, 2, 3, padding=2, padding_mode="reflect"),
        lambda nn: nn.Conv2D(4, 2, 3, padding=1, padding_mode="replicate"),
        lambda nn: nn.Conv2D(4, 2, 3, padding=1, padding_mode="circular"),
        lambda nn: nn.MaxPool2D(2),
        lambda nn: nn.MaxPool2D(3, 2, 1, ceil_mode=True),
        lambda nn: nn.MaxPool2D((2, 3), 2, "SAME", data_format="NHWC"),
        lambda nn: nn.AvgPool2D(2, ceil_mode=True),
        lambda nn: nn.AvgPool2D(3, 2, 1),
        lambda nn: nn.AvgPool2D(3, 2, 1, exclusive=False),
        lambda nn: nn.AvgPool2D(2, divisor_override=3),
        lambda nn: nn.AdaptiveAvgPool2D(1),
        lambda nn: nn.AdaptiveAvgPool2D([3, None]),
        lambda nn: nn.AdaptiveAvgPool2D([3, 4], "NHWC"),
        lambda nn: nn.BatchNorm2D(4, momentum=0.75),
        lambda nn: nn.BatchNorm2D(6, data_format="NHWC"),
        lambda nn: nn.BatchNorm2D(4, use_global_stats=True),
        lambda nn: evaluating(nn.BatchNorm2D(4)),
        lambda nn: nn.BatchNorm(4, "relu"),
        lambda nn: nn.LayerNorm(6),
        lambda nn: nn.LayerNorm([7, 6], 2.0**-10, bias_attr=False),
        lambda nn: evaluating(nn.Dropout(0.25, mode="downscale_in_infer")),
    ],
)
def test_a_layer_on_images_agrees_with_paddle(make):
    assert_as_paddle(make, IMAGES)


@pytest.mark.parametrize("shape", [(2, 5, 8), (16, 5)])
def test_batch_norm_1d_agrees_with_paddle(shape):
    assert_as_paddle(lambda nn: nn.BatchNorm1D(5), TOKENS.reshape(shape))


@pytest.mark.parametrize("padding", [None, 1, -1])
def test_an_embedding_agrees_with_paddle(padding):
    assert_as_paddle(lambda nn: nn.Embedding(4, 3, padding), np.array([[0, 1, 1], [3, 3, 0]]))


@pytest.mark.parametrize("mask", [None, MASK, MASK.astype("int64"), MASK.astype("f") * 2])
@pytest.mark.parametrize(
    "make",
    [
        lambda nn: nn.MultiHeadAttention(8, 2),
        lambda nn: nn.TransformerEncoderLayer(8, 4, 12, 0.0),
        lambda nn: nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 6, 0.0, "gelu", normalize_before=True),
            2,
            nn.LayerNorm(8),
        ),
    ],
)
def test_attention_agrees_with_paddle(make, mask):
    def call(layer, x, library):
        name = "attn_mask" if hasattr(layer, "q_proj") else "src_mask"
        return layer(x, **{name: None if mask is None else library.to_tensor(mask)})

    assert_as_paddle(make, TOKENS, call)


def test_cross_attention_and_its_weights_agree_with_paddle():
    def call(layer, x, library):
        out, weights = layer(x, x[:, :3, :4], x[:, 2:, :6])
        return library.concat([out.flatten(), weights.flatten()])

    assert_as_paddle(lambda nn: nn.MultiHeadAttention(8, 2, 0.0, 4, 6, True), TOKENS, call)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            lambda F, x: F.scaled_dot_product_attention(
                x, x[:, :, :1], x[:, :, 1:2], is_causal=True, scale=0.3
            ).transpose([0, 2, 1, 3]),
            lambda F, x: F.scaled_dot_product_attention(
                *(t.transpose(1, 2) for t in (x, x[:, :, :1], x[:, :, 1:2])),
                is_causal=True,
                scale=0.3,
                enable_gqa=True,
            ),
        ),
        (
            lambda F, x: (
                sum(F.max_pool2d(x.round(), 2, 2, 1, True, True))
                + F.max_pool2d(x, 2, 2, 1, ceil_mode=True)
            ),
            lambda F, x: (
                sum(F.max_pool2d(x.round(), 2, 2, 1, 1, True, True))
                + F.max_pool2d(x, 2, 2, 1, ceil_mode=True)
            ),
        ),
        (
            lambda F, x: F.avg_pool2d(x, 3, 3, 1, True, False),
            lambda F, x: F.avg_pool2d(x, 3, 3, 1, True, True),
        ),
        (lambda F, x: x.tril(1) - x.triu(-2) * 2,) * 2,
    ],
)
def test_a_function_agrees_with_torch(ours, theirs):
    x, y = dualopt.to_tensor(IMAGES, stop_gradient=False), torch.tensor(IMAGES, requires_grad=True)
    a, b = ours(nn.functional, x), theirs(torch.nn.functional, y)
    for out in (a, b):
        out.sin().sum().backward()
    assert_close([a.numpy(), x.grad.numpy()], [b.detach().numpy(), y.grad.numpy()])


@pytest.mark.parametrize(
    "name",
    """Embedding LayerNorm Dropout MultiHeadAttention TransformerEncoderLayer TransformerEncoder
    Conv2D MaxPool2D AvgPool2D AdaptiveAvgPool2D BatchNorm BatchNorm1D BatchNorm2D""".split(),  # noqa: SIM905
)
def test_a_layer_takes_paddles_arguments_in_paddles_order(name):
    ours, theirs = (
        [n for n in inspect.signature(getattr(module, name).__init__).parameters if n[0] != "_"]
        for module in (nn, paddle.nn)
    )
    assert ours[: len(theirs)] == theirs
