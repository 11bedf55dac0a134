"""Recurrent layers, padding, normalization, losses and hooks beside Paddle's, with gradients."""

import inspect
import operator
import warnings

import numpy as np
import pytest
import torch

import dualopt
from dualopt import nn
from dualopt.nn import functional as F

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import paddle

pytestmark = pytest.mark.filterwarnings("ignore:::paddle")

RNG = np.random.default_rng(0)
X, IMAGES = RNG.normal(size=(3, 4, 6)), RNG.normal(size=(3, 4, 5, 6))
SHARES, WEIGHTS = RNG.uniform(0.01, 0.99, X.shape), RNG.uniform(0.5, 2, 6)
SHARES[0, 0, :2] = 0, 1
CLASSES, LENGTHS = RNG.integers(4, size=(3, 6)), np.array([2, 4, 1])


@pytest.fixture(autouse=True)
def _float64():
    for library in (dualopt, paddle):
        library.set_default_dtype("float64")
    yield
    paddle.set_default_dtype("float32")


def leaves(nest):
    return [x for part in nest for x in leaves(part)] if isinstance(nest, list | tuple) else [nest]


def assert_as_paddle(make, *arrays, call=lambda layer, *inputs: layer(*inputs), free=1):
    """The outputs, and the gradients of the parameters and of the first `free` arrays."""
    ours, theirs = make(dualopt), make(paddle)
    state, drawn, results = theirs.state_dict(), {}, []
    assert list(ours.state_dict()) == list(state)
    for p in theirs.parameters():
        drawn[p.name] = RNG.uniform(-0.7, 0.7, p.shape) * (not p.stop_gradient)
    for library, layer in ((dualopt, ours), (paddle, theirs)):
        layer.set_state_dict({key: drawn[p.name] for key, p in state.items()})
        inputs = [library.to_tensor(a, stop_gradient=k >= free) for k, a in enumerate(arrays)]
        outputs = leaves(call(layer, *inputs))
        sum((out * (k + 1)).sin().sum() for k, out in enumerate(outputs)).backward()
        trained = [t for t in (*inputs, *layer.state_dict().values()) if not t.stop_gradient]
        results.append([t.numpy() for t in (*outputs, *(t.grad for t in trained))])
    for a, b in zip(*results, strict=True):
        np.testing.assert_allclose(a, b, 1e-9, 1e-11, strict=True)


def assert_function_as_paddle(function, *arrays):
    def call(layer, x, *rest):
        return function((paddle.nn if isinstance(x, paddle.Tensor) else nn).functional, x, *rest)

    assert_as_paddle(lambda library: library.nn.Identity(), *arrays, call=call)


def paired(kind, h, c):
    return (h, c) if kind.startswith("LSTM") else h


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "SimpleRNN"])
@pytest.mark.parametrize(("direction", "time_major"), [("forward", True), ("bidirect", False)])
def test_a_recurrent_stack_agrees(kind, direction, time_major):
    def make(library):
        return getattr(library.nn, kind)(6, 5, 2, direction, time_major)

    def call(layer, x, states, lengths=None):
        return layer(x, paired(kind, states[0], states[1]), lengths)

    x = X.swapaxes(0, 1) if time_major else X
    states = RNG.normal(size=(2, 2 if direction == "forward" else 4, 3, 5))
    assert_as_paddle(make, x, LENGTHS, call=lambda layer, x, lengths: layer(x, None, lengths))
    # Going backward with both options, Paddle's gradients differ from its own finite differences.
    assert_as_paddle(make, x, states, *[LENGTHS][: direction == "forward"], call=call, free=2)


def stepwise(layer):
    """Have Paddle call its cells. Its fused kernel needs both biases, and training mode."""
    layer.could_use_cudnn = False
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda do: do.nn.SimpleRNN(6, 5, activation="relu"),
        lambda do: do.nn.GRU(6, 5, 2, dropout=1.0),
        lambda do: do.nn.LSTM(6, 5, proj_size=3),
        lambda do: stepwise(do.nn.LSTM(6, 5, bias_hh_attr=False)),
        lambda do: stepwise(do.nn.LSTM(6, 5, 2, dropout=0.5).eval()),
    ],
)
def test_a_stacks_options_agree(make):
    assert_as_paddle(make, X)


def test_projecting_cells_load_by_their_paths():
    """Paddle gives the flat names, such as `weight_ih_l1`, to other tensors of such a stack."""
    ours, theirs = (module.LSTM(6, 5, 2, "bidirect", proj_size=3) for module in (nn, paddle.nn))
    state = {key: p.numpy() for key, p in theirs.state_dict().items() if "." in key}
    ours.set_state_dict(state, strict=False)
    found = leaves(ours(dualopt.to_tensor(X))), leaves(theirs(paddle.to_tensor(X)))
    for a, b in zip(*found, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), 1e-9, strict=True)


@pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell", "SimpleRNNCell"])
def test_a_cell_agrees_alone_and_over_a_sequence(kind):
    def cell(library):
        return getattr(library.nn, kind)(6, 5)

    def step(layer, x, states):
        return layer(x, paired(kind, states[0], states[1]))

    def walk(layer, x, lengths):
        outputs, states = layer(x, sequence_length=lengths)
        return [outputs[k, :length] for k, length in enumerate(LENGTHS)], states

    assert_as_paddle(cell, X[:, 0])
    assert_as_paddle(cell, X[:, 0], RNG.normal(size=(2, 3, 5)), call=step, free=2)
    assert_as_paddle(lambda do: do.nn.RNN(cell(do), True, True), X)
    assert_as_paddle(lambda do: do.nn.BiRNN(cell(do), cell(do)), X, LENGTHS, call=walk)


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda do: do.nn.Conv1D(4, 5, 3), X),
        (lambda do: do.nn.Conv1D(4, 6, [2], 2, [1, 2], 2, 2, bias_attr=False), X),
        (lambda do: do.nn.Conv1D(4, 2, 4, 3, "same"), X),
        (lambda do: do.nn.Conv1D(6, 2, 2, padding=1, data_format="NLC"), X),
        (lambda do: do.nn.Conv1D(4, 2, 3, padding=2, padding_mode="reflect"), X),
        (lambda do: do.nn.Conv1D(4, 2, 3, padding=1, padding_mode="replicate"), X),
        (
            lambda do: do.nn.Conv1D(6, 2, 3, 1, 2, padding_mode="circular", data_format="NLC"),
            X,
        ),
        (lambda do: do.nn.GroupNorm(2, 4), IMAGES),
        (lambda do: do.nn.GroupNorm(3, 6, 0.25, data_format="NHWC"), IMAGES),
        (lambda do: do.nn.GroupNorm(4, 4, bias_attr=False, data_format="NCL"), X),
        (lambda do: do.nn.GroupNorm(2, 6), X[0]),
        (lambda do: do.nn.Pad1D([1, 2], "reflect", data_format="NLC"), X),
        (lambda do: do.nn.Pad2D(2, value=1.5), IMAGES),
    ],
)
def test_a_layer_agrees(make, x):
    assert_as_paddle(make, x)


@pytest.mark.in_turns("mode")
@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    ("x", "widths", "data_format"),
    [
        (X, [2, 5], None),
        (X, [0, 3], "NLC"),
        (IMAGES, [1, 2, 3, 0], "NCHW"),
        (IMAGES, [1, 2, 3, 0], "NHWC"),
        (IMAGES[None], [1, 0, 2, 1, 0, 3], None),
        (IMAGES[None], [1, 0, 2, 1, 0, 2], "NDHWC"),
    ],
)
def test_pad_agrees(x, widths, data_format, mode):
    assert_function_as_paddle(lambda F, x: F.pad(x, widths, mode, data_format=data_format), x)


@pytest.mark.parametrize(
    "function",
    [
        lambda F, x: F.pad(x, [1, 0, 0, 2, 3, 1], value=2.5),
        lambda F, x: F.pad(x, [1, 0, 0, 2, 3, 1], pad_from_left_axis=False),
        lambda F, x: F.pad(x, [1, 0, 0, 2]),
        lambda F, x: F.pad(x[0], [1, 2]),
        lambda F, x: F.pad(x[0], [1, 2, 0, 3]),
        lambda F, x: F.pad(x[None], [1, 2]),
        lambda F, x: F.pad(x, [8, 13], "circular"),
        lambda F, x: F.pad(x, [8, 13], "replicate"),
        lambda F, x: F.normalize(x),
        lambda F, x: F.normalize(x, 1, -1),
        lambda F, x: F.normalize(x, 4, 0),
        lambda F, x: F.normalize(x, np.inf, 2),
        lambda F, x: F.square_error_cost(x, x * x),
    ],
)
def test_a_function_agrees(function):
    assert_function_as_paddle(function, X)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
def test_a_negative_width_cuts_as_in_torch(mode):
    ours = F.pad(dualopt.to_tensor(IMAGES), [-1, 2, 3, -2], mode)
    theirs = torch.nn.functional.pad(torch.tensor(IMAGES), [-1, 2, 3, -2], mode)
    np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)


