"""The resident memory of weights, gradients and state, and the peak of whole training steps."""

import ctypes
import gc
from typing import NamedTuple

from benchmarks.formats.models import Model, Shapes, build
from benchmarks.formats.setups import SETUPS, optimizer_for
from benchmarks.memory import in_new_process, reset_peak, resident
from benchmarks.tables import Table

STEPS = 3
_M_MMAP_THRESHOLD = -3


class Footprint(NamedTuple):
    """Bytes, with the weights in both figures."""

    kept: int
    """At the end of a backward pass, when the activations are gone."""
    peak: int
    parameters: int

    def cells(self) -> list[str]:
        """Return the cells under `COLUMNS`."""
        return [f"{self.kept / self.parameters:.2f}", f"{self.peak / 1e6:,.0f}"]


COLUMNS = "bytes per parameter | peak, MB"


def _in_use() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return resident("VmRSS")


def _train(setup: str, model: Model) -> int:
    """Take a few steps, and return the memory in use after the last backward pass."""
    optimizer = optimizer_for(setup, model)
    for step in range(STEPS):
        model.loss(step).backward()
        in_use = _in_use()
        optimizer.step()
        model.zero_grad()
    return in_use


def _measure(setup: str, name: str) -> Footprint:
    # Otherwise glibc keeps freed blocks of up to 32 MB, which would count as memory in use.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)
    model = build(name)
    # What a process pays once, whatever the model's size: the libraries' code.
    _train(setup, Shapes("tiny"))
    model.loss(0).backward()
    model.zero_grad()
    weights = list(model.parameters())
    for p in weights:
        p.data = p.data.clone()  # off the pages of a mapped file
    before = _in_use() - sum(p.nbytes for p in weights)
    reset_peak()
    kept = _train(setup, model)
    return Footprint(kept - before, resident("VmHWM") - before, sum(p.numel() for p in weights))


def measure(setup: str, name: str) -> Footprint:
    """Measure one set-up on one model, in a process of its own."""
    in_new_process(_measure, setup, name)  # fills the kernel cache: compiling takes up to 35 MB
    return in_new_process(_measure, setup, name)


def table(name: str) -> Table:
    """Measure every set-up on one model."""
    rows = ([setup, *measure(setup, name).cells()] for setup in SETUPS)
    return Table(f"Memory in training, {name}", f"set-up | {COLUMNS}", rows)
