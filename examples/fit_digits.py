"""Fit handwritten digits with a Module on two replicas."""

import hashlib
import sys
from typing import Any

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import dualopt
from dualopt import io, module, nn

EPOCHS, BATCH_SIZE, WANTED_ACCURACY = 20, 64, 0.95


def batches() -> tuple[io.NDArrayIter, io.NDArrayIter]:
    """Return the iterators for training and for testing."""
    pixels, digits = load_digits(return_X_y=True)
    images, held_images, labels, held_labels = train_test_split(
        pixels / 16, digits, stratify=digits, random_state=0
    )
    training = io.NDArrayIter(images, labels, BATCH_SIZE, True, last_batch_handle="roll_over")
    return training, io.NDArrayIter(held_images, held_labels, BATCH_SIZE)


def fit(training: Any, context: list[str], kvstore: str) -> module.Module:
    """Return a trained module."""
    dualopt.seed(0)
    network = nn.Sequential(
        nn.Linear(64, 128), nn.BatchNorm1D(128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10)
    )
    model = module.Module(network, nn.CrossEntropyLoss(), context=context)
    model.fit(
        training,
        kvstore=kvstore,
        optimizer="adamw",
        optimizer_params={"learning_rate": 3e-3, "grad_clip": nn.ClipGradByGlobalNorm(1.0)},
        num_epoch=EPOCHS,
    )
    return model


def report(model: module.Module, held_out: io.NDArrayIter) -> int:
    """Print the accuracy and a digest of the weights. Fail unless the model has learned."""
    ((_, accuracy),) = model.score(held_out, "acc")
    weights = b"".join(tensor.numpy().tobytes() for tensor in model.network.state_dict().values())
    print(f"{accuracy:.1%} held-out accuracy, weights {hashlib.sha256(weights).hexdigest()[:16]}")
    return 0 if accuracy >= WANTED_ACCURACY else 1


if __name__ == "__main__":
    training, held_out = batches()
    sys.exit(report(fit(training, ["cpu:0", "cpu:1"], "local"), held_out))
