"""`dualopt.device` on the emulated GPUs."""

from unittest import mock

import cupy
import pytest

import dualopt
from dualopt import device
from dualopt.kernels.places import device_at

pytestmark = pytest.mark.usefixtures("emulated_cupy")


def test_the_gpus_are_counted_and_described():
    assert device.is_compiled_with_cuda()
    assert device.get_available_device() == ["gpu:0", "gpu:1"]
    assert device.get_device(dualopt.to_tensor(1, place="gpu:1")) == 1
    assert device.cuda.get_device_name(1) == "Emulated GPU"
    assert "sm_{}{}".format(*device.cuda.get_device_capability()) == device_at("gpu").architecture


@pytest.mark.parametrize("wait", [device.synchronize, device.cuda.synchronize])
def test_a_wait_raises_what_the_queued_work_of_that_gpu_met(wait):
    dualopt.to_tensor([1.0], place="gpu:1")[[3]]
    wait(0)
    with pytest.raises(IndexError, match="index 3 is out of range"):
        wait(1)


def test_leaving_static_mode_may_choose_the_device():
    dualopt.disable_static(dualopt.CUDAPlace(1))
    assert device.get_device() == "gpu:1"


def test_memory_is_that_of_the_pool_on_the_chosen_gpu(emulated_cupy, monkeypatch):
    pool = mock.Mock(spec=cupy.cuda.MemoryPool)
    pool.used_bytes.side_effect = lambda: 100 + emulated_cupy.cuda.Device().id
    pool.total_bytes.side_effect = lambda: 200 + emulated_cupy.cuda.Device().id
    monkeypatch.setattr(emulated_cupy, "get_default_memory_pool", lambda: pool)
    assert (device.cuda.memory_allocated(), device.cuda.memory_allocated(1)) == (100, 101)
    device.set_device("gpu:1")
    assert (device.cuda.memory_reserved(), device.cuda.memory_reserved("gpu:0")) == (201, 200)
    device.empty_cache()
    pool.free_all_blocks.assert_called_once_with()
