"""AdEMAMix, Adafactor, schedule-free AdamW and Prodigy beside their oracles, in float64."""

import numpy as np
import pytest
import pytorch_optimizer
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
