"""How much memory steps take, as Linux counts it, in a process that does nothing else."""

import multiprocessing
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np

import dualopt
from benchmarks.tables import Row, Table
from benchmarks.with_dualopt import Update
from benchmarks.workloads import Workload

_Result = TypeVar("_Result")
_STATUS, _PEAK_RESET = Path("/proc/self/status"), Path("/proc/self/clear_refs")


def reset_peak() -> None:
    """Have "VmHWM" count from now."""
    _PEAK_RESET.write_text("5")


def in_new_process(function: Callable[..., _Result], *args: object) -> _Result:
    """Return what a function returns in a process that has done nothing else."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def resident(field: str) -> int:
    """Return the bytes that this process has, by "VmRSS", or has had at most, by "VmHWM"."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", _STATUS.read_text())[0])


def _array_bytes(tree: object) -> int:
    if isinstance(tree, dict):
        return sum(map(_array_bytes, tree.values()))
    return np.asarray(tree).nbytes if hasattr(tree, "dtype") else 0


def _measure(workload: Workload) -> tuple[int, int]:
    Update(replace(workload, size="tiny")).step()  # loads the compiler, which is paid for once
    update = Update(workload)
    reset_peak()
    before = resident("VmRSS")
    for _ in range(3):
        update.step()
    growth = resident("VmHWM") - before
    return _array_bytes(update.optimizer.state_dict()), growth


def _row(workload: Workload) -> Row:
    state, peak = in_new_process(_measure, workload)
    return [workload, *(f"{count / 1e6:.1f}" for count in (state, peak, peak - state))]


def _attention_peak(tokens: int) -> int:
    def attend(length: int) -> None:
        qkv = [dualopt.randn([1, length, 4, 64]) for _ in range(3)]
        for x in qkv:
            x.stop_gradient = False
        dualopt.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True).sum().backward()

    attend(256)  # loads the compiler
    reset_peak()
    before = resident("VmRSS")
    attend(tokens)
    return resident("VmHWM") - before


def _attention_rows() -> Iterator[Row]:
    peak = f"{in_new_process(_attention_peak, 4096) / 1e6:.1f}"
    yield ["attention, 4,096 tokens, 4 heads of 64", "0.0", peak, peak]


def table(workloads: Sequence[Workload]) -> Table:
    """Measure the state, and the most that the first three steps add to the process.

    The last row is one forward and backward pass of causal attention, with its inputs.
    """
    header = "workload | state | peak growth | beyond the state"
    rows = chain(map(_row, workloads), _attention_rows())
    return Table("Peak memory of the first three steps, MB", header, rows)
