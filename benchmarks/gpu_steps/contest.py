"""Timing the libraries in turns, each in a process of its own.

So each has its own allocator to be measured by, they all compile at once, and one that fails or
crashes costs only its own row.
"""

import multiprocessing
import os
import statistics
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from importlib import import_module
from typing import Any, NamedTuple

from benchmarks.gpu_steps.models import MODELS, Model, Perceptron, Training
from benchmarks.tables import Row, Table

LIBRARIES = {
    "static": ("with_dualopt", "static"),
    "eager": ("with_dualopt", "eager"),
    "torch": ("with_torch", "eager"),
    "torch-graph": ("with_torch", "graph"),
    "torch.compile": ("with_torch", "compiled"),
    "jax.jit": ("with_jax", "jit"),
}
HEADER = "model | library | ms | fastest turn | slowest turn | static is | GB | last loss"

_WARM_UP = 4  # steps; by then each library has compiled and captured all that it will
_training: Training
"""A worker's own."""


class Turn(NamedTuple):
    """What a worker reports of some steps in a row."""

    milliseconds: float
    loss: float
    gpu_bytes: int


def _start(library: str, model: Model, place: str) -> None:
    global _training  # noqa: PLW0603
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes 3/4 of the shared card
    module, how = LIBRARIES[library]
    _training = import_module(f"benchmarks.gpu_steps.{module}").training(model, place, how)
    for _ in range(_WARM_UP):
        float(_training.step())


def _turn(steps: int, place: str) -> Turn:
    step = _training.step
    float(step())  # untimed: it wakes the card, and refills its caches
    began = time.perf_counter()
    for _ in range(steps - 1):
        step()
    loss = float(step())
    milliseconds = 1000 * (time.perf_counter() - began) / steps
    return Turn(milliseconds, loss, _training.gpu_bytes() if place == "gpu" else 0)


def measure(
    model: Model, libraries: Sequence[str], rounds: int, place: str = "gpu"
) -> dict[str, list[Turn] | str]:
    """Return each library's turns, or why it has none."""
    turns: dict[str, list[Turn]] = {name: [] for name in libraries}
    failures: dict[str, str] = {}

    def outcome(name: str, future: Future[Any]) -> Any:
        if (error := future.exception()) is None:
            return future.result()
        traceback.print_exception(error)
        failures[name] = f"{type(error).__name__}: {' '.join(str(error).split())[:80]}"
        workers.pop(name).shutdown()
        return None

    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in turns}
        starts = {name: pool.submit(_start, name, model, place) for name, pool in workers.items()}
        for name, start in starts.items():
            outcome(name, start)
        steps = 200 if isinstance(model, Perceptron) else 8
        for _ in range(rounds):
            for name, pool in list(workers.items()):
                turns[name].append(outcome(name, pool.submit(_turn, steps, place)))
    return {name: failures.get(name, turns[name]) for name in turns}


def rows(title: str, measured: dict[str, list[Turn] | str]) -> Iterator[Row]:
    """Yield the cells under `HEADER`. "static is" 2× where it takes half of a library's time."""
    times = {
        name: [turn.milliseconds for turn in turns]
        for name, turns in measured.items()
        if not isinstance(turns, str)
    }
    medians = {name: statistics.median(taken) for name, taken in times.items()}
    for name, turns in measured.items():
        if isinstance(turns, str):
            yield [title, name, f"failed: {turns}", *[""] * 5]
            continue
        spread = (f"{ms:.4g}" for ms in (medians[name], min(times[name]), max(times[name])))
        ratio = f"{medians[name] / medians['static']:.2f}×" if "static" in medians else ""
        peak = max(turn.gpu_bytes for turn in turns) / 1e9
        yield [title, name, *spread, ratio, f"{peak:.3g}", f"{turns[-1].loss:.3g}"]


def table(models: Sequence[str], libraries: Sequence[str], rounds: int) -> Table:
    """Return the table, whose rows are measured as they are read."""
    chosen = (MODELS[name] for name in models)
    found = (row for title, m in chosen for row in rows(title, measure(m, libraries, rounds)))
    return Table("Whole training steps, medians of turns", HEADER, found)
