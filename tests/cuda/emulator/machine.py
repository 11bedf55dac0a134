"""The emulated driver: the current device, streams, events, and counts of what costs time."""

import ctypes
import threading
from collections import Counter, deque
from contextlib import contextmanager

import numpy as np

counts = Counter()
"""How many "allocations", "pinned" allocations, host "waits", "copies" and "launches" were made."""


class RefusedError(BaseException):
    """What CuPy would refuse or get wrong. No `except Exception` can hide it."""


class _Current(threading.local):
    def __init__(self):
        self.devices, self.streams = [0], []


_current = _Current()
_busy = []
_holds = []


class Device:
    compute_capability = "90"

    def __init__(self, device=None):
        self.id = _current.devices[-1] if device is None else device

    def __enter__(self):
        _current.devices.append(self.id)
        return self

    def __exit__(self, *error):
        _current.devices.pop()

    def synchronize(self):
        wait()


def require_current(index):
    if index != _current.devices[-1]:
        raise RefusedError(f"work for gpu:{index} while gpu:{_current.devices[-1]} is current")


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.done, self._stream = True, None

    def record(self, stream=None):
        self.done, self._stream = False, stream or get_current_stream()
        self._stream.submit(lambda: setattr(self, "done", True))

    def reach(self):
        while not self.done:
            self._stream.queue.popleft()()

    def synchronize(self):
        counts["waits"] += 1
        self.reach()


class Stream:
    """Work runs at once, unless it is `held`. Device 0 and 1 share the default stream."""

    def __init__(self, non_blocking=False):
        self.ptr, self.queue = id(self), deque()

    def __enter__(self):
        _current.streams.append(self)
        return self

    def __exit__(self, *error):
        _current.streams.pop()

    def submit(self, work):
        if not _holds:
            work()
            return
        self.queue.append(work)
        if self not in _busy:
            _busy.append(self)

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def is_capturing(self):
        return False

    def wait_event(self, event):
        self.submit(event.reach)

    def synchronize(self):
        self.record().synchronize()


_DEFAULT = Stream()


def get_current_stream():
    return _current.streams[-1] if _current.streams else _DEFAULT


def drain():
    """Run what is pending, the newest stream first, so that only events keep streams in order."""
    while _busy:
        queue = _busy.pop().queue
        while queue:
            queue.popleft()()


def wait():
    counts["waits"] += 1
    drain()


@contextmanager
def held():
    """Leave copies and launches pending, as on a busy GPU, until an array op or the body's end."""
    _holds.append([])
    try:
        yield
    finally:
        drain()
        _holds.pop()


def release(memory):
    """Pending work may still use freed memory, as CuPy's pool allows."""
    if _holds:
        _holds[-1].append(memory)


@contextmanager
def counting():
    """Give a counter that holds what the body did, once it has ended."""
    before, during = counts.copy(), Counter()
    yield during
    during.update(counts - before)


def alloc_pinned_memory(size):
    counts["pinned"] += 1
    return np.full(size, 0xCD, np.uint8).data


class MemoryPointer:
    def __init__(self, ptr, end, device_id):
        self.ptr, self._end, self.device_id = ptr, end, device_id

    def __add__(self, offset):
        return MemoryPointer(self.ptr + offset, self._end, self.device_id)

    def copy_from_host_async(self, mem, size, stream=None):
        require_current(self.device_id)
        if self.ptr + size > self._end:
            raise RefusedError("a copy runs past the end of its allocation")
        counts["copies"] += 1
        (stream or get_current_stream()).submit(lambda: ctypes.memmove(self.ptr, mem, size))
