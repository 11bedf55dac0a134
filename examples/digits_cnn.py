"""Train a convolutional network on handwritten digits, save it as a program, and test that."""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import dualopt
from dualopt import Tensor, jit, nn, optimizer, static

EPOCHS, BATCH_SIZE, WANTED_ACCURACY = 12, 64, 0.97
IMAGES, LABELS = static.InputSpec([None, 1, 8, 8]), static.InputSpec([None], "int64")


def stage(inputs: int, outputs: int) -> nn.Layer:
    """Return the layers that halve an image's sides."""
    convolution = nn.Conv2D(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2D(outputs), nn.ReLU(), nn.MaxPool2D(2))


def train(images: NDArray[Any], labels: NDArray[Any]) -> nn.Layer:
    """Return a trained network. One program serves the last, smaller batch too."""
    model = nn.Sequential(
        stage(1, 16), stage(16, 32), nn.Flatten(), nn.Dropout(0.2), nn.Linear(128, 10)
    )
    starts = range(0, len(images), BATCH_SIZE)
    schedule = optimizer.lr.OneCycleLR(0.01, EPOCHS * len(starts))
    opt = optimizer.AdamW(schedule, parameters=model.parameters())

    @jit.to_static(input_spec=[IMAGES, LABELS])
    def step(x: Tensor, y: Tensor) -> Tensor:
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        opt.step()
        opt.clear_grad()
        schedule.step()
        return loss

    shuffler = np.random.default_rng(0)
    for _ in (bar := trange(EPOCHS, unit="epoch")):
        batches = np.split(shuffler.permutation(len(images)), starts[1:])
        losses = [step(images[batch], labels[batch]).item() for batch in batches]
        bar.set_postfix(loss=f"{np.mean(losses):.3f}")
    return model


def main() -> int:
    """Train, save, load and report. Fail unless the loaded program has learned."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("out/digits_cnn"), help="the file's prefix"
    )
    prefix = parser.parse_args().out

    pixels, digits = load_digits(return_X_y=True)
    images, held_images, labels, held_labels = train_test_split(
        (pixels / 16).astype("float32").reshape(-1, 1, 8, 8),
        digits.astype("int64"),
        stratify=digits,
        random_state=0,
    )
    dualopt.seed(0)
    model, executor = train(images, labels), static.Executor()
    with static.program_guard(static.Program()):
        x = static.data("images", IMAGES.shape)
        static.save_inference_model(prefix, x, model(x).argmax(1), executor)

    program, (name,), fetches = static.load_inference_model(prefix, executor)
    (guesses,) = executor.run(program, {name: held_images}, fetches)
    accuracy = np.mean(guesses == held_labels)
    print(f"{accuracy:.1%} held-out accuracy from {prefix}.program.safetensors")
    return 0 if accuracy >= WANTED_ACCURACY else 1


if __name__ == "__main__":
    sys.exit(main())
