"""SOAP beside pytorch_optimizer's, for 25 steps.

Each factor has a null space of at most one dimension. A larger one has no particular basis, and
two libraries' updates then differ from the second step on.
"""

import pytest
import pytorch_optimizer
import torch
from numpy.testing import assert_allclose

from dualopt import optimizer
from tests.dualopt.optimizer.runs import Stepper, parameters, values

SHAPES = [(6, 6), (6, 6), (7,)]


def assert_agreement(shapes, dtype, mode, bound, **options):
    ours = parameters(shapes, dtype)
    theirs = [torch.tensor(p.numpy()) for p in ours]
    step = Stepper(optimizer.SOAP(parameters=ours, **options), ours)
    betas = options.pop("beta1", 0.95), options.pop("beta2", 0.95)
    peer = pytorch_optimizer.SOAP(theirs, betas=betas, eps=options.pop("epsilon", 1e-8), **options)
    for at in range(25):
        step(mode, gradients := values(shapes, dtype, seed=at))
        for p, g in zip(theirs, gradients, strict=True):
            p.grad = torch.tensor(g)
        peer.step()
    for mine, other in zip(ours, theirs, strict=True):
        assert_allclose(mine.numpy(), other.numpy(), rtol=0, atol=bound)


@pytest.mark.parametrize(
    "options",
    [
        {"weight_decay": 0.5, "precondition_frequency": 1},
        {"shampoo_beta": 0.5, "precondition_frequency": 3, "correct_bias": False},
        {"normalize_gradient": True, "beta1": 0.8, "beta2": 0.99, "epsilon": 1e-3},
    ],
    ids=str,
)
def test_float64_agrees_as_far_as_the_peers_float32_qr_allows(options):
    assert_agreement(SHAPES, "float64", "eager", 1e-6, **options)


def test_float32_agrees_in_a_program():
    assert_agreement(SHAPES, "float32", "static", 1e-5)


def test_each_axis_is_rotated_unless_it_is_long():
    shapes = [(30, 8), (9, 9), (4, 2, 2), (2, 9, 3, 1, 2)]
    assert_agreement(shapes, "float64", "eager", 1e-6, max_precondition_dim=8)
