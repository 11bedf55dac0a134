"""How many threads kernels use, and the workers that lend a hand with a job."""

import os
import queue
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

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
