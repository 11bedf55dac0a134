"""A run saved in one mode and resumed in a new process in the other ends on the same bits."""

import subprocess
import sys
from pathlib import Path

import pytest

import dualopt
from tests.bits import assert_same_bits
from tests.dualopt.checkpoint import training
from tests.dualopt.checkpoint.training import SAVED_AT, STEPS, Run
from tests.dualopt.optimizer.catalog import CASES


@pytest.mark.parametrize(("first", "second"), [("eager", "static"), ("static", "eager")])
def test_every_optimizer_resumes_in_the_middle_of_an_accumulation(
    first, second, tmp_path, pytestconfig
):
    for case in CASES:
        state = Run(case, seed=1).train(first, range(SAVED_AT)).state()
        assert state["opt"]["accumulation"]["calls"] == 1
        dualopt.save(state, tmp_path / case.id)
    # A new process has the emulated GPU only if it is started within it.
    within = ["tests.cuda.emulator"] if pytestconfig.getoption("device") == "emulated" else []
    arguments = [training.__name__, tmp_path, second, dualopt.get_device()]
    command = [sys.executable, "-m", *within, *arguments]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)
    for case in CASES:
        unbroken = Run(case, seed=1).train(first, range(STEPS)).state()
        for own in unbroken["opt"]["state"].values():
            assert SAVED_AT // 2 < own["step"].item() < STEPS // 2  # it went on, and skipped too
            assert own["master"].isfinite().all()
        assert_same_bits(dualopt.load(tmp_path / "end" / case.id), unbroken, case.id)
