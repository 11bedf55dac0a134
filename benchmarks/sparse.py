"""A whole step of Adagrad on a sparse embedding: lookup, backward, update, clear."""

import gc
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import torch

import dualopt
import dualopt.torch
from benchmarks.tables import Table, show
from benchmarks.timing import medians

ROWS = (100_000, 1_000_000, 4_000_000)
WIDTH, IDS = 64, 4096
RATE, EPSILON = 0.01, 1e-10
_BATCHES = 1024  # enough that no row is still in a cache when its batch comes round again
HEADER = (
    "rows | ids below | torch | eager | to_static | dualopt.torch | eager vs torch | "
    "to_static vs torch | dualopt.torch vs torch"
)


class Job:
    """A table's first values, uniform ids for each step, and the looked-up rows' gradient."""

    def __init__(self, rows: int, batches: int = _BATCHES, span: int | None = None) -> None:
        random = np.random.default_rng(0)
        self.table = random.random((rows, WIDTH), np.float32)
        self.ids = random.integers(0, span or rows, (batches, IDS))
        self.gradient = random.standard_normal((IDS, WIDTH), np.float32)


class WithDualopt:
    """The job in our own layers."""

    def __init__(self, job: Job) -> None:
        self.layer = dualopt.nn.Embedding(*job.table.shape, sparse=True)
        self.layer.weight.set_value(job.table)
        self._optimizer = dualopt.optimizer.Adagrad(RATE, EPSILON, self.layer.parameters())
        self._ids = cycle(list(map(dualopt.to_tensor, job.ids)))
        self._gradient = dualopt.to_tensor(job.gradient)
        self._captured = dualopt.jit.to_static(self._step)

    def _step(self, ids: dualopt.Tensor) -> dualopt.Tensor:
        (rows := self.layer(ids)).backward(self._gradient)
        self._optimizer.step()
        self._optimizer.clear_grad()
        return rows  # or a program would leave the lookup out

    def step(self) -> None:
        """Take the next step eagerly."""
        self._step(next(self._ids))

    def captured_step(self) -> None:
        """Take the next step under `to_static`."""
        self._captured(next(self._ids))


class WithTorch:
    """The job in torch's layers, with its `Adagrad` or with ours."""

    def __init__(self, job: Job, kind: Callable[..., Any]) -> None:
        self.layer = torch.nn.Embedding(
            *job.table.shape, sparse=True, _weight=torch.tensor(job.table)
        )
        self._optimizer = kind(self.layer.parameters(), RATE, eps=EPSILON)
        self._ids = cycle(list(map(torch.tensor, job.ids)))
        self._gradient = torch.tensor(job.gradient)

    def step(self) -> None:
        """Take the next step."""
        self.layer(next(self._ids)).backward(self._gradient)
        self._optimizer.step()
        self._optimizer.zero_grad()


def measure(rows: int, span: int, rounds: int) -> list[object]:
    """Time all four in turns on one table, with ids below `span`, and return the row."""
    gc.collect()  # a cycle could keep the last row's gigabytes
    job = Job(rows, span=span)
    ours = WithDualopt(job)
    steps = {
        "torch": WithTorch(job, torch.optim.Adagrad).step,
        "dualopt": ours.step,
        "to_static": ours.captured_step,
        "dualopt.torch": WithTorch(job, dualopt.torch.Adagrad).step,
    }
    with torch.sparse.check_sparse_tensor_invariants(False):  # the default, without its warning
        theirs, *others = medians({k: (tuple, step) for k, step in steps.items()}, rounds).values()
    times = [f"{own:.3g}" for own in (theirs, *others)]
    return [f"{rows:,}", f"{span:,}", *times, *(f"{theirs / own:.2f}×" for own in others)]


def table(rounds: int, sizes: Sequence[int] = ROWS) -> Table:
    """Measure tables of several sizes, and then the largest with the smallest one's ids."""
    title = f"Sparse Adagrad's whole step, {IDS:,} ids in rows of {WIDTH}, ms"
    cases = dict.fromkeys([*((rows, rows) for rows in sizes), (max(sizes), min(sizes))])
    return Table(title, HEADER, (measure(rows, span, rounds) for rows, span in cases))


if __name__ == "__main__":
    torch.set_num_threads(dualopt.get_num_threads())
    show(table(rounds=10))
