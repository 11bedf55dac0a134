"""How far low-bit state takes a long run from the same run in 32 bits, ours beside the peers'."""

from collections.abc import Callable, Mapping
from functools import partial

import bitsandbytes
import numpy as np
import torch
import torchao.optim

import dualopt.torch
from benchmarks.tables import Table

Makers = Mapping[str, Callable[..., torch.optim.Optimizer]]

COUNT, STEPS, RATE, SIGMAS = 8192, 3000, 1e-3, (0, 1, 2.5)

MAKERS: Makers = {
    "bitsandbytes, 8 bits": bitsandbytes.optim.AdamW8bit,
    "dualopt, 8 bits": partial(dualopt.torch.AdamW, optim_bits=8),
    "dualopt, 4 and 8 bits": partial(
        dualopt.torch.AdamW, optim_bits={"exp_avg": 4, "exp_avg_sq": 8}
    ),
    "torchao, 4 bits": torchao.optim.AdamW4bit,
    "dualopt, 4 bits": partial(dualopt.torch.AdamW, optim_bits=4),
    "dualopt, 16 bits": partial(dualopt.torch.AdamW, optim_bits=16),
}


def distances(makers: Makers, sigma: float, steps: int = STEPS) -> dict[str, float]:
    """Return each run's distance from the end of torch's, over the distance that torch's moved."""
    dualopt.seed(0)
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    scale = np.exp(sigma * random.standard_normal(COUNT))
    everyone = [torch.optim.AdamW, *makers.values()]
    weights = [torch.zeros(COUNT, requires_grad=True) for _ in everyone]
    optimizers = [
        make([p], lr=RATE, weight_decay=0) for make, p in zip(everyone, weights, strict=True)
    ]
    with torch.compiler.set_stance("force_eager"):  # torchao would need a C++ compiler
        for _ in range(steps):
            gradient = scale * (0.3 + random.standard_normal(COUNT))
            for p, optimizer in zip(weights, optimizers, strict=True):
                p.grad = torch.tensor(gradient, dtype=torch.float32)
                optimizer.step()
    exact, *ends = (p.detach() for p in weights)
    return {n: float(end.dist(exact) / exact.norm()) for n, end in zip(makers, ends, strict=True)}


def table(steps: int = STEPS) -> Table:
    """Run every format at each spread of the gradients' scales."""
    columns = [distances(MAKERS, sigma, steps) for sigma in SIGMAS]
    header = " | ".join(["state", *(f"σ = {sigma}" for sigma in SIGMAS)])
    rows = ([name, *(f"{column[name]:.2%}" for column in columns)] for name in MAKERS)
    return Table(f"Distance from 32-bit AdamW after {steps:,} steps", header, rows)
