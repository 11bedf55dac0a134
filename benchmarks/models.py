"""The tables of whole training steps, and of how time grows with a program's length."""

import time
from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks import memory
from benchmarks.tables import Table
from benchmarks.timing import medians, more_if_quick
from benchmarks.whole_steps import prepare
from dualopt import static

TITLES = {
    "small": "MLP 64-128-128-10, batch 32",
    "wide": "MLP 784-1024-1024-10, batch 256",
    "distilgpt2": "distilgpt2, 4 × 128 tokens",
}
PEERS = ("torch", "jax.jit")
HEADER = "model | library | step, ms | first call, ms | peak memory, MB | vs torch | vs jax.jit"
GROWTH_HEADER = "ops | record, µs per op | plan and first run, µs per op | run, µs per op"


def _first_call_and_peak(library: str, model: str) -> tuple[float, int]:
    build = prepare(library, model)
    before, step = memory.resident("VmRSS"), build()
    memory.reset_peak()  # loading weights is no part of training
    began = time.perf_counter()
    step()
    first = time.perf_counter() - began
    for _ in range(2):
        step()
    return 1000 * first, memory.resident("VmHWM") - before


def _rows(model: str, rounds: int) -> Iterator[list[str]]:
    libraries = ["static", "eager", "torch"] + ["jax.jit"] * (model != "distilgpt2")
    alone = {name: memory.in_new_process(_first_call_and_peak, name, model) for name in libraries}
    rounds = more_if_quick(rounds, model == "small")
    times = medians({name: (lambda: None, prepare(name, model)()) for name in libraries}, rounds)
    for name, (first, peak) in alone.items():
        ratios = [
            f"{times[peer] / times[name]:.2f}×" if peer in times and name not in PEERS else ""
            for peer in PEERS
        ]
        cells = f"{times[name]:.3f}", f"{first:.0f}", f"{peak / 1e6:.0f}"
        yield [TITLES[model], name, *cells, *ratios]


def table(models: Sequence[str], rounds: int) -> Table:
    """Measure each library on some models."""
    return Table("Whole training steps", HEADER, (r for m in models for r in _rows(m, rounds)))


def _seconds_per_op(length: int) -> list[float]:
    marks, feed = [time.perf_counter()], {"x": np.ones((8, 8), "float32")}
    with static.program_guard(program := static.Program()):
        x = first = static.data("x", [None, 8])
        while len(program) < length:
            x = (x * 0.5 + first).tanh().T.T - x.mean()
    marks.append(time.perf_counter())
    executor = static.Executor()
    for _ in range(2):
        executor.run(program, feed, x)
        marks.append(time.perf_counter())
    return list(np.diff(marks) / len(program))


def _growth_row(length: int) -> list[str]:
    """Return the median times of five programs of a length, after one that compiles the kernels."""
    times = np.median([_seconds_per_op(length) for _ in range(6)][1:], axis=0)
    return [f"{length:,}", *(f"{1e6 * seconds:.1f}" for seconds in times)]


def programs_table() -> Table:
    """Measure a short program and a long one."""
    rows = (memory.in_new_process(_growth_row, length) for length in (1_000, 10_000))
    return Table("Long programs", GROWTH_HEADER, rows)
