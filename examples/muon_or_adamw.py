"""Train a small transformer from scratch with AdamW, Muon and 8-bit Muon, and plot the best runs.

Each optimizer tries the same rates, on the same first weights and batches of Python's help topics.
"""

import argparse
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import dualopt
from dualopt import Tensor, jit, nn, optimizer
from dualopt.nn import functional as F

WIDTH, HEADS, LAYERS, LENGTH, BATCH = 64, 4, 2, 64, 16
LETTERS = 128
RATES = [0.003, 0.01, 0.03, 0.1]
EVALUATIONS, HELD_OUT_BLOCKS = 10, 96


class Block(nn.Layer):
    """Causal attention and a perceptron, each on a normalized input that it is added to."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        up, down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), up, nn.ReLU(), down)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).reshape([0, 0, 3 * HEADS, -1]).split(3, axis=2)
        x = x + self.mix(F.scaled_dot_product_attention(q, k, v, is_causal=True).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Layer):
    """From blocks of letters to the mean cross-entropy of each one after the first."""

    def __init__(self) -> None:
        super().__init__()
        self.letters, self.positions = nn.Embedding(LETTERS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, LETTERS)

    def forward(self, text: Tensor) -> Tensor:
        x = self.letters(text[:, :-1]) + self.positions.weight
        return F.cross_entropy(self.head(self.blocks(x)), text[:, 1:])


def adamw(model: nn.Layer, rate: Any, **options: Any) -> optimizer.Optimizer:
    """Return AdamW with the decay that `Muon.for_model` gives: 0.1, and none on vectors."""
    matrices, vectors = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    return optimizer.AdamW(rate, beta2=0.95, parameters=groups, **options)


def muon(model: nn.Layer, rate: Any, **options: Any) -> optimizer.Optimizer:
    """Return the usual mix, with Muon's updates scaled so that one rate serves both rules."""
    options |= {"adjust_lr_fn": "match_rms_adamw", "gram": True, "adamw": {"beta2": 0.95}}
    return optimizer.Muon.for_model(model, rate, head=model.head, **options)


OPTIMIZERS: dict[str, Callable[..., optimizer.Optimizer]] = {
    "AdamW": adamw,
    "Muon": muon,
    "8-bit Muon": lambda model, rate, **options: muon(model, rate, optim_bits=8, **options),
}


@dataclass
class Run:
    """Held-out losses, after so many steps and seconds of training."""

    rate: float
    steps: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)


def load_text() -> tuple[NDArray[np.int64], Tensor]:
    """Return letters to train on, and blocks from every tenth paragraph, which is held out."""
    paragraphs = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    held_out = paragraphs[::10]
    del paragraphs[::10]
    seen, unseen = (
        np.array(list("\n\n".join(part).encode("ascii", "replace")), np.int64)
        for part in (paragraphs, held_out)
    )
    starts = np.linspace(0, len(unseen) - LENGTH - 1, HELD_OUT_BLOCKS, dtype=int)
    return seen, dualopt.to_tensor(blocks_at(unseen, starts))


def blocks_at(letters: NDArray[np.int64], starts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return a block of inputs for each start, with the letter that follows it."""
    return letters[starts[:, None] + np.arange(LENGTH + 1)]


def train(name: str, rate: float, steps: int, letters: NDArray[np.int64], held_out: Tensor) -> Run:
    """Warm up for a tenth of the steps, and then let the rate fall in a line."""
    dualopt.seed(0)
    model, run, rng = Transformer(), Run(rate), np.random.default_rng(0)
    schedule = optimizer.lr.LambdaDecay(
        rate, lambda at: max(0, min(10 * (at + 1) / steps, (1 - at / steps) / 0.9, 1))
    )
    opt = OPTIMIZERS[name](model, schedule, grad_clip=nn.ClipGradByGlobalNorm(1.0))

    @jit.to_static
    def step(text: Tensor) -> None:
        opt.minimize(model(text))
        opt.clear_grad()
        schedule.step()

    seconds = 0.0
    for at in range(1, steps + 1):
        text = blocks_at(letters, rng.integers(len(letters) - LENGTH, size=BATCH))
        start = time.perf_counter()
        step(text)
        seconds += (time.perf_counter() - start) * (at > 1)  # the first step compiles
        if at % math.ceil(steps / EVALUATIONS) == 0 or at == steps:
            with dualopt.no_grad():
                run.losses.append(model(held_out).item())
            run.steps.append(at)
            run.seconds.append(seconds)
    return run


def plot(runs: dict[str, Run], path: Path) -> None:
    """Draw held-out loss against steps and against time."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    by_steps, by_time = figure.subplots(1, 2, sharey=True)
    for (name, run), style in zip(runs.items(), ("-", "-", "--"), strict=True):
        by_steps.plot(run.steps, run.losses, style, label=f"{name}, rate {run.rate:g}")
        by_time.plot(run.seconds, run.losses, style)
    by_steps.set(xlabel="steps", ylabel="held-out loss, nats per letter")
    by_time.set(xlabel="seconds of training")
    by_steps.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    """Try each optimizer at each rate, print the last losses, and plot each one's best run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="in each run (default: 400)")
    parser.add_argument("--rates", type=float, nargs="+", default=RATES, help=f"default: {RATES}")
    parser.add_argument("--plot", type=Path, default=Path("out/muon.png"), help="file to write")
    options = parser.parse_args()
    if options.steps < 1 or not all(0 < rate < math.inf for rate in options.rates):
        parser.error("--steps and --rates must be above 0")
    options.plot.parent.mkdir(parents=True, exist_ok=True)

    text, best = load_text(), {}
    for name in OPTIMIZERS:
        runs = [train(name, rate, options.steps, *text) for rate in options.rates]
        best[name] = min(runs, key=lambda run: np.nan_to_num(run.losses[-1], nan=math.inf))
        losses = ", ".join(f"{run.losses[-1]:.3f} at rate {run.rate:g}" for run in runs)
        print(f"{name}: held-out loss {losses}; the best run took {best[name].seconds[-1]:.1f} s")
    plot(best, options.plot)
    print(f"The loss curves are in {options.plot}")


if __name__ == "__main__":
    main()
