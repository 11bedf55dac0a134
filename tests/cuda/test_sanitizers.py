"""The kernels stay in bounds and within defined behaviour, under ASan and UBSan."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda.emulator.native import sanitized_environment
from tests.dualopt.optimizer.catalog import CASES
from tests.dualopt.optimizer.runs import SETUPS, every_setup
from tests.matrix import turn

_SCRIPT = """
import dualopt
from tests.cuda.emulator.comparisons import compare_steps, compare_views, planted
from tests.cuda.emulator.library import emulated
from tests.dualopt.optimizer.catalog import CASES

with emulated():
    {}
"""


def _run_sanitized(*lines):
    return subprocess.run(
        [sys.executable, "-c", _SCRIPT.format("\n    ".join(lines))],
        env=sanitized_environment(),
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=False,
    )


@every_setup
def test_every_optimizer_is_clean_and_gives_the_bits_of_the_cpu(setup, pytestconfig):
    # One process for each set-up, since a sanitized one is slow to start.
    chosen = turn(pytestconfig, setup, SETUPS)
    done = _run_sanitized(
        f"for case in CASES[{chosen}]:",
        f"    compare_steps(case, {setup!r})",
        f"    compare_views(case, {setup!r})",
        "    print(case.id)",
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [case.id for case in CASES[chosen]]


def test_adding_rows_is_clean():
    done = _run_sanitized(
        "x = dualopt.to_tensor([[1.0] * 3] * 2, place='gpu', stop_gradient=False)",
        "x[[1, 0, 1]].sum().backward()",
        "print(x.grad.numpy().tolist())",
    )
    assert done.stdout == "[[1.0, 1.0, 1.0], [2.0, 2.0, 2.0]]\n", done.stderr


@pytest.mark.parametrize(
    ("right", "wrong", "report"),
    [
        ("< rest ? items", "<= rest ? items", "heap-buffer-overflow"),
        ("whole && is_aligned<RUN>", "whole && bool", "misaligned address"),
    ],
    ids=["read-past-the-tail", "unaligned-vector"],
)
def test_a_planted_bug_that_changes_no_bit_is_reported(right, wrong, report):
    done = _run_sanitized(
        f"with planted({right!r}, {wrong!r}):", "    compare_views(CASES[0], 'float32')"
    )
    assert done.returncode != 0 and report in done.stderr, done.stderr
