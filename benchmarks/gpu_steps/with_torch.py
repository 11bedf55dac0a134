"""The steps in torch, with its fused AdamW and with cuDNN's algorithms chosen by timing."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.gpu_steps.models import (
    CLASSES,
    DECAY,
    RATE,
    Model,
    Perceptron,
    Training,
    Transformer,
)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        widen, narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), widen, nn.GELU("tanh"), narrow)

    def forward(self, x: Tensor) -> Tensor:
        packed = self.project(x).unflatten(2, (3, self.heads, -1))
        q, k, v = (part.transpose(1, 2) for part in packed.unbind(2))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class _GPT2(nn.Module):
    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(model.vocabulary, model.width))
        self.positions = nn.Parameter(0.02 * torch.randn(model.length, model.width))
        blocks = [_Block(model.width, model.heads) for _ in range(model.layers)]
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(model.width))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(self.blocks(F.embedding(x, self.tokens) + self.positions), self.tokens)


def _network(model: Model) -> nn.Module:
    if isinstance(model, Transformer):
        return _GPT2(model)
    layers: list[nn.Module] = []
    if isinstance(model, Perceptron):
        for sizes in pairwise(model.sizes):
            layers += [nn.Linear(*sizes), nn.ReLU()]
        return nn.Sequential(*layers[:-1])
    for before, width in pairwise(model.channels):
        for inputs in (before, width):
            layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
    head = nn.Linear(model.channels[-1], CLASSES)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


class _Replay:
    """A step as a CUDA graph. It keeps the step, whose tensors the graph has the addresses of."""

    def __init__(self, step: Callable[[], Tensor]) -> None:
        self._step, self._graph = step, torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # torch asks for a warm-up on a side stream
            for _ in range(3):
                step()
        torch.cuda.synchronize()
        with torch.cuda.graph(self._graph):
            self._loss = step()

    def __call__(self) -> Tensor:
        self._graph.replay()
        return self._loss


def training(model: Model, place: str, how: str) -> Training:
    """Return the training that is "eager", one CUDA "graph", or "compiled"."""
    device, graphed = "cuda" if place == "gpu" else place, how == "graph"
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    network, half = _network(model).to(device), not isinstance(model, Perceptron)
    x, y = (torch.tensor(array, device=device) for array in model.batch())
    opt = torch.optim.AdamW(
        network.parameters(), RATE, weight_decay=DECAY, fused=True, capturable=graphed
    )

    def loss_of(x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=half, cache_enabled=not graphed):
            return F.cross_entropy(network(x).flatten(0, -2), y.flatten())

    forward = torch.compile(loss_of) if how == "compiled" else loss_of

    def step() -> Tensor:
        loss = forward(x, y)
        loss.backward()
        opt.step()
        opt.zero_grad()
        return loss.detach()

    run = _Replay(step) if graphed else step
    # The peak that counts is a steady step's: cuDNN's trials take far more.
    run()
    torch.cuda.empty_cache()
    return Training(run, torch.cuda.memory_reserved)
