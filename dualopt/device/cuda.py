"""The GPUs: how many there are, what they are, and the memory that dualopt holds on them.

`device` is a GPU's number, name or place. None is the current device if that is a GPU, else GPU 0.
"""

from typing import Any

from dualopt.kernels.device import CUDAPlace, Device
from dualopt.kernels.places import PlaceLike, device_at

__all__ = [
    "device_count",
    "empty_cache",
    "get_device_capability",
    "get_device_name",
    "memory_allocated",
    "memory_reserved",
    "synchronize",
]


def _gpu(device: PlaceLike | int | None) -> Device:
    found = device_at(CUDAPlace(device) if isinstance(device, int) else device)
    if found.is_host and device is not None:
        raise ValueError(f"device must be a GPU, got {device!r}")
    return device_at("gpu") if found.is_host else found


def _ask_pool(gpu: Device, method: str) -> Any:
    with gpu.active():
        return getattr(gpu.xp.get_default_memory_pool(), method)()


def device_count() -> int:
    """Return how many GPUs can be used: 0 without CuPy, a driver or a card.

    >>> dualopt.device.cuda.device_count() >= 0
    True
    """
    from dualopt.kernels.cuda import library  # noqa: PLC0415 - a CPU's start does without it

    try:
        return library.count_gpus()
    except library.GpuUnavailableError:
        return 0


def synchronize(device: PlaceLike | int | None = None) -> None:
    """Wait for the work queued on a GPU's current stream, and raise any error that it met."""
    _gpu(device).wait()


def get_device_name(device: PlaceLike | int | None = None) -> str:
    """Return a GPU's product name."""
    with (gpu := _gpu(device)).active():
        runtime = gpu.xp.cuda.runtime
        return str(runtime.getDeviceProperties(runtime.getDevice())["name"].decode())


def get_device_capability(device: PlaceLike | int | None = None) -> tuple[int, int]:
    """Return the major and the minor number of a GPU's compute capability."""
    with (gpu := _gpu(device)).active():
        return divmod(int(gpu.xp.cuda.Device().compute_capability), 10)


def memory_allocated(device: PlaceLike | int | None = None) -> int:
    """Return the bytes that tensors, state and programs use on a GPU, from CuPy's default pool."""
    return int(_ask_pool(_gpu(device), "used_bytes"))


def memory_reserved(device: PlaceLike | int | None = None) -> int:
    """Return `memory_allocated` plus the freed bytes that the pool keeps for reuse."""
    return int(_ask_pool(_gpu(device), "total_bytes"))


def empty_cache() -> None:
    """Give the current GPU's freed memory back to the driver. With no GPU there is none to give."""
    if device_count():
        _ask_pool(_gpu(None), "free_all_blocks")
