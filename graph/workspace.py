"""The memory that plans work in: one buffer for their variables, and their calls' scratch."""

import math
import threading
import weakref
from collections.abc import Iterable
from typing import Protocol

from dualopt.graph.instruction import Instruction
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import UINT8, DType
from dualopt.kernels.launch import Array
from dualopt.kernels.locks import fork_safe


class _User(Protocol):
    def unbind(self) -> None: ...


class Workspace:
    """The one buffer that an executor's plans share, and the lock under which they take turns."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.lock = fork_safe(threading.RLock())
        self.overflow: list[Array] = []
        """More arrays of bytes, for scratch that finds no gap in the buffer."""
        self._buffer = device.empty((0,), UINT8)
        self._users: weakref.WeakSet[_User] = weakref.WeakSet()

    @property
    def size(self) -> int:
        """The buffer's bytes."""
        return int(self._buffer.size)

    def lend(self, user: _User, size: int) -> Array:
        """Return at least `size` bytes. If the buffer has to grow, earlier users lose it."""
        if size > self._buffer.size:
            self.release()
            self.device.make_room(size)
            self._buffer = self.device.zeros((size,), UINT8)
        self._users.add(user)
        return self._buffer

    def release(self) -> None:
        """Free the buffer."""
        with self.lock:
            while self._users:
                self._users.pop().unbind()
            self._buffer, self.overflow = self.device.empty((0,), UINT8), []


class StepBinder:
    """Serves the binding of one step. Its scratch lies where no variable does while it runs."""

    def __init__(self, workspace: Workspace, step: Instruction, gaps: Iterable[Array]) -> None:
        self._workspace, self.blame = workspace, step.blame
        self._free = [*gaps, *workspace.overflow]

    def scratch(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Return an array that no other of this step's overlaps."""
        device = self._workspace.device
        size = -(-math.prod(shape) * dtype.itemsize // device.alignment) * device.alignment
        fitting = [at for at, room in enumerate(self._free) if room.size >= size]
        if not fitting:
            self._workspace.overflow.append(room := device.zeros((size,), UINT8))
            return device.carve(room, 0, shape, dtype)
        at = min(fitting, key=lambda at: self._free[at].size)
        room, self._free[at] = self._free[at], self._free[at][size:]
        return device.carve(room, 0, shape, dtype)
