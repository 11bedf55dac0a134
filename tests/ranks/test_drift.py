"""Ranks that would train on apart get an error that names the difference."""

import json

import pytest

from tests.ranks.launch import launch, output_of

NAMED = {
    "rate": "rank 0 has the learning rate 0.01, but rank 1 has the learning rate 0.02",
    "beta": "rank 1 has beta1 = 0.5 in group 0",
    "multiplier": "lr times 2.0",
    "frozen": "rank 1 has '1' frozen",
    "loss scale": "rank 1 has the loss scale 8.0",
    "weights": "'parameter 0' has other values on rank 1",
    "state": "rank 0 has '0' at step 2, but rank 1 has '0' at step 0",
}


def test_each_difference_is_named_before_the_step_that_it_would_spoil():
    whole, sharded = json.loads(output_of(2, "-m", "tests.ranks.drifting"))
    for found in (whole, sharded):
        assert found["same weights"] is None
        assert found["hidden overflow"] == [0.75, 2.0]
        assert found["converted"] == 0.75
        for name, text in NAMED.items():
            assert found[name][0] == 2 and text in found[name][1], name
    step, message = whole["one bit"]
    assert step < 2 + 16 and "'parameter 0' has other values" in message


@pytest.mark.parametrize(("value", "shown"), [(None, "False"), ("1", "True"), ("yes", "one of")])
def test_mpi_gets_device_pointers_only_when_the_user_says_so(value, shown, monkeypatch):
    monkeypatch.delenv("DUALOPT_CUDA_AWARE_MPI", raising=False)
    if value is not None:
        monkeypatch.setenv("DUALOPT_CUDA_AWARE_MPI", value)
    done = launch(0, "-c", "from dualopt.parallel.world import world; print(world()._cuda_aware)")
    assert shown in done.stdout + done.stderr
