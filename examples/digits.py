"""Learn handwritten digits eagerly and as a static program, and end on identical parameters."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import dualopt
from dualopt import nn, optimizer, static

EPOCHS, BATCH_SIZE, WANTED_ACCURACY = 30, 64, 0.95

Array = NDArray[Any]
Step = Callable[[Array, Array], float]


def eager_step(model: nn.Layer, opt: optimizer.Optimizer) -> Step:
    """Each op runs as Python reaches it."""

    def step(images: Array, labels: Array) -> float:
        logits = model(dualopt.to_tensor(images))
        loss = nn.functional.cross_entropy(logits, dualopt.to_tensor(labels))
        loss.backward()
        opt.step()
        opt.clear_grad()
        return float(loss)

    return step


def static_step(model: nn.Layer, opt: optimizer.Optimizer) -> Step:
    """The ops are recorded once, the update included, and replayed for each batch."""
    program, executor = static.Program(), static.Executor()
    with static.program_guard(program):
        x, y = static.data("x", [None, 64], "float32"), static.data("y", [None], "int64")
        loss = nn.functional.cross_entropy(model(x), y)
        opt.minimize(loss)

    def step(images: Array, labels: Array) -> float:
        (value,) = executor.run(program, feed={"x": images, "y": labels}, fetch_list=[loss])
        return float(value)

    return step


MODES = {"eager": eager_step, "static": static_step}


@dataclass(frozen=True)
class Run:
    """A trained model, with each step's loss and duration."""

    model: nn.Layer
    losses: list[float]
    seconds: list[float]


def train(mode: str, images: Array, labels: Array) -> Run:
    """Train a new model. The seeds give both modes the same weights and the same batches."""
    dualopt.seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    clip = nn.ClipGradByGlobalNorm(1.0)
    opt = optimizer.AdamW(learning_rate=0.005, parameters=model.parameters(), grad_clip=clip)
    step, run = MODES[mode](model, opt), Run(model, [], [])
    shuffler = np.random.default_rng(0)
    for _ in tqdm(range(EPOCHS), desc=f"{mode:>6}", unit="epoch"):
        order = shuffler.permutation(len(images))
        for batch in np.split(order, range(BATCH_SIZE, len(order), BATCH_SIZE)):
            inputs, start = (images[batch], labels[batch]), time.perf_counter()
            run.losses.append(step(*inputs))
            run.seconds.append(time.perf_counter() - start)
    return run


def accuracy(model: nn.Layer, images: Array, labels: Array) -> float:
    """Return the share of images that the model labels correctly."""
    with dualopt.no_grad():
        return float(np.mean(model(dualopt.to_tensor(images)).numpy().argmax(axis=1) == labels))


def plot(runs: dict[str, Run], path: Path) -> None:
    """Draw the static curve thinly over the eager one, so that both show where they coincide."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(runs["eager"].losses, label="eager", color="#9ecae1", linewidth=3.5)
    axes.plot(runs["static"].losses, label="static", color="#b2182b", linewidth=0.8)
    axes.set(title="Handwritten digits, AdamW", xlabel="step", ylabel="batch loss", yscale="log")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main() -> int:
    """Train in both modes, report, and fail unless they learned and agree."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("out/digits.png"), help="file to write")
    path = parser.parse_args().plot

    pixels, digits = load_digits(return_X_y=True)
    images, held_images, labels, held_labels = train_test_split(
        (pixels / 16).astype("float32"), digits.astype("int64"), stratify=digits, random_state=0
    )
    runs = {mode: train(mode, images, labels) for mode in MODES}
    scores = {mode: accuracy(run.model, held_images, held_labels) for mode, run in runs.items()}
    for mode, run in runs.items():
        milliseconds = 1000 * statistics.median(run.seconds)
        print(f"{mode:>6}: {scores[mode]:.1%} held-out accuracy, {milliseconds:.3f} ms per step")
    first, second = ([p.numpy().tobytes() for p in run.model.parameters()] for run in runs.values())
    print("The parameters are identical, bit for bit." if first == second else "The modes DIFFER.")
    plot(runs, path)
    print(f"The loss curves are in {path}")
    return 0 if first == second and min(scores.values()) >= WANTED_ACCURACY else 1


if __name__ == "__main__":
    sys.exit(main())
