"""What the release saved keeps opening, and a run goes on from it as it did then."""

import shutil

import numpy as np
import pytest

import dualopt
from dualopt.__main__ import main
from dualopt.module import Module
from tests.release import SAMPLES, checkpoints, fitting, programs
from tests.release.checkpoints import AFTER, Run
from tests.release.values import assert_holds, deviation, digest, expected, joined

each_run = pytest.mark.parametrize("name", checkpoints.RUNS)


def saved(name):
    return dualopt.load(SAMPLES / "checkpoints" / f"{name}.safetensors")


@each_run
def test_a_checkpoint_loads_to_the_bit(name):
    assert digest(saved(name)) == expected("checkpoints", f"{name} digest")
    assert_holds(Run(name).restore(saved(name)).state(), saved(name))


@each_run
def test_a_run_goes_on_from_a_checkpoint_and_needs_its_state(name):
    # A change to the rounding of weights or state moves a run by a few percent.
    tolerance = 0.05 if "16" in name or "8bit" in name else 1e-4
    resumed, afresh = Run(name).restore(saved(name)), Run(name)
    afresh.model.set_state_dict(saved(name)["model"])
    start, end = resumed.weights(), expected("checkpoints", name)
    assert deviation(start, resumed.train(AFTER).weights(), end) < tolerance
    assert deviation(start, afresh.train(AFTER).weights(), end) > 2 * tolerance


@pytest.mark.parametrize("name", checkpoints.SCHEDULES)
def test_a_schedule_goes_on_from_its_state(name):
    schedule = checkpoints.schedule(name)
    schedule.set_state_dict(saved("schedules")[name])
    np.testing.assert_allclose(checkpoints.rates(schedule, AFTER), expected("checkpoints", name))


def test_the_command_line_lists_a_checkpoint(capsys):
    assert main(["inspect", str(SAMPLES / "checkpoints" / "8bit.safetensors")]) == 0
    assert "moment1.range" in capsys.readouterr().out


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_a_saved_program_computes_what_it_did(name):
    tolerance = 2.0**-6 if name == "half_precision" else 1e-5
    for key, found in programs.results_of(SAMPLES / "programs" / name).items():
        if key.endswith("types"):
            assert found == expected("programs", key).tolist()
        else:
            np.testing.assert_allclose(found, expected("programs", key), tolerance, tolerance)


def test_a_module_loads_the_weights_that_fit_saved():
    model = Module.load(SAMPLES / "fitting" / "run", 1, True, **fitting.parts())
    assert (joined(model.network.state_dict().values()) == expected("fitting", "start")).all()


def test_fit_goes_on_from_its_files(tmp_path):
    shutil.copytree(SAMPLES / "fitting", tmp_path, dirs_exist_ok=True)
    start, end = expected("fitting", "start"), expected("fitting", "end")
    assert deviation(start, fitting.fit(tmp_path / "run", 3), end) < 1e-4
