"""How much memory steps take, as Linux counts it, in a process that does nothing else."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.with_dualopt import Update
from benchmarks.workloads import Workload

_STATUS, _PEAK_RESET = Path("/proc/self/status"), Path("/proc/self/clear_refs")


def is_measurable() -> bool:
    """Return whether this system lets a process reset its peak."""
    return _PEAK_RESET.exists()


def _resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", _STATUS.read_text())[0])


def _array_bytes(tree: object) -> int:
    if isinstance(tree, dict):
        return sum(map(_array_bytes, tree.values()))
    return np.asarray(tree).nbytes if hasattr(tree, "dtype") else 0


def _measure(workload: Workload) -> tuple[int, int]:
    Update(replace(workload, size="tiny")).step()  # loads the compiler, which is paid for once
    update = Update(workload)
    _PEAK_RESET.write_text("5")
    before = _resident("VmRSS")
    for _ in range(3):
        update.step()
    growth = _resident("VmHWM") - before
    return _array_bytes(update.optimizer.state_dict()), growth


def state_and_peak(workload: Workload) -> tuple[int, int]:
    """Return the bytes of the state, and the most that the first three steps add to the process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, workload).result()
