"""The workloads in dualopt."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

import dualopt
from benchmarks.workloads import LEARNING_RATE, MAX_NORM, NETWORKS, WEIGHT_DECAY, Workload
from dualopt import nn, optimizer


def _optimizer(workload: Workload, parameters: Sequence[dualopt.Parameter]) -> optimizer.Optimizer:
    return getattr(optimizer, workload.optimizer)(
        learning_rate=LEARNING_RATE,
        parameters=parameters,
        weight_decay=WEIGHT_DECAY,
        multi_precision=workload.mixed,
        grad_clip=nn.ClipGradByGlobalNorm(MAX_NORM) if workload.mixed else None,
    )


class Update:
    """Parameters with given gradients, and their optimizer."""

    def __init__(self, workload: Workload) -> None:
        dualopt.set_device(workload.device)
        dtype = "bfloat16" if workload.mixed else "float32"
        self.parameters = [
            dualopt.Parameter(dualopt.to_tensor(start, dtype)) for start in workload.parameters()
        ]
        for p, gradient in zip(self.parameters, workload.gradients(), strict=True):
            p.grad = dualopt.to_tensor(gradient, dtype)
        self.optimizer = _optimizer(workload, self.parameters)
        self.step = self.optimizer.step

    def move_gradients(self) -> None:
        """Give each gradient a new buffer."""
        for p in self.parameters:
            p.grad = p.grad.clone()

    def values(self) -> list[NDArray[np.float32]]:
        """Return the parameters."""
        return [p.numpy().astype(np.float32) for p in self.parameters]


class Training:
    """A perceptron whose gradients come from a real backward pass."""

    def __init__(self, workload: Workload) -> None:
        dualopt.set_device(workload.device)
        widths, batch = NETWORKS[workload.size]
        layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
        self.model = nn.Sequential(*layers[:-1])
        self.x, self.y = dualopt.randn([batch, widths[0]]), dualopt.randint(0, 10, [batch])
        self.optimizer = _optimizer(workload, self.model.parameters())
        self.step = self.optimizer.step

    def backward(self) -> None:
        """Do all of an iteration but the step."""
        self.optimizer.clear_grad()
        nn.functional.cross_entropy(self.model(self.x), self.y).backward()
