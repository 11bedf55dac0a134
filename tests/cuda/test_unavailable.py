"""Asking for a GPU that cannot be had says why, and never falls back to the CPU."""

import sys
from unittest import mock

import pytest

import dualopt
from dualopt import nn, optimizer
from dualopt.kernels import places
from dualopt.kernels.cuda.device import gpu
from dualopt.kernels.cuda.library import GpuUnavailableError, load_cupy

INSUFFICIENT_DRIVER, NO_DEVICE = 35, 100

REQUESTS = {
    "set_device": dualopt.set_device,
    "to_tensor": lambda name: dualopt.to_tensor([1.0], place=name),
    "Tensor.to": lambda name: dualopt.ones([1]).to(name),
    "Layer.to": lambda name: nn.Linear(1, 1).to(name),
}


@pytest.fixture(params=REQUESTS)
def assert_refused(request, monkeypatch):
    monkeypatch.setattr(places, "_gpu", gpu.__wrapped__)  # forgets GPUs that were found before

    def check(message, name="gpu"):
        with pytest.raises(GpuUnavailableError, match=message):
            REQUESTS[request.param](name)
        assert dualopt.get_device() == "cpu"

    return check


def test_without_cupy(assert_refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_refused("needs CuPy, which is not installed.*cuda13")


def test_with_a_broken_cupy(assert_refused, monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('no libcudart')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    assert_refused("cannot be imported .no libcudart")


@pytest.mark.parametrize(
    ("driver", "status", "message"),
    [
        (0, INSUFFICIENT_DRIVER, "needs an NVIDIA driver, and none is installed"),
        (12040, INSUFFICIENT_DRIVER, "for CUDA 12, is too old"),
        (13000, NO_DEVICE, "finds no GPU.*CUDA_VISIBLE_DEVICES"),
    ],
    ids=["no driver", "old driver", "no device"],
)
def test_without_a_driver_or_a_device(driver, status, message, assert_refused, monkeypatch):
    runtime = load_cupy().cuda.runtime
    failing = mock.Mock(side_effect=runtime.CUDARuntimeError(status))
    monkeypatch.setattr(runtime, "getDeviceCount", failing)
    monkeypatch.setattr(runtime, "driverGetVersion", lambda: driver)
    assert_refused(message)


@pytest.mark.parametrize("name", ["gpu:2", "cuda:2"])
def test_with_an_index_past_the_last_gpu(name, assert_refused, monkeypatch):
    monkeypatch.setattr(load_cupy().cuda.runtime, "getDeviceCount", lambda: 2)
    assert_refused("there is no gpu:2: the last one is gpu:1", name)


def test_kernel_sources_need_no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    sources = optimizer.AdamW(parameters=nn.Linear(2, 2).parameters()).kernel_sources("cuda")
    assert sources
    assert all("__global__" in text for text in sources.values())
