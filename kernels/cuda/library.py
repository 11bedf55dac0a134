"""Reaching CuPy and a GPU, on first use: touching CUDA before a fork would break the child."""

import importlib
from typing import Any

_INSTALL = (
    'install dualopt with the extra for your driver, as in pip install ".[cuda13]" or ".[cuda12]"'
)


class GpuUnavailableError(RuntimeError):
    """A GPU was asked for, and there is none to use. Nothing falls back to the CPU."""


def load_cupy() -> Any:
    """Return the `cupy` module."""
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        problem = "is not installed" if absent else f"cannot be imported ({error})"
        raise GpuUnavailableError(f"a GPU needs CuPy, which {problem}: {_INSTALL}") from error


def count_gpus() -> int:
    """Return how many GPUs there are, or raise an error that says why there is none."""
    runtime = load_cupy().cuda.runtime
    try:
        count, reason = int(runtime.getDeviceCount()), "it counts 0"
    except runtime.CUDARuntimeError as error:
        count, reason = 0, str(error)
    if count:
        return count
    if runtime.driverGetVersion() == 0:
        raise GpuUnavailableError("a GPU needs an NVIDIA driver, and none is installed")
    if "InsufficientDriver" in reason:
        raise GpuUnavailableError(
            f"the NVIDIA driver, for CUDA {runtime.driverGetVersion() // 1000}, is too old for "
            f"this CuPy: update it, or {_INSTALL}"
        )
    raise GpuUnavailableError(
        f"the NVIDIA driver finds no GPU ({reason}). Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    )
