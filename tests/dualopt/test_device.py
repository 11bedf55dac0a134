"""`dualopt.device` where there is no GPU. tests/cuda has the rest."""

import sys

import pytest

import dualopt
from dualopt import device

pytestmark = pytest.mark.host_only


def test_without_cupy_a_script_chooses_the_cpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    place = device.set_device("gpu" if dualopt.is_compiled_with_cuda() else "cpu")
    assert (place.name, device.get_device(), device.get_device(dualopt.ones([1]))) == (
        "cpu",
        "cpu",
        -1,
    )
    assert (device.cuda.device_count(), device.get_available_device()) == (0, [])
    device.synchronize()
    device.cuda.empty_cache()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: device.cuda.memory_allocated("cpu"), ValueError, "must be a GPU, got 'cpu'"),
        (lambda: device.synchronize(-1), ValueError, "at least 0, got -1"),
        (lambda: device.synchronize("xpu"), ValueError, "a device must be"),
        (lambda: device.get_device("cpu"), TypeError, "takes a tensor or nothing"),
    ],
)
def test_a_wrong_device_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
