"""The emulated GPU refuses what CuPy lacks, so suites that pass on it keep to CuPy's interface."""

import inspect

import cupy
import numpy as np
import pytest

import dualopt
from dualopt.eager.dispatch import apply
from dualopt.eager.op import Op, like_input
from tests.cuda.emulator import machine, modules
from tests.cuda.emulator.machine import RefusedError

pytestmark = pytest.mark.usefixtures("emulated_cupy")

_NUMPY_ONLY = {
    "no cupy.errstate": lambda xp, x: xp.errstate(all="ignore"),
    "no ndarray.ctypes": lambda xp, x: x.ctypes,
    "sum takes no where": lambda xp, x: x.sum(where=x > 0),
    "max takes no initial": lambda xp, x: xp.max(x, initial=0),
    "add takes no where": lambda xp, x: xp.add(x, x, out=x, where=x > 0),
    "no implicit conversion": lambda xp, x: np.asarray(x),
    "NumPy array is no operand": lambda xp, x: x + np.ones(2),
    "matmul cannot be trusted": lambda xp, x: xp.matmul(x.astype(dualopt.bfloat16), x),
    "add.at cannot be trusted": lambda xp, x: xp.add.at(x.astype(dualopt.bfloat16), 0, 1),
}


@pytest.mark.parametrize("message", _NUMPY_ONLY)
def test_a_planted_op_that_works_only_with_numpy_is_refused(message):
    op = Op("planted", like_input, lambda device, out, x: _NUMPY_ONLY[message](device.xp, x))
    assert apply(op, dualopt.ones([2, 2])).shape == [2, 2]
    with pytest.raises(RefusedError, match=message):
        apply(op, dualopt.ones([2, 2]).to("gpu"))


def test_work_for_a_device_that_is_not_current_is_refused(emulated_cupy):
    with emulated_cupy.cuda.Device(1):
        x = emulated_cupy.zeros(2)
    with pytest.raises(RefusedError, match="gpu:1 while gpu:0"):
        x + x


def test_a_result_stays_on_the_device_until_the_host_waits_for_it(emulated_cupy):
    x = emulated_cupy.ones(4)
    with machine.counting() as counts:
        total = x[1:].sum()
    assert counts == {"allocations": 1} and not hasattr(total.flags, "writeable")
    with machine.counting() as counts:
        assert float(total) == 3
    assert counts == {"waits": 1}


@pytest.mark.parametrize("name", ["Device", "Event", "Stream", "MemoryPointer", "Module"])
def test_the_emulated_driver_has_only_methods_that_cupy_has(name):
    methods = dict(
        inspect.getmembers(
            getattr(modules if name == "Module" else machine, name), inspect.isfunction
        )
    )
    assert set(methods) - {"submit", "reach"} <= set(dir(getattr(cupy.cuda, name)))


def test_the_emulated_runtime_has_only_functions_that_cupy_has(emulated_cupy):
    assert set(vars(emulated_cupy.cuda)) <= set(dir(cupy.cuda))
    assert set(vars(emulated_cupy.cuda.runtime)) <= set(dir(cupy.cuda.runtime))
