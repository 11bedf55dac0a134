"""Borrowing the workers of NumPy's OpenBLAS, for as long as they spin after a matrix product.

Workers of our own would have to share the cores with them. These are awake, and cost nothing more.
"""

import ctypes
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

_THREADED = 1 << 19  # multiply-adds above which OpenBLAS wakes its workers
_SPIN_SECONDS = 0.06  # they spin for 2**28 clock cycles, which is no less than this
_PTHREADS = 1
_awake_until = 0.0


def matmul(x: Any, y: Any, out: Any) -> None:
    """Multiply matrices, and note whether that woke the workers."""
    global _awake_until  # noqa: PLW0603
    np.matmul(x, y, out)
    if x.shape[-2] * x.shape[-1] * y.shape[-1] > _THREADED:
        _awake_until = time.monotonic() + _SPIN_SECONDS


@cache
def _pool() -> tuple[Callable[..., int], ctypes.c_int] | None:
    """Return OpenBLAS's call that runs a function on its threads, and their count."""
    try:
        library = ctypes.CDLL(np._core._multiarray_umath.__file__)  # type: ignore[attr-defined]
        run, count = library.gotoblas_pthread, ctypes.c_int.in_dll(library, "blas_cpu_number")
    except (AttributeError, OSError, ValueError):  # another BLAS, or one that hides these
        return None
    names = ("scipy_openblas_get_parallel64_", "openblas_get_parallel")
    if not any(getattr(library, name, int)() == _PTHREADS for name in names):
        return None
    run.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int]
    return run, count


def run_on_workers(function: int, argument: Any, threads: int) -> bool:
    """Call a native function on so many threads, if BLAS has as many awake, and say if it has."""
    global _awake_until  # noqa: PLW0603
    if time.monotonic() > _awake_until or (pool := _pool()) is None or pool[1].value < threads:
        return False
    pool[0](threads, function, argument, 0)
    _awake_until = time.monotonic() + _SPIN_SECONDS
    return True
