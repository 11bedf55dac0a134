"""The benchmark gives every library the same job, and prints its tables."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from benchmarks import with_dualopt
from benchmarks.workloads import SIZES, Workload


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


def test_the_report_has_a_row_for_each_measurement():
    command = [sys.executable, "-m", "benchmarks.step", "--sizes", "tiny", "--rounds", "1"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], encoding="utf-8")
    for workload in (Workload("tiny"), Workload("tiny", mixed=True)):
        assert f"| {workload} | kept |" in printed
        assert f"| {workload} | fresh |" in printed
    assert "| 4 tensors, 9,610 values |" in printed
    assert "memory" in printed
