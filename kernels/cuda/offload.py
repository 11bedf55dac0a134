"""Pinned host memory as a GPU's arrays. Under unified addressing, kernels reach it as it is."""

import os
import weakref
from collections.abc import Callable
from typing import Any

from dualopt.kernels.dtypes import UINT8
from dualopt.kernels.launch import Array

_IN_HOST_MEMORY = 1  # cudaMemoryTypeHost


class _Lease:
    """What an array and its views hold, for as long as they use the memory."""


class HostMemory:
    """One GPU's offloaded arrays. Each has an allocation of its own size, since pools round up."""

    def __init__(self, cupy: Any, index: int, active: Callable[[], Any]) -> None:
        self._cupy, self._index, self._active, self._process = cupy, index, active, os.getpid()
        self._unused: list[Any] = []

    def zeros(self, nbytes: int, is_capturing: Callable[[], bool] | None) -> Array:
        """Return an array of bytes. The GPU must be current."""
        cuda, lease = self._cupy.cuda, _Lease()
        try:
            pinned = cuda.PinnedMemory(nbytes)
        except cuda.runtime.CUDARuntimeError as error:
            raise MemoryError(
                f"offload could not pin {nbytes:,} more bytes of host memory ({error}). Offload "
                "fewer groups, or lower optim_bits."
            ) from None
        weakref.finalize(lease, self._free, pinned, is_capturing).atexit = False
        memory = cuda.UnownedMemory(pinned.ptr, nbytes, lease, self._index)
        array = self._cupy.ndarray((nbytes,), UINT8, cuda.MemoryPointer(memory, 0))
        array.fill(0)
        return array

    def holds(self, array: Array) -> bool:
        """Return whether an array that is not empty lies in host memory."""
        attributes = self._cupy.cuda.runtime.pointerGetAttributes(array.data.ptr)
        return bool(attributes.type == _IN_HOST_MEMORY)

    def _free(self, pinned: Any, is_capturing: Callable[[], bool] | None) -> None:
        """Wait for all streams, and free. A capture allows neither, so the next call does it."""
        cuda = self._cupy.cuda
        self._unused.append(pinned)
        if os.getpid() != self._process or (is_capturing is not None and is_capturing()):
            return
        if (stream := cuda.get_current_stream()).ptr and stream.is_capturing():
            return
        unused, self._unused = self._unused, []
        with self._active():
            cuda.Device(self._index).synchronize()
        unused.clear()
