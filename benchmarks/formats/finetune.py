"""One fine-tuning run in each set-up, on the same batches: its loss, its memory and its time."""

import time
from collections.abc import Iterator
from itertools import count

import torch

import dualopt
from benchmarks.formats import footprint
from benchmarks.formats.models import build
from benchmarks.formats.setups import CONTROL, REFERENCE, SETUPS, optimizer_for
from benchmarks.memory import in_new_process
from benchmarks.tables import Row, Table
from benchmarks.timing import Action, medians

STEPS = 100


class Run:
    """A model in training under one set-up."""

    def __init__(self, setup: str, name: str) -> None:
        self.model = build(name)
        self.optimizer = optimizer_for(setup, self.model)
        self.steps = count()

    def step(self) -> None:
        """Run the forward pass, the backward pass and the update."""
        self.model.loss(next(self.steps)).backward()
        self.optimizer.step()
        self.model.zero_grad()


def loss_after(steps: int, setup: str, name: str) -> float:
    """Train, and return the held-out loss."""
    run = Run(setup, name)
    for _ in range(steps):
        run.step()
    return run.model.held_out_loss()


def _processor_seconds(step: Action) -> float:
    start = time.process_time()
    step()
    return time.process_time() - start


def milliseconds(name: str) -> dict[str, float]:
    """Return the processor time of each set-up's whole step, on one thread."""
    torch.set_num_threads(1)
    dualopt.set_num_threads(1)
    steps = {setup: (lambda: None, Run(setup, name).step) for setup in SETUPS}
    return medians(steps, 1, _processor_seconds)


def _rows(name: str, steps: int) -> Iterator[Row]:
    times = in_new_process(milliseconds, name)
    losses = {
        setup: in_new_process(loss_after, 0 if setup == CONTROL else steps, setup, name)
        for setup in SETUPS
    }
    for setup, loss in losses.items():
        share = (losses[CONTROL] - loss) / (losses[CONTROL] - losses[REFERENCE])
        memory = footprint.measure(setup, name).cells()
        yield [setup, f"{loss:.4f}", f"{share:.1%}", *memory, f"{times[setup]:,.0f}"]


def table(name: str, steps: int = STEPS) -> Table:
    """Train one model in every set-up."""
    header = (
        f"set-up | held-out loss | share of the loss reduction | {footprint.COLUMNS} | step, ms"
    )
    return Table(f"{steps} steps of {name}", header, _rows(name, steps))
