"""Sending a host array's changes to the GPU, in stream order and without waiting."""

from collections import deque
from typing import Any

import numpy as np

from dualopt.kernels.cuda.graphs import allocations_allowed
from dualopt.kernels.device import HostArray, Mirror
from dualopt.kernels.launch import Array


class CudaMirror(Mirror):
    """A mirror of 64-bit items, whose changed span travels through pinned memory."""

    def __init__(self, cupy: Any, host: HostArray, array: Array) -> None:
        self.host, self.array = host, array
        self._cupy = cupy
        self._sent = host.view(np.int64).copy()
        self._sent_bytes = host.tobytes()
        self._frozen: list[HostArray] = []
        self._stream = cupy.cuda.get_current_stream()
        self._staging: deque[tuple[HostArray, Any]] = deque()

    def _free_staging(self) -> tuple[HostArray, Any]:
        """Return a pinned buffer that no queued copy reads. Their number follows the queue."""
        if self._staging and self._staging[0][1].done:
            return self._staging.popleft()
        cuda = self._cupy.cuda
        pinned = np.frombuffer(cuda.alloc_pinned_memory(self.host.nbytes), np.int64, self.host.size)
        return pinned, cuda.Event(disable_timing=True)

    def _freeze(self, stream: Any) -> None:
        """Have each replay of another library's graph send the words as they are now."""
        with allocations_allowed():
            memory = self._cupy.cuda.alloc_pinned_memory(self.host.nbytes)
        self._frozen.append(pinned := np.frombuffer(memory, np.int64, self.host.size))
        pinned[:] = self.host.view(np.int64)
        runtime = self._cupy.cuda.runtime
        runtime.memcpyAsync(
            self.array.data.ptr,
            pinned.ctypes.data,
            pinned.nbytes,
            runtime.memcpyHostToDevice,
            stream.ptr,
        )

    def push(self) -> None:
        stream = self._cupy.cuda.get_current_stream()
        if stream.ptr and stream.is_capturing():
            self._freeze(stream)
            return
        if self._frozen:  # a graph's replay may have overwritten any word
            self._sent, self._sent_bytes = ~self.host.view(np.int64), b""
        if stream.ptr != self._stream.ptr:  # kernels on the old stream may still be reading
            stream.wait_event(self._stream.record())
            self._stream = stream
        if (now := self.host.tobytes()) == self._sent_bytes:
            return
        self._sent_bytes = b""
        words = self.host.view(np.int64)
        changed = np.flatnonzero(words != self._sent)
        if changed.size:
            span = slice(int(changed[0]), int(changed[-1]) + 1)
            pinned, copied = self._free_staging()
            pinned[span] = words[span]
            source = pinned[span]
            target = self.array.data + 8 * span.start
            target.copy_from_host_async(source.ctypes.data, source.nbytes, stream)
            copied.record(stream)
            self._staging.append((pinned, copied))
            self._sent[span] = source
        self._sent_bytes = now

    def __del__(self) -> None:
        # A pinned buffer goes back to CuPy's pool with us, and must not be reused mid-copy.
        if self._staging and not self._staging[-1][1].done:
            self._staging[-1][1].synchronize()
