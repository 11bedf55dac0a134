"""The models' sizes and batches. Each is trained with AdamW on the mean cross-entropy."""

from collections.abc import Callable
from typing import Any, NamedTuple, SupportsFloat

import numpy as np

RATE, DECAY, CLASSES = 1e-4, 0.01, 10


class Perceptron(NamedTuple):
    """Linear layers with ReLUs between them, in float32."""

    sizes: tuple[int, ...]
    rows: int

    def batch(self) -> tuple[Any, Any]:
        return _labelled((self.rows, self.sizes[0]))


class Transformer(NamedTuple):
    """GPT-2 without dropout, under bfloat16 autocast."""

    vocabulary: int
    layers: int = 12
    width: int = 768
    heads: int = 12
    length: int = 1024
    rows: int = 8

    def batch(self) -> tuple[Any, Any]:
        tokens = np.random.default_rng(0).integers(
            self.vocabulary, size=(2, self.rows, self.length)
        )
        return tokens[0], tokens[1]


class ConvNet(NamedTuple):
    """Stages of two normalized 3 × 3 convolutions and a pooling, under bfloat16 autocast."""

    channels: tuple[int, ...] = (3, 64, 128, 256, 512)
    side: int = 32
    rows: int = 256

    def batch(self) -> tuple[Any, Any]:
        return _labelled((self.rows, self.channels[0], self.side, self.side))


def _labelled(shape: tuple[int, ...]) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    return rng.standard_normal(shape, "float32"), rng.integers(CLASSES, size=shape[0])


Model = Perceptron | Transformer | ConvNet

MODELS: dict[str, tuple[str, Model]] = {
    "small": ("MLP 64-128-128-10, batch 32", Perceptron((64, 128, 128, CLASSES), 32)),
    "wide": ("MLP 784-1024-1024-10, batch 256", Perceptron((784, 1024, 1024, CLASSES), 256)),
    "cnn": ("CNN of 8 convolutions, 256 × 32 × 32", ConvNet()),
    "gpt2": ("GPT-2 124M, 8 × 1,024, vocabulary 50,304", Transformer(50304)),
    "gpt2-50257": ("GPT-2 124M, 8 × 1,024, vocabulary 50,257", Transformer(50257)),
}


class Training(NamedTuple):
    """One library's training of one model."""

    step: Callable[[], SupportsFloat]
    """Queues a step. Reading the loss that it returns waits for the step's end."""
    gpu_bytes: Callable[[], int]
    """What the library's allocator has taken from the GPU."""
