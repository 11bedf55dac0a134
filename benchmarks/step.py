"""One AdamW step beside torch and Optax: alone, inside a training loop, and as tensors multiply."""

import time
from collections.abc import Iterator, Sequence
from importlib import import_module
from itertools import pairwise
from types import ModuleType

import dualopt
from benchmarks import memory
from benchmarks.tables import Row, Table
from benchmarks.timing import medians, more_if_quick
from benchmarks.workloads import NETWORKS, Workload


def _libraries(*names: str) -> dict[str, ModuleType]:
    # Imported late: the processes that measure memory load this file, and must not load the peers.
    return {name: import_module(f"benchmarks.with_{name}") for name in names}


def _comparison(times: dict[str, float]) -> list[str]:
    ratios = [f"{ms / times['dualopt']:.2f}×" for name, ms in times.items() if name != "dualopt"]
    return [*(f"{ms:.4g}" for ms in times.values()), *ratios]


def _step_rows(workload: Workload, rounds: int) -> Iterator[Row]:
    libraries = _libraries("dualopt", "torch", "optax")
    updates = {name: library.Update(workload) for name, library in libraries.items()}
    for buffers in ("kept", "fresh"):
        entries = {
            name: (update.move_gradients if buffers == "fresh" else lambda: None, update.step)
            for name, update in updates.items()
        }
        times = medians(entries, more_if_quick(rounds, workload.size != "gpt2"))
        yield [workload, buffers, *_comparison(times)]


def alone(workloads: Sequence[Workload], rounds: int) -> Table:
    """Time steps on given gradients."""
    header = "workload | gradient buffers | dualopt | torch | Optax | vs torch | vs Optax"
    return Table("One step, ms", header, (row for w in workloads for row in _step_rows(w, rounds)))


def _training_row(workload: Workload, rounds: int) -> Row:
    loops = {name: lib.Training(workload) for name, lib in _libraries("dualopt", "torch").items()}
    times = medians({name: (loop.backward, loop.step) for name, loop in loops.items()}, rounds)
    widths, batch = NETWORKS[workload.size]
    count = sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))
    return [f"{2 * (len(widths) - 1)} tensors, {count:,} values", batch, *_comparison(times)]


def in_a_loop(sizes: Sequence[str], rounds: int) -> Table:
    """Time steps that each follow a real forward and backward pass."""
    rows = (_training_row(Workload(size), rounds) for size in sizes)
    return Table(
        "Inside a training loop, ms", "perceptron | batch | dualopt | torch | vs torch", rows
    )


def _growth_row(count: int, rounds: int) -> Row:
    def first_step(tensors: int) -> dualopt.optimizer.Optimizer:
        parameters = [dualopt.Parameter(dualopt.ones([1024])) for _ in range(tensors)]
        for parameter in parameters:
            parameter.grad = dualopt.ones([1024])
        opt = dualopt.optimizer.AdamW(parameters=parameters)
        opt.step()
        return opt

    first_step(1)  # compiles
    before, began = memory.resident("VmRSS"), time.perf_counter()
    opt = first_step(count)
    setting_up, grown = time.perf_counter() - began, memory.resident("VmRSS") - before
    (later,) = medians({"step": (lambda: None, opt.step)}, rounds).values()
    each = (1e6 * setting_up, 1e3 * later, grown / 1e3)
    return [f"{count:,}", *(f"{total / count:.3g}" for total in each)]


def growth(rounds: int) -> Table:
    """Measure what each tensor of 1,024 values costs, among few and among many."""
    header = "tensors | set-up and first step, µs each | later steps, µs each | memory, kB each"
    rows = (memory.in_new_process(_growth_row, count, rounds) for count in (1_000, 10_000))
    return Table("Many tensors", header, rows)
