"""Scratch for an op that is bound as a long loop of calls, whose rounds can share their memory."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from dualopt.kernels.device import Device, binder
from dualopt.kernels.dtypes import UINT8, DType
from dualopt.kernels.launch import Array
from dualopt.kernels.settings import Scope


class SharedScratch:
    """Hands the scratch of one `frame` on to the next. Bind the largest round first."""

    def __init__(self, device: Device) -> None:
        self._device, self._outer = device, binder.get()
        self._free: list[Array] = []
        self._taken: list[Array] = []

    def serving(self) -> Scope:
        """Return the scope in which `device.scratch` comes from here."""
        return Scope((binder, self))

    @contextmanager
    def frame(self) -> Iterator[None]:
        """Let the calls that are bound after the body overwrite the scratch that it took."""
        depth = len(self._taken)
        yield
        self._free = sorted([*self._free, *self._taken[depth:]], key=len)
        del self._taken[depth:]

    def scratch(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Return an array in the smallest free room that fits, or in a new one."""
        size = math.prod(shape) * dtype.itemsize
        at = next((at for at, room in enumerate(self._free) if len(room) >= size), None)
        new = self._device.empty if self._outer is None else self._outer.scratch
        self._taken.append(new((size,), UINT8) if at is None else self._free.pop(at))
        return self._device.carve(self._taken[-1], 0, shape, dtype)

    def blame(self, error: Exception) -> None:
        """Add the op and the user's line to an error, in a plan."""
        if self._outer is not None:
            self._outer.blame(error)
