"""Bound calls as one CUDA graph, which a run launches with one call of the driver."""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from dualopt.kernels.calls import Joinable

_RELAXED = 2  # CUstreamCaptureMode


@contextmanager
def allocations_allowed() -> Iterator[None]:
    """Let this thread allocate pinned memory during a capture. CuPy does not wrap this call."""
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    mode = ctypes.c_int(_RELAXED)
    driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def _refuse(size: int) -> NoReturn:
    raise MemoryError("a captured call must not allocate: the pool would hand its memory out again")


class CudaGraph:
    """A capture of calls, with their arguments frozen. It keeps their kernels and arrays alive."""

    def __init__(self, cupy: Any, calls: Sequence[Joinable]) -> None:
        self._calls = calls
        stream = cupy.cuda.Stream(non_blocking=True)  # the default stream cannot capture
        with stream, cupy.cuda.using_allocator(_refuse):
            # In this mode, other threads' work on the GPU neither joins the capture nor breaks it.
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeThreadLocal)
            try:
                for call in calls:
                    call()
            finally:
                self._graph = stream.end_capture()

    def __call__(self) -> None:
        """Queue the graph on the current stream."""
        self._graph.launch()
