"""The classes of `dualopt.torch` beside those that they replace, on torch's tensors."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import bitsandbytes
import torch

import dualopt.torch
from benchmarks.tables import Table
from benchmarks.timing import medians
from benchmarks.workloads import LEARNING_RATE, WEIGHT_DECAY, Workload

Maker = Callable[..., torch.optim.Optimizer]


class Contest(NamedTuple):
    """Our class and a peer's that does the same job."""

    title: str
    peer: str
    ours: Maker
    theirs: Maker

    @property
    def header(self) -> str:
        """The names of the columns."""
        state = "our bytes per state value | the peer's"
        return f"size | dualopt | {self.peer} | vs {self.peer} | {state}"


CONTESTS = {
    "eight-bit": Contest(
        "AdamW8bit with fresh gradient buffers, ms",
        "bitsandbytes",
        dualopt.torch.AdamW8bit,
        bitsandbytes.optim.AdamW8bit,
    ),
    "adapter": Contest(
        "dualopt.torch.AdamW and torch's fused AdamW with fresh gradient buffers, ms",
        "torch",
        dualopt.torch.AdamW,
        partial(torch.optim.AdamW, fused=True),
    ),
}


class Update:
    """Torch parameters with given gradients, and their optimizer."""

    def __init__(self, make: Maker, workload: Workload) -> None:
        self.parameters = [torch.nn.Parameter(torch.tensor(p)) for p in workload.parameters()]
        for p, gradient in zip(self.parameters, workload.gradients(), strict=True):
            p.grad = torch.tensor(gradient)
        self.optimizer = make(self.parameters, lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY)
        self.step = self.optimizer.step

    def move_gradients(self) -> None:
        """Give each gradient a new buffer, as a backward pass after `zero_grad()` does."""
        for p in self.parameters:
            p.grad = p.grad.clone()

    def bytes_per_value(self) -> float:
        """Return the state's size over the values of both moments. A shared tensor counts once."""
        values = (value for entry in self.optimizer.state.values() for value in entry.values())
        sizes = {value.data_ptr(): value.nbytes for value in values if torch.is_tensor(value)}
        return sum(sizes.values()) / (2 * sum(p.numel() for p in self.parameters))


def measure(contest: Contest, size: str, rounds: int) -> list[object]:
    """Time both classes in turns on one size, and return the row."""
    gc.collect()  # a cycle could keep the last row's gigabytes
    makers = {"dualopt": contest.ours, contest.peer: contest.theirs}
    updates = {name: Update(make, Workload(size)) for name, make in makers.items()}
    times = medians({name: (u.move_gradients, u.step) for name, u in updates.items()}, rounds)
    ours, theirs = times.values()
    state = [f"{update.bytes_per_value():.3f}" for update in updates.values()]
    return [size, f"{ours:.4g}", f"{theirs:.4g}", f"{theirs / ours:.2f}×", *state]


def table(name: str, sizes: Sequence[str], rounds: int) -> Table:
    """Measure one contest on some sizes."""
    contest = CONTESTS[name]
    return Table(contest.title, contest.header, (measure(contest, size, rounds) for size in sizes))
