"""Thinning the matrix loses no rule and no set-up."""

import subprocess
import sys
from pathlib import Path

from tests.dualopt.optimizer.catalog import CASES
from tests.dualopt.optimizer.runs import SETUPS

TEST = "tests/dualopt/optimizer/test_modes.py::test_modes_and_the_numpy_rendering_agree"
PAIRS = {f"{TEST}[cpu-{case.id}-{setup}]": (case.id, setup) for case in CASES for setup in SETUPS}


def collected(*options):
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "--device=cpu", TEST]
    printed = subprocess.check_output(
        [*command, *options], cwd=Path(__file__).parents[1], text=True
    )
    return [PAIRS[line] for line in printed.splitlines() if line.startswith(TEST)]


def test_each_rule_meets_one_setup_and_each_setup_a_few_rules():
    pairs = collected()
    for case in CASES:
        assert sum(rule == case.id for rule, _ in pairs) == (
            len(SETUPS) if case.id == "AdamW" else 1
        )
    for setup in SETUPS:
        assert sum(other == setup for _, other in pairs) >= 2


def test_the_full_matrix_holds_every_pair():
    assert sorted(collected("--full-matrix")) == sorted(PAIRS.values())
