"""The stand-in for the `cupy` module, and putting it behind `load_cupy`."""

import os
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import cupy
import numpy as np
import pytest

import dualopt
from dualopt.kernels.cuda.device import gpu
from dualopt.kernels.cuda.library import load_cupy
from tests.cuda.emulator import cublas, cudnn, machine, modules
from tests.cuda.emulator.arrays import Array, call, checked_call
from tests.cuda.emulator.signatures import find

_BUILDS = Path(__file__).parents[3] / ".pytest_cache" / "emulator"


class _Function:
    """A function of CuPy's, or a method of one of its ufuncs, done by NumPy's."""

    def __init__(self, name, real, function):
        self._name, self._real, self._function = name, real, function

    def __call__(self, *args, **keywords):
        return checked_call(self._real, self._name, self._function, *args, **keywords)

    def __getattr__(self, name):
        real = find(self._real, name)
        return _Function(f"{self._name}.{name}", real, getattr(self._function, name))


def _solver(name):
    """A function of `cupy.linalg`, held to what cuSOLVER can be trusted with."""

    def solve(x, *args, **keywords):
        if x.dtype not in (np.float32, np.float64) or not np.isfinite(x).all():
            raise machine.RefusedError(f"cuSOLVER's {name} needs finite float32 or float64 values")
        if x.ndim > 2:
            raise machine.RefusedError(f"CuPy's {name} has another method for a stack")
        machine.wait()
        found = getattr(np.linalg, name)(x, *args, **keywords)
        return tuple(found) if isinstance(found, tuple) else found

    return _Function(name, find(cupy.linalg, name), solve)


class EmulatedCupy:
    __version__ = f"{cupy.__version__} (emulated)"
    ndarray = Array
    linalg = SimpleNamespace(**{name: _solver(name) for name in ("eigh", "qr", "svd")})
    cuda = SimpleNamespace(
        Device=machine.Device,
        Event=machine.Event,
        MemoryPointer=lambda memory, offset: (memory, offset),
        Module=modules.Module,
        PinnedMemory=machine.PinnedMemory,
        Stream=machine.Stream,
        UnownedMemory=machine.UnownedMemory,
        alloc_pinned_memory=machine.alloc_pinned_memory,
        get_current_stream=machine.get_current_stream,
        using_allocator=lambda allocator: nullcontext(),  # a capture refuses allocations itself
        driver=SimpleNamespace(ctxGetCurrent=machine.current_context),
        nvrtc=modules.Nvrtc(),
        runtime=SimpleNamespace(
            CUDARuntimeError=cupy.cuda.runtime.CUDARuntimeError,
            streamCaptureModeThreadLocal=cupy.cuda.runtime.streamCaptureModeThreadLocal,
            getDevice=lambda: machine.Device().id,
            setDevice=machine.set_device,
            pointerGetAttributes=machine.pointer_attributes,
            getDeviceCount=lambda: 2,
            getDeviceProperties=lambda index: {"name": b"Emulated GPU"},
        ),
    )

    def __getattr__(self, name):
        real = find(cupy, name)
        if isinstance(real, type) or not callable(real):
            return real
        return _Function(name, real, getattr(np, name))

    def get_default_memory_pool(self):
        return SimpleNamespace(free_all_blocks=machine.wait)

    def empty(self, shape, dtype=float):
        array = call("empty", np.empty, shape, dtype)
        array._values.reshape(-1).view(np.uint8).fill(0xCD)  # a pool's memory is not fresh zeros
        return array

    def asarray(self, a, dtype=None):
        if isinstance(a, Array):
            return call("asarray", np.asarray, a, dtype)
        machine.wait()
        return call("asarray", lambda: np.array(a, dtype))

    def from_dlpack(self, x):
        return x.__dlpack__()[...]


@contextmanager
def emulated():
    """Make "gpu:0" and "gpu:1" the emulated GPUs for a body, and give the stand-in for CuPy."""
    stand_in = EmulatedCupy()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DUALOPT_CACHE_DIR", os.environ.get("DUALOPT_EMULATOR_CACHE", str(_BUILDS)))
        for name, module in list(sys.modules.items()):
            if name.startswith("dualopt.") and vars(module).get("load_cupy") is load_cupy:
                patch.setattr(module, "load_cupy", lambda: stand_in)
        patch.setattr("dualopt.kernels.cuda.cudnn.load_cudnn", lambda: cudnn)
        patch.setattr("dualopt.kernels.cuda.cublas.load_cublaslt", lambda: cublas)
        gpu.cache_clear()
        try:
            yield stand_in
        finally:
            dualopt.set_device("cpu")
            gpu.cache_clear()
