"""How many threads kernels use, and the workers that take tasks beside the caller."""

import ctypes
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from dualopt.kernels.cpu import driver
from dualopt.kernels.cpu.compiler import address_of, compile_function
from dualopt.kernels.cpu.target import host
from dualopt.kernels.interrupts import uninterrupted
from dualopt.kernels.locks import fork_safe

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _quotas() -> Iterator[int]:
    """Yield how many processors' time each control group above this process allows."""
    own = Path()
    with suppress(OSError, IndexError):
        own = Path(re.findall("^0::/(.*)", _MEMBERSHIP.read_text(), re.MULTILINE)[0])
    unified = ([folder / "cpu.max"] for folder in (own, *own.parents))
    for names in (*unified, [Path("cpu/cpu.cfs_quota_us"), Path("cpu/cpu.cfs_period_us")]):
        with suppress(OSError, ValueError):  # no such controller, or "max"
            quota, period = map(int, " ".join((_CGROUPS / n).read_text() for n in names).split())
            if quota > 0:
                yield -(-quota // period)


def _default_count() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *_quotas()])


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _pause() -> Any:
    """Return the system's call that lets another thread run."""
    if sys.platform == "win32":
        return ctypes.windll.kernel32.SwitchToThread
    return ctypes.CDLL(None).sched_yield


def _immortal(*words: int, size: int) -> Any:
    """Return words that are never freed, as workers may read them while Python shuts down."""
    allocate = _python_api("PyMem_RawCalloc", ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
    array = (ctypes.c_int64 * size).from_address(allocate(size, 8))
    array[: len(words)] = [*words]
    return array


@cache
def _serve() -> Any:
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    return compile_function(
        driver.for_processor(driver.WORKER, host().triple), "serve", host()
    ).function(prototype)


class _Workers:
    """Threads that never leave `driver.WORKER`. They start when needed, and again after a fork."""

    def __init__(self) -> None:
        self.count = _default_count()
        self._starting = fork_safe(threading.Lock())
        self.forget()

    def forget(self) -> None:
        self._board: Any = None
        self._started = 0

    def enlist(self, wanted: int) -> tuple[int, int]:
        helpers = min(wanted, self.count - 1, driver.MOST_WORKERS)
        if not helpers:
            return 0, 0
        if self._started < helpers:
            serve = _serve()
            with uninterrupted(), self._starting:
                while self._started < helpers:
                    self._start(serve)
        return ctypes.addressof(self._board), helpers

    def _start(self, serve: Any) -> None:
        if self._board is None:
            api = ctypes.pythonapi
            calls = _pause(), api.PyThread_acquire_lock, api.PyThread_release_lock
            self._board = _immortal(*map(address_of, calls), size=driver.BOARD_WORDS)
        bell = _python_api("PyThread_allocate_lock", ctypes.c_void_p)()
        _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(bell, 0)
        self._board[driver.bell_of(self._started)] = bell
        arguments = ctypes.addressof(self._board), self._started
        threading.Thread(target=serve, args=arguments, name="dualopt-kernel", daemon=True).start()
        self._started += 1


_workers = _Workers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.forget)


def enlist(wanted: int) -> tuple[int, int]:
    """Return the address of the workers' board, and how many of them a call may use."""
    return _workers.enlist(wanted)


def get_num_threads() -> int:
    """Return how many threads a CPU kernel may use."""
    return _workers.count


def set_num_threads(count: int) -> None:
    """Set how many threads a CPU kernel may use. Results do not depend on it.

    The default is `OMP_NUM_THREADS`, or else the processors that affinity and the container's
    quota allow. Matrix products use the same threads.
    """
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise ValueError(f"the number of threads must be an integer of at least 1, got {count!r}")
    _workers.count = count
