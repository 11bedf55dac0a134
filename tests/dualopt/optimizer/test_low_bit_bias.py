"""Low-bit state moves weights as far as 32-bit state does, or the rule widens it."""

import numpy as np
import pytest

import dualopt
from dualopt import optimizer

pytestmark = pytest.mark.not_emulated

NOISE = np.random.default_rng(0).standard_normal(100_000, np.float32) + np.float32(0.3)
STARTS = np.random.default_rng(1).integers(NOISE.size - 1024, size=5000)


def ends(kind, bits, weights_at, **options):
    """Return where 4 blocks end in `bits` and in 32 bits, under weighted noisy gradients."""
    dualopt.seed(0)
    params = [dualopt.Parameter(np.zeros(1024, np.float32)) for _ in range(2)]
    groups = [{"params": p, "optim_bits": b} for p, b in zip(params, (bits, 32), strict=True)]
    opt = kind(1.0, parameters=groups, min_8bit_size=0, **options)
    for at, start in enumerate(STARTS):
        g = dualopt.to_tensor(NOISE[start : start + 1024] * weights_at(at))
        params[0].grad = params[1].grad = g
        opt.step()
    return [p.numpy() for p in params]


@pytest.mark.parametrize(
    ("kind", "options"),
    [(optimizer.Adam, {}), (optimizer.Adam, {"amsgrad": True}), (optimizer.Adadelta, {})],
    ids=["Adam", "AMSGrad", "Adadelta"],
)
def test_a_tiny_gradient_in_each_block_misleads_no_rule(kind, options):
    weights = np.where(np.arange(1024) % 256, 1, 1e-7).astype(np.float32)
    narrow, wide = ends(kind, 8, lambda at: weights, **options)
    assert np.median(narrow / wide) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("kind", "bits"),
    [(optimizer.Adam, 8), (optimizer.Lion, 8), (optimizer.AdEMAMix, 4), (optimizer.Rprop, 4)],
)
def test_a_rare_row_beside_a_frequent_one_moves_as_far_as_in_32_bits(kind, bits):
    rare = np.arange(1024) % 256 >= 128
    narrow, wide = ends(kind, bits, lambda at: ~rare | (at == 100))
    assert np.median(narrow[rare] / wide[rare]) == pytest.approx(1, abs=0.05)


def test_soaps_first_moment_is_not_kept_relative_to_its_rotated_second():
    p = dualopt.Parameter(np.zeros((64, 64), np.float32))
    p.grad = dualopt.to_tensor(NOISE[:4096].reshape(64, 64))
    opt = optimizer.SOAP(parameters=[p], optim_bits={"moment1": 4})
    opt.step()
    assert "moment1.range4" in opt.state_dict()["state"]["0"]