@pytest.mark.parametrize("shape", [[6], [4, 6]])
def test_rms_norm_agrees(shape):
    """Paddle has its kernel only for GPUs, so there the formula is written out."""
    weight, axes, found = RNG.normal(size=shape), list(range(-len(shape), 0)), []

    def formula(x, w):
        return x * paddle.rsqrt((x * x).mean(axes, keepdim=True) + 0.25) * w

    for library, function in [
        (dualopt, lambda x, w: F.rms_norm(x, shape, w, 0.25)[0]),
        (paddle, formula),
    ]:
        x, w = (library.to_tensor(a, stop_gradient=False) for a in (X, weight))
        (out := function(x, w)).sin().sum().backward()
        found.append([t.numpy() for t in (out, x.grad, w.grad)])
    x, w = (torch.tensor(a, requires_grad=True) for a in (X, weight))
    (out := torch.nn.functional.rms_norm(x, shape, w, 0.25)).sin().sum().backward()
    for ours, *theirs in zip(*found, (out.detach(), x.grad, w.grad), strict=True):
        np.testing.assert_allclose([ours] * 2, theirs, 1e-11, 1e-13)


@pytest.mark.in_turns("reduction")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("name", "options", "x", "label"),
    [
        ("L1Loss", {}, X, SHARES),
        ("SmoothL1Loss", {"delta": 0.5}, X, SHARES),
        ("SmoothL1Loss", {"delta": 0.5, "is_huber": False}, X, SHARES),
        ("BCELoss", {}, SHARES[1:], SHARES[:2]),
        ("BCELoss", {"weight": WEIGHTS}, SHARES[1:], SHARES[:2].round()),
        ("BCEWithLogitsLoss", {}, X * 9, np.where(X > 1, -100, SHARES)),
        ("BCEWithLogitsLoss", {"weight": WEIGHTS}, X, SHARES),
        ("BCEWithLogitsLoss", {"pos_weight": WEIGHTS}, X, SHARES),
        ("KLDivLoss", {}, X, SHARES),
        ("KLDivLoss", {"log_target": True}, X, -SHARES),
        ("NLLLoss", {}, X[..., 0], CLASSES[:, 0]),
        ("NLLLoss", {"weight": WEIGHTS[:4], "ignore_index": 2}, X[..., 0], CLASSES[:, 0]),
        ("NLLLoss", {"weight": WEIGHTS[:4]}, X.reshape(3, 4, 2, 3), CLASSES.reshape(3, 2, 3)),
    ],
)
def test_a_loss_agrees(name, options, x, label, reduction):
    def make(library):
        given = {k: library.to_tensor(v) if np.ndim(v) else v for k, v in options.items()}
        return getattr(library.nn, name)(reduction=reduction, **given)

    assert_as_paddle(make, x, label)


def test_the_mean_divergence_of_a_batch_agrees():
    assert_as_paddle(lambda do: do.nn.KLDivLoss("batchmean"), X, SHARES)


def test_a_parameter_list_and_hooks_agree():
    def make(library):
        class Scaled(library.nn.Layer):
            def forward(self, x, shift=0.0):
                return x * self.factors[0] + self.factors[1] * (shift + len(self.factors))

        layer = Scaled()
        layer.factors = library.nn.ParameterList([layer.create_parameter([6])])
        layer.factors.append(layer.create_parameter([1]))
        layer.register_forward_pre_hook(lambda layer, inputs: inputs[0].tanh())
        layer.register_forward_pre_hook(
            lambda layer, inputs, kwargs: ((inputs[0] * 3,), {"shift": 0.5}),
            prepend=True,
            with_kwargs=True,
        )
        layer.register_forward_post_hook(lambda layer, inputs, out: out * inputs[0])
        layer.register_forward_post_hook(lambda layer, inputs, out: out * 0).remove()
        layer.register_forward_post_hook(lambda layer, inputs, out: out + 1, prepend=True)
        return layer

    assert_as_paddle(make, X)


LAYERS = """LSTM GRU SimpleRNN LSTMCell GRUCell SimpleRNNCell RNN BiRNN Conv1D GroupNorm Pad1D Pad2D
ParameterList BCELoss BCEWithLogitsLoss L1Loss SmoothL1Loss NLLLoss KLDivLoss LSTM.forward
Layer.register_forward_pre_hook Layer.register_forward_post_hook Layer.train
initializer.Orthogonal"""
FUNCTIONS = """pad conv1d group_norm rms_norm binary_cross_entropy binary_cross_entropy_with_logits
l1_loss smooth_l1_loss nll_loss kl_div normalize"""


@pytest.mark.parametrize("path", [*LAYERS.split(), *(f"functional.{f}" for f in FUNCTIONS.split())])
def test_the_arguments_are_paddles(path):
    ours, theirs = (
        [
            (p.name, p.default, p.kind)
            for p in inspect.signature(operator.attrgetter(path)(module)).parameters.values()
        ]
        for module in (nn, paddle.nn)
    )
    assert ours == theirs
