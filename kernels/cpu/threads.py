"""How many threads kernels use, and the workers that lend a hand with a job."""

import os
import queue
import threading
from collections.abc import Callable
from pathlib import Path


def _container_quota() -> int | None:
    """Return how many processors' time the control group allows, if it sets a limit."""
    root = Path("/sys/fs/cgroup")
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((root / name).read_text() for name in names).split())
        except (OSError, ValueError):  # no such controller, or "max"
            continue
        if quota > 0:
            return -(-quota // period)
    return None


def _default_count() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(filter(None, (allowed or 1, _container_quota())))


class _Workers:
    """Threads that sleep on a queue. They start when first needed, and again after a fork."""

    def __init__(self) -> None:
        self.count = _default_count()
        self.forget()

    def forget(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._started = 0

    def _serve(self) -> None:
        while True:
            self._jobs.get()()

    def share(self, job: Callable[[], object], helpers: int) -> None:
        while self._started < helpers:
            self._started += 1
            threading.Thread(target=self._serve, name="dualopt-kernel", daemon=True).start()
        for _ in range(helpers):
            self._jobs.put(job)


_workers = _Workers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.forget)


def share(job: Callable[[], object], helpers: int) -> None:
    """Have `helpers` workers call `job`, each as soon as it can. Does not wait for them."""
    _workers.share(job, helpers)


def get_num_threads() -> int:
    """Return how many threads a CPU kernel may use."""
    return _workers.count


def set_num_threads(count: int) -> None:
    """Set how many threads a CPU kernel may use. Results do not depend on it.

    The default is `OMP_NUM_THREADS`, or else the processors that affinity and the container's
    quota allow. Matrix products use the threads of NumPy's BLAS, which this does not set.
    """
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise ValueError(f"the number of threads must be an integer of at least 1, got {count!r}")
    _workers.count = count
