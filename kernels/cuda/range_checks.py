"""Range checks that do not wait: a kernel notes a bad index, and the host raises its error later.

The kernel writes to the device's flag, for updates to see, and to pinned memory. So after any wait
the host learns that all is well from one word of its own memory.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dualopt.kernels.caller import users_frame
from dualopt.kernels.calls import Call, Joinable
from dualopt.kernels.cuda.render import THREADS
from dualopt.kernels.device import Device, binder
from dualopt.kernels.launch import Array

_MOST_QUEUED = 4096  # checks; the driver makes the host wait at about 1,000 queued launches
_LATE = "A GPU reports this when the host next waits for it, and updates nothing in between."


@dataclass
class _Check:
    error: Callable[[int], Exception]
    where: str


def _where() -> str:
    """Return the user's line, as text: a plan's step would keep its tensors alive."""
    if (plan := binder.get()) is not None:
        plan.blame(blamed := Exception(""))
        return str(blamed)
    frame, _ = users_frame()
    return f" (called at {frame.f_code.co_filename}:{frame.f_lineno})"


class RangeChecks:
    """One GPU's checks. It remembers those that can still run, the latest, and one that failed."""

    def __init__(self, device: Device, kernel: Callable[..., None]) -> None:
        self._device, self._kernel = device, kernel
        self._report = np.frombuffer(device.xp.cuda.alloc_pinned_memory(16), np.int64, 2)
        self._report[:] = 0
        self._address = np.int64(self._report.ctypes.data)
        self._numbers = itertools.count(1)
        self._known = weakref.WeakValueDictionary[int, _Check]()
        self._latest = deque[_Check](maxlen=_MOST_QUEUED)
        self._failed: _Check | None = None

    def bind(
        self,
        indices: Array,
        low: int,
        high: int,
        error: Callable[[int], Exception],
        ignored: int | None,
    ) -> Call:
        """Return the call that checks a dense int64 array, as `Device.range_check` describes."""
        number, check = next(self._numbers), _Check(error, _where())
        self._known[number] = check
        if ignored is None or not -(2**63) <= ignored < 2**63:
            ignored = low if low < high else -(2**63)  # a value that needs no sparing
        words = np.array((indices.size, low, high, ignored, number), np.int64)
        arguments = (self._device.fault, self._address, indices, *words)
        call = Joinable(self._kernel, (-(-indices.size // THREADS),), (THREADS,), arguments)
        weakref.finalize(call, self._retire, check).atexit = False
        return call

    def _retire(self, check: _Check) -> None:
        """Keep a check whose call is gone, since its kernel may still be queued."""
        if failed := int(self._report[0]):
            self._failed = self._known.get(failed)
        self._latest.append(check)

    def raise_failure(self) -> None:
        """If a check has failed, clear the flag and raise its error. The device must be active."""
        if not self._report[0]:
            return
        wait = self._device.xp.cuda.Device().synchronize
        wait()  # for all streams: each update that was queued after the failure must see the flag
        number, index = self._report.tolist()
        self._device.fault.fill(0)
        wait()
        self._report[0] = 0
        if check := self._known.get(number):  # another thread may have raised it meanwhile
            error = check.error(index)
            error.args = (f"{error}{check.where}",)
            error.add_note(_LATE)
            raise error
        if number:
            raise IndexError(f"index {index} is out of range. {_LATE}")
