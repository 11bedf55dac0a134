"""How far 8-bit state drifts from 32-bit state, ours beside bitsandbytes'. `-s` prints it."""

import bitsandbytes
import numpy as np
import pytest
import torch

import dualopt
from dualopt import optimizer

COUNT, STEPS, RATE = 8192, 3000, 1e-3


@pytest.mark.in_turns("sigma")
@pytest.mark.parametrize("sigma", [0, 1, 2.5])
@pytest.mark.parametrize("name", ["Adagrad", "Adam"])
def test_8_bits_end_at_most_half_as_far_from_32_as_bitsandbytes(name, sigma):
    dualopt.seed(0)
    random = np.random.default_rng(0)
    scale = np.exp(sigma * random.standard_normal(COUNT))
    exact, theirs = (torch.zeros(COUNT, requires_grad=True) for _ in range(2))
    ours = dualopt.Parameter(np.zeros(COUNT, np.float32))
    optimizers = [
        getattr(torch.optim, name)([exact], RATE),
        getattr(bitsandbytes.optim, f"{name}8bit")([theirs], RATE),
        getattr(optimizer, f"{name}8bit")([ours], RATE),
    ]
    for _ in range(STEPS):
        g = (scale * (0.3 + random.standard_normal(COUNT))).astype(np.float32)
        exact.grad, theirs.grad, ours.grad = torch.tensor(g), torch.tensor(g), dualopt.to_tensor(g)
        for opt in optimizers:
            opt.step()
    assert optimizers[1].state[theirs]["state1"].dtype == torch.uint8
    target = exact.detach().numpy()
    mine, other = (
        np.linalg.norm(end - target) / np.linalg.norm(target)
        for end in (ours.numpy(), theirs.detach().numpy())
    )
    print(f"\n{name}, sigma {sigma}: bitsandbytes {other:.2%}, dualopt {mine:.2%}")
    assert mine <= other / 2
