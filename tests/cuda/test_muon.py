"""Muon's launches on a GPU."""

import pytest

import dualopt
from tests.cuda.emulator import machine
from tests.dualopt.optimizer.runs import parameters, values
from tests.dualopt.optimizer.test_muon import muon

pytestmark = pytest.mark.usefixtures("emulated_cupy")


def test_more_matrices_of_a_shape_take_no_more_launches_and_nothing_waits():
    dualopt.set_device("gpu")
    found = []
    for count in (2, 9):
        params = parameters(shapes := [(16, 40)] * count)
        for p, g in zip(params, values(shapes), strict=True):
            p.grad = dualopt.to_tensor(g)
        opt = muon(params, gram=True)
        opt.step()
        with machine.counting() as counts:
            opt.step()
        found.append(counts)
    assert found[0] == found[1]
    assert found[0]["launches"] > 0 and set(found[0]) <= {"launches", "copies"}
