"""What is measured: the shapes of a model's parameters, and the job that a step does on them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]

LEARNING_RATE, WEIGHT_DECAY, MAX_NORM = 1e-3, 0.01, 1.0


def _gpt2() -> list[Shape]:
    width = 768
    norm: list[Shape] = [(width,), (width,)]

    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs, outputs), (outputs,)]

    attention = [*norm, *linear(width, 3 * width), *linear(width, width)]
    mlp = [*norm, *linear(width, 4 * width), *linear(4 * width, width)]
    return [(50257, width), (1024, width), *(attention + mlp) * 12, *norm]


SIZES: dict[str, list[Shape]] = {
    "tiny": [(64, 128), (128,), (128, 10), (10,)],
    "many": [(1024,)] * 1000,
    "gpt2": _gpt2(),
}

# The widths of a perceptron and its batch size, for steps timed inside a training loop.
NETWORKS: dict[str, tuple[list[int], int]] = {
    "tiny": ([64, 128, 10], 64),
    "many": ([32] * 200 + [10], 64),
    "gpt2": ([768, 3072] * 6 + [768, 10], 128),
}


@dataclass(frozen=True)
class Workload:
    """One optimizer on one size and device."""

    size: str
    mixed: bool = False
    """Whether parameters and gradients are bfloat16, with masters and a global-norm clip."""
    optimizer: str = "AdamW"
    device: str = "cpu"

    def __str__(self) -> str:
        job = f"{self.size}, {'bfloat16 + masters + clip' if self.mixed else 'float32'}"
        return job if self.optimizer == "AdamW" else f"{job}, {self.optimizer}"

    @property
    def count(self) -> int:
        """How many values the parameters hold."""
        return sum(map(math.prod, SIZES[self.size]))

    def parameters(self) -> Iterator[NDArray[np.float32]]:
        """Yield the same float32 start for every library, one array at a time."""
        return self._draw(seed=0)

    def gradients(self) -> Iterator[NDArray[np.float32]]:
        """Yield the same float32 gradients for every library. Their norm exceeds the clip's."""
        return self._draw(seed=1)

    def _draw(self, seed: int) -> Iterator[NDArray[np.float32]]:
        rng = np.random.default_rng(seed)
        return (0.1 * (rng.random(shape, np.float32) - 0.5) for shape in SIZES[self.size])
