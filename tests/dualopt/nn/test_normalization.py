"""RMS, group and unit normalization, against their formulas."""

import numpy as np
import pytest

import dualopt
from dualopt import nn
from dualopt.nn import functional as F
from tests.bits import assert_same_bits
from tests.dualopt.nn.checks import assert_gradient_matches_differences, assert_modes_agree

RNG = np.random.default_rng(0)
X, WEIGHT = RNG.normal(size=(2, 4, 3)), RNG.normal(size=(4, 3))


def test_rms_norm_follows_its_formula():
    out, factor = F.rms_norm(dualopt.to_tensor(X), [4, 3], dualopt.to_tensor(WEIGHT), 0.25)
    expected = 1 / np.sqrt((X * X).mean((1, 2)) + 0.25)
    np.testing.assert_allclose(factor.numpy(), expected, 1e-14, strict=True)
    np.testing.assert_allclose(out.numpy(), X * expected[:, None, None] * WEIGHT, 1e-14)


def test_rms_norm_has_its_gradients_in_both_modes():
    x, weight = dualopt.to_tensor(X), dualopt.to_tensor(WEIGHT)
    assert_gradient_matches_differences(lambda x: F.rms_norm(x, [4, 3], weight)[0], X)
    assert_gradient_matches_differences(lambda w: F.rms_norm(x, [4, 3], w)[0], WEIGHT)
    assert_modes_agree(lambda x: F.rms_norm(x, [4, 3], weight)[0], X)
    assert_modes_agree(nn.RMSNorm(3, elementwise_affine=False), X)


def test_rms_norm_squares_half_precision_in_float32():
    x, layer = dualopt.to_tensor(X * 1000, "float16"), nn.RMSNorm(3)  # the squares overflow float16
    assert_same_bits(layer(x), layer(x.astype("float32")).astype("float16"))


def test_rms_norm_refuses_another_width():
    with pytest.raises(ValueError, match=r"\(2, 4, 3\) does not end in normalized_shape \(4,\)"):
        nn.RMSNorm(4)(dualopt.to_tensor(X))


def test_group_norm_follows_its_formula():
    groups = X.reshape(4, 6).T
    standard = ((groups - groups.mean(0)) / np.sqrt(groups.var(0) + 0.25)).T
    x, weight, bias = map(dualopt.to_tensor, (X, WEIGHT[:, 0], WEIGHT[:, 1]))
    expected = standard.reshape(X.shape) * WEIGHT[:, :1] + WEIGHT[:, 1:2]
    np.testing.assert_allclose(F.group_norm(x, 2, 0.25, weight, bias).numpy(), expected, 1e-12)
    plain = nn.GroupNorm(2, 4, 0.25, affine=False)
    np.testing.assert_allclose(plain(x).numpy(), standard.reshape(X.shape), 1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.GroupNorm(3, 4), "num_groups, 3, must divide the number of channels, 4"),
        (lambda x: nn.GroupNorm(2, 6)(x), "6 channels"),
        (lambda x: nn.GroupNorm(2, 6, affine=False)(x), "6 channels"),
        (
            lambda x: F.group_norm(x, 2, bias=dualopt.ones([1])),
            r"bias must have .* got shape \(1,\)",
        ),
    ],
)
def test_group_norm_refuses_other_channels(call, message):
    with pytest.raises(ValueError, match=message):
        call(dualopt.to_tensor(X))


def test_normalize_neither_overflows_float16_nor_divides_zeros_by_0():
    x = dualopt.to_tensor([[3e3, -4e3], [0, 0]], "float16")
    assert_same_bits(F.normalize(x), np.float16([[0.6, -0.8], [0, 0]]))
    zeros = dualopt.to_tensor([[0.0, 0.0]], stop_gradient=False)
    F.normalize(zeros, epsilon=0.25).sum().backward()
    assert zeros.grad.tolist() == [[4, 4]]
    assert_gradient_matches_differences(lambda x: F.normalize(x, 1, -1, 2.0), X[0])


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x, array: F.rms_norm(x, 3, array), "weight"),
        (lambda x, array: F.layer_norm(x, 3, bias=array), "bias"),
        (lambda x, array: F.group_norm(x, 1, weight=array), "weight"),
        (lambda x, array: F.batch_norm(x, x[0], x[1], array), "weight"),
    ],
)
def test_an_array_in_the_place_of_an_optional_tensor_is_named(call, name):
    with pytest.raises(TypeError, match=f"{name} must be a tensor, got ndarray"):
        call(dualopt.ones([2, 3]), np.ones(3, "float32"))
