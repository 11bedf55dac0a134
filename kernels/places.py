"""From the names of places to devices, and the device on which new tensors are made."""

import re
from typing import Any, TypeAlias

from dualopt.kernels.cpu.device import CPU
from dualopt.kernels.device import Device, Place
from dualopt.kernels.settings import Scope, Setting

PlaceLike: TypeAlias = Place | str

_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_PINNED = 1, 2, 3

_current: Device = CPU
_preferred: Setting[Device | None] = Setting("preferred", None)


def _gpu(index: int) -> Device:
    from dualopt.kernels.cuda.device import gpu  # noqa: PLC0415 - a CPU's start does without it

    return gpu(index)


def device_at(place: PlaceLike | None) -> Device:
    """Return the device of a place or of its name, or the current device for None."""
    if place is None:
        return _preferred.get() or _current
    name = place.name if isinstance(place, Place) else place
    if name == "cpu" or (isinstance(name, str) and re.fullmatch("cpu:[0-9]+", name)):
        return CPU  # the number is only a label, by which replicas are counted
    if isinstance(name, str) and (found := re.fullmatch("(?:gpu|cuda)(?::([0-9]+))?", name)):
        return _gpu(int(found[1] or 0))
    raise ValueError(f"a device must be 'cpu', 'gpu', 'gpu:N', 'cuda:N', or a Place, got {place!r}")


def set_device(device: PlaceLike) -> Place:
    """Choose the device on which new tensors and parameters are made, and return its place."""
    global _current  # noqa: PLW0603
    _current = device_at(device)
    return _current.place


def making_on(device: Device) -> Scope:
    """Have the body's new tensors made on a device, in this thread alone."""
    return Scope((_preferred, device))


def get_device() -> str:
    """Return the name of the current device."""
    return device_at(None).place.name


def device_of_dlpack(exporter: Any) -> Device:
    """Return the device on which an object that speaks DLPack has its memory."""
    kind, index = exporter.__dlpack_device__()
    if kind in (_DLPACK_CPU, _DLPACK_PINNED):
        return CPU
    if kind == _DLPACK_CUDA:
        return _gpu(index)
    raise ValueError(f"DLPack device type {int(kind)} is not supported")
