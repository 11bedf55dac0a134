"""Choosing a device, asking which there are, and waiting for one."""

from typing import overload

from dualopt.device import cuda
from dualopt.device.cuda import device_count, empty_cache
from dualopt.eager.tensor import Tensor
from dualopt.kernels import places
from dualopt.kernels.places import PlaceLike, set_device

__all__ = [
    "cuda",
    "device_count",
    "empty_cache",
    "get_available_device",
    "get_device",
    "is_compiled_with_cuda",
    "set_device",
    "synchronize",
]


@overload
def get_device(input: None = None) -> str: ...
@overload
def get_device(input: Tensor) -> int: ...
def get_device(input: Tensor | None = None) -> str | int:
    """Return the name of the current device. For a tensor, return its GPU's number, or -1.

    >>> dualopt.get_device(dualopt.to_tensor(1, place="cpu"))
    -1
    """
    if input is None:
        return places.get_device()
    if not isinstance(input, Tensor):
        raise TypeError(f"get_device takes a tensor or nothing, got {input!r}")
    return int(input.place.name.partition(":")[2] or -1)


def is_compiled_with_cuda() -> bool:
    """Return whether a GPU can be used: CuPy is installed, and the driver finds one.

    There is only one build of dualopt, so this answers what scripts ask it for. To learn why a GPU
    cannot be used, call `set_device("gpu")`.

    >>> name = "gpu" if dualopt.is_compiled_with_cuda() else "cpu"
    """
    return device_count() > 0


def get_available_device() -> list[str]:
    """Return the names of the GPUs that can be used."""
    return [f"gpu:{index}" for index in range(device_count())]


def synchronize(device: PlaceLike | int | None = None) -> None:
    """Wait for the work queued on a device, or the current one, and raise any error that it met.

    An integer is a GPU's number. The CPU has no queue, so there it returns at once.

    >>> dualopt.device.synchronize("cpu")
    """
    if isinstance(device, int):
        cuda.synchronize(device)
    else:
        places.device_at(device).wait()
