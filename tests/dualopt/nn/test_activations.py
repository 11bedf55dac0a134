"""Activations follow their formulas, as functions and as layers, in both modes."""

import math

import numpy as np
import pytest

import dualopt
from dualopt import nn
from dualopt.nn import functional as F
from tests.bits import assert_same_bits
from tests.dualopt.nn.checks import assert_gradient_matches_differences, assert_modes_agree

X = np.array([[-7.0, -1.5, -0.1], [0.3, 2.5, 8.0]])
SOFTMAX = np.exp(X) / np.exp(X).sum(0)
CUBIC = math.sqrt(2 / math.pi) * (X + 0.044715 * X**3)
CASES = [
    ("ReLU", "relu", (), np.maximum(X, 0)),
    ("ReLU6", "relu6", (), np.clip(X, 0, 6)),
    ("LeakyReLU", "leaky_relu", (0.2,), np.maximum(X, 0.2 * X)),
    ("ELU", "elu", (0.5,), np.where(X > 0, X, 0.5 * np.expm1(X))),
    ("GELU", "gelu", (), X * np.vectorize(math.erfc)(-X / math.sqrt(2)) / 2),
    ("GELU", "gelu", (True,), X / (1 + np.exp(-2 * CUBIC))),
    ("Silu", "silu", (), X / (1 + np.exp(-X))),
    ("Sigmoid", "sigmoid", (), 1 / (1 + np.exp(-X))),
    ("Tanh", "tanh", (), np.tanh(X)),
    ("Softplus", "softplus", (2, 4), np.where(2 * X > 4, X, np.log1p(np.exp(2 * X)) / 2)),
    ("Softmax", "softmax", (0,), SOFTMAX),
    ("LogSoftmax", "log_softmax", (0,), np.log(SOFTMAX)),
]


@pytest.mark.parametrize(("layer", "function", "options", "expected"), CASES)
def test_an_activation_follows_its_formula(layer, function, options, expected):
    activation, x = getattr(nn, layer)(*options), dualopt.to_tensor(X)
    np.testing.assert_allclose(activation(x).numpy(), expected, rtol=1e-10, atol=1e-14)
    assert_same_bits(getattr(F, function)(x, *options), activation(x))
    assert_gradient_matches_differences(activation, X)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(("layer", "options"), [(case[0], case[2]) for case in CASES])
def test_an_activation_keeps_its_dtype_and_its_bits_in_both_modes(layer, options, dtype):
    activation, x = getattr(nn, layer)(*options), X.astype(dtype)
    assert activation(dualopt.to_tensor(x)).dtype == dtype
    assert_modes_agree(activation, x)


@pytest.mark.parametrize(("function", "slopes"), [(F.elu, [0, 1, 1]), (F.softplus, [0, 0.5, 1])])
def test_large_inputs_give_finite_gradients(function, slopes):
    x = dualopt.to_tensor([-1e4, 0.0, 1e4], stop_gradient=False)
    function(x).backward()
    assert x.grad.tolist() == slopes


def test_silu_in_place_overwrites_its_input():
    x = dualopt.to_tensor(X)
    expected = F.silu(x, "named")
    assert nn.Silu(inplace=True)(x) is x
    assert_same_bits(x, expected)


def test_options_that_cannot_be_honoured_are_refused():
    with pytest.raises(ValueError, match="inplace=True is not supported"):
        nn.Silu(inplace=True)(dualopt.Parameter([1.0]))
    with pytest.raises(ValueError, match="beta must not be 0"):
        F.softplus(dualopt.ones([1]), beta=0)
