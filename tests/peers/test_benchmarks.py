"""The benchmark gives every library the same job, and prints its tables."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from benchmarks import optimizers, with_dualopt
from benchmarks.workloads import SIZES, Workload
from dualopt import optimizer

TINY = Workload("tiny")


def test_the_largest_size_is_gpt2():
    assert (len(SIZES["gpt2"]), Workload("gpt2").count) == (148, 124_439_808)


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("peer", ["torch", "optax"])
def test_a_peer_ends_on_the_same_parameters(peer, mixed):
    workload = Workload("tiny", mixed)
    updates = [
        with_dualopt.Update(workload),
        import_module(f"benchmarks.with_{peer}").Update(workload),
    ]
    for update in updates * 10:
        update.move_gradients()
        update.step()
    ours, theirs = (np.concatenate(update.values(), axis=None) for update in updates)
    np.testing.assert_allclose(ours, theirs, rtol=2.0**-7 if mixed else 0, atol=1e-6)


def test_every_optimizer_is_measured():
    kinds = [getattr(optimizer, name) for name in optimizer.__all__]
    shipped = {k for k in kinds if isinstance(k, type) and issubclass(k, optimizer.Optimizer)}
    assert {getattr(optimizer, name) for name in optimizers.CASES} == shipped - {
        optimizer.Optimizer
    }


@pytest.mark.parametrize("name", optimizers.CASES)
def test_each_of_torchs_forms_does_the_job_of_our_optimizer(name):
    start, gradients = (list(draw()) for draw in (TINY.parameters, TINY.gradients))
    pair = optimizers.Pair(name, start, gradients)
    forms = [step for form, step in pair.steps.items() if form != "dualopt"]
    for step in forms * 8:
        pair.steps["dualopt"]()
        step()
    for first, ours, theirs in zip(start, pair.ours, pair.theirs, strict=True):
        moved = theirs.numpy() - first
        assert moved.any()
        # Where epsilon stands differs in RMSProp and Adamax, which shows on the least gradients.
        assert np.linalg.norm(ours.numpy() - theirs.numpy()) < 2e-3 * np.linalg.norm(moved)


@pytest.mark.parametrize(
    ("size", "times", "verdict"),
    [
        ("gpt2", {"foreach": 4.0}, "4×: met"),
        ("gpt2", {"foreach": 3.9, "loop": 9.0}, "4×: MISSED"),
        ("gpt2", {"fused": 1.0}, ""),
        ("tiny", {"foreach": 1.0}, ""),
    ],
)
def test_the_target_applies_to_foreach_on_gpt2(size, times, verdict):
    row = optimizers.row(size, "NAdam", {"dualopt": 1.0, **times})
    assert (len(row), row[-1]) == (optimizers.HEADER.count("|") + 1, verdict)


def test_the_report_has_a_row_for_each_measurement():
    command = [sys.executable, "-m", "benchmarks.step", "--sizes", "tiny", "--rounds", "1"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], encoding="utf-8")
    for workload in (Workload("tiny"), Workload("tiny", mixed=True)):
        assert f"| {workload} | kept |" in printed
        assert f"| {workload} | fresh |" in printed
    assert "| 4 tensors, 9,610 values |" in printed
    for name in optimizers.CASES:
        assert f"| tiny | {name} |" in printed
    assert "memory" in printed
