"""The emulated driver: the current device, streams, events, and counts of what costs time."""

import ctypes
import threading
import weakref
from collections import Counter, deque
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np

counts = Counter()
"""Counts of "allocations", "pinned" allocations, host "waits", "copies", "launches" and "graphs".

"offloaded" are bytes of `PinnedMemory`, and "early frees" those of it that work might still use.
What a capture records is not counted: each launch of its graph counts once, under "graphs".
"""


class RefusedError(BaseException):
    """What CuPy would refuse or get wrong. No `except Exception` can hide it."""


class _Current(threading.local):
    def __init__(self):
        self.devices, self.streams, self.capture = [0], [], None
        self.has_context = True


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
        set_device(_current.devices[-1])

    def synchronize(self):
        wait()


contexts = set()
"""The GPUs that have been made current, by choice or on leaving another. That creates a context."""


def set_device(index):
    _current.devices[-1], _current.has_context = index, True
    contexts.add(index)


def current_context():
    return int(_current.has_context)


def drop_context():
    """Leave this thread as one that has not used CUDA yet."""
    _current.devices[-1], _current.has_context = 0, False
    contexts.clear()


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
        refuse_in_capture("a wait")
        counts["waits"] += 1
        self.reach()


class Stream:
    """Work runs at once, unless it is `held`. Device 0 and 1 share the default stream."""

    def __init__(self, non_blocking=False):
        self.ptr, self.queue, self._captured = id(self), deque(), None
        _streams[self.ptr] = self

    def __enter__(self):
        _current.streams.append(self)
        return self

    def __exit__(self, *error):
        _current.streams.pop()

    def begin_capture(self, mode):
        if self is _DEFAULT:
            raise RefusedError("the default stream cannot capture")
        self._captured, _current.capture = [], self

    def end_capture(self):
        captured, self._captured, _current.capture = self._captured, None, None
        return Graph(captured)

    def submit(self, work, kind=None):
        """Queue work whose arguments are already frozen, and count it as one of a kind."""
        if self._captured is not None:
            self._captured.append(work)
            return
        refuse_in_capture("work on another stream")
        counts[kind] += kind is not None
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
        return self._captured is not None

    def wait_event(self, event):
        self.submit(event.reach)

    def synchronize(self):
        self.record().synchronize()


class Graph:
    """Captured work. As on a card, it keeps no array alive."""

    living = weakref.WeakSet()

    def __init__(self, captured):
        self.nodes, self._index = captured, Device().id
        Graph.living.add(self)

    def launch(self, stream=None):
        require_current(self._index)
        (stream or get_current_stream()).submit(lambda: [work() for work in self.nodes], "graphs")


def is_capturing():
    return _current.capture is not None


def refuse_in_capture(what):
    if is_capturing():
        raise RefusedError(f"a capture cannot hold {what}")


_streams = weakref.WeakValueDictionary()
_DEFAULT = Stream()


def stream_at(ptr):
    """Return the stream whose handle a library was given."""
    return _streams[ptr]


def get_current_stream():
    return _current.streams[-1] if _current.streams else _DEFAULT


def drain():
    """Run what is pending, the newest stream first, so that only events keep streams in order."""
    while _busy:
        queue = _busy.pop().queue
        while queue:
            queue.popleft()()


def wait():
    refuse_in_capture("a wait or a read-back")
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
    memory = np.full(size, 0xCD, np.uint8)
    _pinned[memory.ctypes.data] = memory
    return memory.data


_pinned = weakref.WeakValueDictionary()


class PinnedMemory:
    """An allocation of exactly its size, outside any pool. Freeing it waits for nothing."""

    living = weakref.WeakSet()

    def __init__(self, size):
        refuse_in_capture("an allocation of pinned memory")
        self._memory = alloc_pinned_memory(size)
        self.ptr, self.size = np.asarray(self._memory).ctypes.data, size
        PinnedMemory.living.add(self)
        counts["offloaded"] += size

    def __del__(self):
        counts["early frees"] += is_capturing() or any(stream.queue for stream in _busy)
        release(self._memory)


class UnownedMemory:
    """Pinned memory under a GPU's address. It keeps only its owner alive."""

    def __init__(self, ptr, size, owner, device_id):
        if not all(pointer_attributes(at).type for at in (ptr, ptr + size - 1)):
            raise RefusedError("a GPU reaches host memory only where that is pinned")
        self.ptr, self.size, self.device_id, self._owner = ptr, size, device_id, owner
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (ptr, False)}


_gauges = []


def allocate(memory):
    """Count a new array of the device."""
    counts["allocations"] += memory.size > 0
    for gauge in _gauges:
        gauge.update(held=memory.nbytes)
        gauge["peak"] = max(gauge["peak"], gauge["held"])
        weakref.finalize(memory, gauge.subtract, held=memory.nbytes)


@contextmanager
def device_bytes():
    """Give a counter of the bytes that the body's arrays have "held", and of their "peak"."""
    _gauges.append(Counter())
    try:
        yield _gauges[-1]
    finally:
        _gauges.pop()


def pointer_attributes(ptr):
    inside = (start <= ptr < start + memory.size for start, memory in _pinned.items())
    return SimpleNamespace(type=int(any(inside)))


class MemoryPointer:
    def __init__(self, ptr, end, device_id):
        self.ptr, self._end, self.device_id = ptr, end, device_id

    def __add__(self, offset):
        return MemoryPointer(self.ptr + offset, self._end, self.device_id)

    def copy_from_device_async(self, src, size, stream=None):
        require_current(self.device_id)
        if self.ptr + size > self._end or src.ptr + size > src._end:
            raise RefusedError("a copy runs past the end of its allocation")
        if abs(self.ptr - src.ptr) < size:
            raise RefusedError("a copy's source and target overlap")
        refuse_in_capture("copy_from_device_async")
        (stream or get_current_stream()).submit(partial(ctypes.memmove, self.ptr, src.ptr, size))

    def copy_from_host_async(self, mem, size, stream=None):
        require_current(self.device_id)
        if self.ptr + size > self._end:
            raise RefusedError("a copy runs past the end of its allocation")
        refuse_in_capture("copy_from_host_async")
        work = partial(ctypes.memmove, self.ptr, mem, size)
        (stream or get_current_stream()).submit(work, "copies")
