"""The workloads in PyTorch, on its fused optimizers."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.workloads import LEARNING_RATE, MAX_NORM, NETWORKS, WEIGHT_DECAY, Workload


def _device(workload: Workload) -> str:
    return workload.device.replace("gpu", "cuda")


def _optimizer(workload: Workload, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    kind = getattr(torch.optim, workload.optimizer)
    return kind(parameters, lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)


class Update:
    """Parameters with given gradients, and their optimizer."""

    def __init__(self, workload: Workload) -> None:
        options = {
            "dtype": torch.bfloat16 if workload.mixed else torch.float32,
            "device": _device(workload),
        }
        self.parameters = [torch.tensor(start, **options) for start in workload.parameters()]
        for p, gradient in zip(self.parameters, workload.gradients(), strict=True):
            p.grad = torch.tensor(gradient, **options)
        self.masters = [p.float() for p in self.parameters]
        self.optimizer = _optimizer(workload, self.masters)
        self.step = self._mixed_step if workload.mixed else self.optimizer.step
        if workload.mixed:
            self.flat = torch.empty(workload.count, device=_device(workload))
            pieces = self.flat.split([p.numel() for p in self.parameters])
            self.wide = [piece.view_as(p) for piece, p in zip(pieces, self.masters, strict=True)]
            for master, gradient in zip(self.masters, self.wide, strict=True):
                master.grad = gradient

    def _mixed_step(self) -> None:
        # Faster than `clip_grad_norm_`: the widened gradients share one kept buffer, so the norm
        # is one BLAS call, and the fused kernel applies the clip as it would a loss scale.
        torch._foreach_copy_(self.wide, [p.grad for p in self.parameters])
        self.optimizer.grad_scale = (self.flat.dot(self.flat).sqrt() / MAX_NORM).clamp(min=1)
        self.optimizer.step()
        torch._foreach_copy_(self.parameters, self.masters)

    def move_gradients(self) -> None:
        """Give each gradient a new buffer."""
        for p in self.parameters:
            p.grad = p.grad.clone()

    def values(self) -> list[NDArray[np.float32]]:
        """Return the parameters."""
        return [p.float().cpu().numpy() for p in self.parameters]


class Training:
    """A perceptron whose gradients come from a real backward pass."""

    def __init__(self, workload: Workload) -> None:
        widths, batch = NETWORKS[workload.size]
        layers = []
        for pair in pairwise(widths):
            # As dualopt starts them. With the default, deep gradients shrink to slow subnormals.
            linear = torch.nn.Linear(*pair)
            torch.nn.init.xavier_uniform_(linear.weight)
            torch.nn.init.zeros_(linear.bias)
            layers += [linear, torch.nn.Tanh()]
        self.model = torch.nn.Sequential(*layers[:-1]).to(_device(workload))
        self.x = torch.randn(batch, widths[0], device=_device(workload))
        self.y = torch.randint(0, 10, [batch], device=_device(workload))
        self.optimizer = _optimizer(workload, self.model.parameters())
        self.step = self.optimizer.step

    def backward(self) -> None:
        """Do all of an iteration but the step."""
        self.optimizer.zero_grad()
        torch.nn.functional.cross_entropy(self.model(self.x), self.y).backward()
