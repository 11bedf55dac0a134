"""The steps in dualopt."""

import sys
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import dualopt
from benchmarks.gpu_steps.models import (
    CLASSES,
    DECAY,
    RATE,
    Model,
    Perceptron,
    Training,
    Transformer,
)
from dualopt import Tensor, amp, jit, nn, optimizer
from dualopt.kernels.places import device_at


def _network(model: Model) -> nn.Layer:
    if isinstance(model, Transformer):
        sys.path.append(str(Path(__file__).parents[2] / "examples"))
        gpt2 = import_module("gpt2")
        sizes = (model.vocabulary, model.length, model.width, model.heads, model.layers)
        return gpt2.GPT2(gpt2.Config(*sizes, 0.0, 0.0, 0.0, 1e-5))
    layers: list[nn.Layer] = []
    if isinstance(model, Perceptron):
        for sizes in pairwise(model.sizes):
            layers += [nn.Linear(*sizes), nn.ReLU()]
        return nn.Sequential(*layers[:-1])
    for before, width in pairwise(model.channels):
        for inputs in (before, width):
            layers += [nn.Conv2D(inputs, width, 3, padding=1), nn.BatchNorm2D(width), nn.ReLU()]
        layers.append(nn.MaxPool2D(2))
    head = nn.Linear(model.channels[-1], CLASSES)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2D(1), nn.Flatten(), head)


def training(model: Model, place: str, how: str) -> Training:
    """Return the training in the mode "static" or "eager"."""
    dualopt.set_device(place)
    dualopt.seed(0)
    network, batch = _network(model), list(map(dualopt.to_tensor, model.batch()))
    opt = optimizer.AdamW(RATE, parameters=network.parameters(), weight_decay=DECAY)

    def step(x: Tensor, y: Tensor) -> Tensor:
        with amp.auto_cast(not isinstance(model, Perceptron), dtype="bfloat16"):
            loss = nn.functional.cross_entropy(network(x), y)
        loss.backward()
        opt.step()
        opt.clear_grad()
        return loss

    run = jit.to_static(step) if how == "static" else step
    return Training(
        lambda: run(*batch), lambda: device_at(place).xp.get_default_memory_pool().total_bytes()
    )
