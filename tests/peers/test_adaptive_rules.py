"""AdEMAMix, Adafactor, schedule-free AdamW and Prodigy beside their oracles, in float64."""

import numpy as np
import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import torch

from dualopt import optimizer
from tests.dualopt.optimizer.runs import parameters, values

SHAPES = [(7, 5), (), (300,), (3, 4, 6), (2, 260)]


class Pair:
    """The same start in both libraries, on a noisy quadratic whose minimum is far away."""

    def __init__(self):
        self.ours = parameters(SHAPES, "float64")
        self.start = np.concatenate([p.numpy() for p in self.ours], axis=None)
        self.theirs = [torch.tensor(p.numpy()) for p in self.ours]

    def run(self, opt, peer, steps=25, rates=None, scale=lambda at: 1.0):
        for at in range(steps):
            if rates:
                opt.set_lr(rates(at))
                peer.param_groups[0]["lr"] = rates(at)
            noises = values(SHAPES, "float64", at)
            for mine, other, noise in zip(self.ours, self.theirs, noises, strict=True):
                mine.grad = np.asarray(scale(at) * (mine.numpy() - 3 + noise))
                other.grad = scale(at) * (other - 3 + torch.tensor(noise))
            opt.step()
            peer.step()
        self.assert_close()

    def assert_close(self):
        ours, theirs = (
            np.concatenate([p.numpy() for p in side], axis=None)
            for side in (self.ours, self.theirs)
        )
        moved = np.linalg.norm(theirs - self.start)
        assert moved > 1e-3
        assert np.linalg.norm(ours - theirs) < 1e-11 * moved


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        (
            {"beta1": 0.8, "beta2": 0.9, "beta3": 0.99, "alpha": 2.0, "epsilon": 0.01},
            {"betas": (0.8, 0.9, 0.99), "alpha": 2.0, "eps": 0.01},
        ),
        ({"alpha_warmup": 12, "beta3_warmup": 12}, {"t_alpha_beta3": 12}),
        ({"weight_decay": 0.5}, {"weight_decay": 0.5, "weight_decouple": True}),
        ({"weight_decay": 0.5, "decouple": False}, {"weight_decay": 0.5}),
        (
            {"weight_decay": 0.01, "fixed_decay": True},
            {"weight_decay": 0.01, "weight_decouple": True, "fixed_decay": True},
        ),
    ],
    ids=str,
)
def test_ademamix_matches_pytorch_optimizer(ours, theirs):
    pair = Pair()
    opt = optimizer.AdEMAMix(parameters=pair.ours, **ours)
    pair.run(opt, pytorch_optimizer.AdEMAMix(pair.theirs, **theirs))


@pytest.mark.parametrize(
    ("ours", "theirs", "size"),
    [
        ({}, {}, 1.0),
        ({}, {}, 1e-9),  # the mean of the rows is below the dtype's epsilon
        ({"learning_rate": 0.5, "weight_decay": 0.1}, {"lr": 0.5, "weight_decay": 0.1}, 1.0),
        ({"beta2_decay": -0.3, "d": 1.1}, {"beta2_decay": -0.3, "d": 1.1}, 1.0),
        ({"epsilon": (0.03, 2.0)}, {"eps": (0.03, 2.0)}, 0.02),
    ],
    ids=str,
)
def test_adafactor_matches_torch(ours, theirs, size):
    pair = Pair()
    opt = optimizer.Adafactor(parameters=pair.ours, **ours)
    peer = torch.optim.Adafactor(pair.theirs, **theirs)
    pair.run(opt, peer, scale=lambda at: size * (1 + at % 4))  # the jumps set off the clip at d


@pytest.mark.parametrize(
    ("ours", "theirs", "rates"),
    [
        ({}, {}, None),
        ({"beta1": 0.7, "beta2": 0.9, "epsilon": 0.01}, {"betas": (0.7, 0.9), "eps": 0.01}, None),
        (*[{"warmup_steps": 8, "weight_decay": 0.5}] * 2, None),
        (*[{"warmup_steps": 8, "r": 0.5, "weight_lr_power": 1.5}] * 2, None),
        ({}, {}, lambda at: 0.01 * (at // 2 % 4)),
    ],
    ids=["defaults", "betas", "warm-up", "weights", "a rate that starts at 0 and falls"],
)
def test_schedule_free_adamw_matches_schedulefree_in_training_and_evaluation(ours, theirs, rates):
    pair = Pair()
    opt = optimizer.ScheduleFreeAdamW(parameters=pair.ours, **ours)
    peer = schedulefree.AdamWScheduleFree(pair.theirs, **theirs)
    peer.train()
    pair.run(opt, peer, rates=rates)
    peer.eval()
    with opt.averaged():
        pair.assert_close()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beta3": 0.8, "d0": 1e-4, "d_coef": 0.5},
        {"growth_rate": 1.25, "d0": 1e-4},
        {"use_bias_correction": True, "d0": 1e-2},
        {"weight_decay": 0.5},
        {"weight_decay": 0.5, "decouple": False},
    ],
    ids=str,
)
def test_prodigy_matches_prodigyopt(options):
    pair = Pair()
    opt = optimizer.Prodigy(parameters=pair.ours, **options)
    pair.run(opt, peer := prodigyopt.Prodigy(pair.theirs, **options))
    assert peer.param_groups[0]["d"] > 2 * peer.param_groups[0]["d0"]


@pytest.mark.parametrize("safeguard", [False, True])
@pytest.mark.parametrize("beta1", [0.0, 0.8])
def test_prodigy_waits_as_prodigyopt_does_for_a_rate_and_a_gradient(beta1, safeguard):
    pair = Pair()
    options = {"use_bias_correction": True, "safeguard_warmup": safeguard, "weight_decay": 0.1}
    opt = optimizer.Prodigy(1.0, beta1, 0.9, None, 1e-3, pair.ours, d0=1e-3, **options)
    peer = prodigyopt.Prodigy(pair.theirs, 1.0, (beta1, 0.9), None, 1e-3, d0=1e-3, **options)
    rates = [0.0, 0.25, 0.5, 0.5, 0.75, 0.0, *[1.0] * 19]
    pair.run(opt, peer, rates=rates.__getitem__, scale=lambda at: float(at not in (1, 2)))
    assert peer.param_groups[0]["k"] == 21
