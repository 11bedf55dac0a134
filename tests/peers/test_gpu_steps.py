"""The whole steps of the GPU benchmark, at toy sizes on the CPU."""

import numpy as np
import pytest

from benchmarks.gpu_steps import contest, with_dualopt, with_jax, with_torch
from benchmarks.gpu_steps.models import ConvNet, Perceptron, Transformer

TOYS = [Perceptron((8, 16, 10), 4), ConvNet((3, 8), 4, 4), Transformer(33, 1, 16, 2, 8, 2)]


@pytest.mark.parametrize("model", TOYS, ids=lambda model: type(model).__name__)
@pytest.mark.parametrize(
    ("library", "how"),
    [(with_dualopt, "static"), (with_torch, "eager"), (with_jax, "jit")],
    ids=["dualopt", "torch", "jax"],
)
def test_each_library_learns_each_model(library, how, model, monkeypatch):
    monkeypatch.setattr(library, "RATE", 0.01)
    step = library.training(model, "cpu", how).step
    losses = [float(step()) for _ in range(10)]
    assert np.isfinite(losses).all() and losses[-1] < 0.95 * losses[0]


def test_a_library_that_fails_costs_only_its_own_row():
    measured = contest.measure(TOYS[0], ["no such library", "static"], 2, "cpu")
    failed, ours = contest.rows("toy", measured)
    assert failed[2] == "failed: KeyError: 'no such library'"
    assert len(measured["static"]) == 2 and ours[5] == "1.00×"
    assert len(failed) == len(ours) == len(contest.HEADER.split("|"))
