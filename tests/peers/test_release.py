"""`dualopt.torch` takes the release's calls, and goes on from its state dicts."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dualopt.torch
from tests.release import SAMPLES, surface
from tests.release.test_calls import recorded
from tests.release.torch_states import AFTER, DISTRIBUTED, RUNS, Run
from tests.release.values import deviation, expected


def saved(name):
    return torch.load(SAMPLES / "torch_states" / f"{name}.pt", weights_only=True)


def assert_holds(run, state):
    """The live state keeps its keys, whatever becomes of those in a state dict."""
    torch.testing.assert_close(run.model.state_dict(), state["model"], rtol=0, atol=0)
    for at, parameter in enumerate(run.model.parameters()):
        for key, value in state["opt"]["state"][at].items():
            live = run.opt.state[parameter][key]
            assert live.shape == value.shape and (live == value).all(), key


def test_every_public_name_takes_the_arguments_that_it_took():
    assert list(surface.faults(recorded("dualopt.torch"))) == []


@pytest.mark.parametrize("name", RUNS)
def test_a_state_dict_loads_to_the_bit(name):
    assert_holds(Run(name).restore(saved(name)), saved(name))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_goes_on_from_a_state_dict_and_needs_it(name):
    # A change to the rounding of weights or state moves a run by a few percent.
    tolerance = 0.05 if "16" in name or "8bit" in name else 1e-4
    resumed, afresh = Run(name).restore(saved(name)), Run(name)
    afresh.model.load_state_dict(saved(name)["model"])
    start, end = resumed.weights(), expected("torch_states", name)
    assert deviation(start, resumed.train(AFTER).weights(), end) < tolerance
    assert deviation(start, afresh.train(AFTER).weights(), end) > 2 * tolerance


@pytest.mark.parametrize("name", DISTRIBUTED)
def test_a_distributed_checkpoint_resumes_as_the_state_dict_does(name):
    options = {"planner": dualopt.torch.LoadPlanner()} if "8bit" in name else {}
    run = Run(name).through(dcp.load, SAMPLES / "torch_states" / name, **options)
    assert_holds(run, saved(name))
    assert (
        run.train(AFTER).weights() == Run(name).restore(saved(name)).train(AFTER).weights()
    ).all()


def test_a_folder_of_codes_needs_the_planner():
    folder, run = SAMPLES / "torch_states" / "AdamW8bit", Run("AdamW8bit")
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        run.through(dcp.load, folder)
    run.opt = dualopt.torch.AdamW(run.model.parameters())
    with pytest.raises(ValueError, match="8-bit codes that were cast.*LoadPlanner"):
        run.through(dcp.load, folder)
    run.through(dcp.load, folder, planner=dualopt.torch.LoadPlanner())
    wanted = Run("AdamW8bit")
    start = wanted.restore(saved("AdamW8bit")).weights()
    assert deviation(start, run.train(AFTER).weights(), wanted.train(AFTER).weights()) < 0.05
