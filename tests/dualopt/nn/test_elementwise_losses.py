"""The losses that compare each element with its label, against their formulas and at the edges."""

import numpy as np
import pytest

import dualopt
from dualopt import amp
from dualopt.nn import functional as F
from tests.bits import assert_same_bits
from tests.dualopt.nn.checks import recorded

RNG = np.random.default_rng(0)
P, Y = RNG.uniform(0.05, 0.95, (2, 3, 4))
LOSSES = {
    F.l1_loss: lambda p, y: abs(p - y),
    F.binary_cross_entropy: lambda p, y: -y * np.log(p) - (1 - y) * np.log1p(-p),
    F.binary_cross_entropy_with_logits: lambda x, y: np.logaddexp(0, x) - x * y,
    F.kl_div: lambda x, y: y * (np.log(y) - x),
}


def with_gradient(loss, x, *args):
    x = dualopt.to_tensor(x, stop_gradient=False)
    (out := loss(x, *args, reduction="none")).sum().backward()
    return out.numpy(), x.grad.numpy()


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_and_its_gradient_follow_the_formula(loss):
    formula, (found, gradient) = LOSSES[loss], with_gradient(loss, P, Y)
    np.testing.assert_allclose(found, formula(P, Y), 1e-12, strict=True)
    np.testing.assert_allclose(gradient, (formula(P + 1e-6, Y) - formula(P - 1e-6, Y)) / 2e-6, 1e-6)


@pytest.mark.parametrize("loss", [F.binary_cross_entropy, F.l1_loss])
def test_half_precision_is_rounded_once_and_not_at_all_under_auto_cast(loss):
    p, y = (dualopt.to_tensor(a, "bfloat16") for a in (P, Y))
    wide = loss(p.astype("float32"), y.astype("float32"))
    assert_same_bits(loss(p, y), wide.astype("bfloat16"))
    with amp.auto_cast(dtype="bfloat16"):
        assert_same_bits(loss(p, y), wide)


def test_a_logit_of_0_or_a_huge_one_has_the_slope_of_the_formula():
    found = with_gradient(F.binary_cross_entropy_with_logits, [0.0, 1e30, -1e30], [0.25, 0.0, 0.0])
    assert_same_bits(found, np.float32([[np.log(2), 1e30, 0], [0.25, 1, 0]]))


def test_a_certain_and_wrong_probability_has_a_finite_loss_and_gradient():
    found, gradient = with_gradient(F.binary_cross_entropy, [0.0, 1.0, 1.0], [1.0, 0.0, 1.0])
    assert found.tolist() == [100, 100, 0] and np.sign(gradient).tolist() == [-1, 1, 0]
    assert np.isfinite(gradient).all()


def test_a_class_without_probability_adds_no_divergence():
    found, gradient = with_gradient(F.kl_div, [-np.inf, -1.0], [0.0, 1.0])
    assert found.tolist() == [0, 1] and gradient.tolist() == [0, -1]


def test_what_is_no_probability_is_refused_in_both_modes():
    with pytest.raises(ValueError, match=r"probabilities in \[0, 1\], got 1\.5"):
        F.binary_cross_entropy(dualopt.to_tensor([0.5, 1.5]), [0, 1]).numpy()
    with pytest.raises(ValueError, match=r"got -0\.5"):
        recorded(lambda p: [F.binary_cross_entropy(p, p * 0)], np.float32([-0.5]))


@pytest.mark.parametrize("loss", LOSSES)
def test_a_column_is_not_compared_with_a_row(loss):
    with pytest.raises(ValueError, match=r"\(3, 1\).*\(3,\)"):
        loss(dualopt.to_tensor(P[:, :1]), dualopt.to_tensor(Y[:, 0]))


def test_a_weight_cannot_widen_the_loss():
    with pytest.raises(ValueError, match="weight must broadcast to the input's shape"):
        F.binary_cross_entropy(dualopt.to_tensor(P[:, :1]), Y[:, :1], dualopt.ones([3]))
