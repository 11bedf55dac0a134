"""The ways to train bfloat16 weights with AdamW that the tables compare."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import bitsandbytes
import torch

import dualopt.torch

RATE, WEIGHT_DECAY = 1e-5, 0.01


class TorchWithMasters:
    """Torch's AdamW on float32 masters. Each gradient is widened only for its own update."""

    def __init__(self, parameters: Iterable[torch.Tensor], **options: Any) -> None:
        self.masters = {p: p.detach().float() for p in parameters}
        self.optimizers = [
            torch.optim.AdamW([master], fused=True, **options) for master in self.masters.values()
        ]

    @torch.no_grad()
    def step(self) -> None:
        for (p, master), optimizer in zip(self.masters.items(), self.optimizers, strict=True):
            master.grad = p.grad.float()
            optimizer.step()
            optimizer.zero_grad()
            p.copy_(master)


class NoOptimizer:
    """Frees each gradient as soon as it is complete: what is left is the backward pass's own."""

    def __init__(self, parameters: Iterable[torch.Tensor], **options: Any) -> None:
        for p in parameters:
            p.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))

    def step(self) -> None:
        """Leave the weights as they are."""


def _in_backward(parameters: Iterable[torch.Tensor], **options: Any) -> torch.optim.Optimizer:
    optimizer = dualopt.torch.AdamW(parameters, **options)
    optimizer.step_in_backward()
    return optimizer


REFERENCE = "torch, float32 masters"
SMALL = "24-bit master, 4 and 8 bits, in backward"
SMALLEST = "stochastic rounding, 4 bits, in backward"
CONTROL = "no optimizer, gradients freed at once"

SETUPS: dict[str, Callable[..., Any]] = {
    REFERENCE: TorchWithMasters,
    "torch, plain bfloat16": partial(torch.optim.AdamW, fused=True),
    "bitsandbytes, 8 bits": bitsandbytes.optim.AdamW8bit,
    "float32 master, 8 bits": partial(dualopt.torch.AdamW, multi_precision=True, optim_bits=8),
    "32-bit master, 16 bits": partial(dualopt.torch.AdamW, master_bits=32, optim_bits=16),
    "24-bit master, 8 bits": partial(dualopt.torch.AdamW, master_bits=24, optim_bits=8),
    SMALL: partial(_in_backward, master_bits=24, optim_bits={"exp_avg": 4, "exp_avg_sq": 8}),
    SMALLEST: partial(_in_backward, stochastic_rounding=True, optim_bits=4),
    CONTROL: NoOptimizer,
}


def optimizer_for(setup: str, model: torch.nn.Module) -> Any:
    """Return a set-up's optimizer, with the same options and seed for all."""
    dualopt.seed(0)
    torch.manual_seed(0)
    return SETUPS[setup](model.parameters(), lr=RATE, weight_decay=WEIGHT_DECAY)
