"""Launches, and the table of words through which their kernels find every array."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dualopt.kernels.calls import Call
from dualopt.kernels.ir.nodes import BAND, BLOCK, ROW_SIZE, Kernel
from dualopt.kernels.locks import fork_safe

Array: TypeAlias = Any
"""An array of some device: NumPy's on the CPU, CuPy's on a GPU."""

Words: TypeAlias = NDArray[np.int64]

_FEW = 32  # a Python loop patches this many words before NumPy's indexing has started


@dataclass(frozen=True)
class Live:
    """A column that is given anew for each run: entry `i` takes the run's word `positions[i]`."""

    positions: Sequence[int] | Words


Column: TypeAlias = int | Sequence[int] | Words | Live
"""A word for each entry of a launch, or one for them all."""


@dataclass(frozen=True)
class Launch:
    """One kernel over many tensors. `columns` holds their words, by the name of the slot."""

    kernel: Kernel
    sizes: Words
    columns: Mapping[str, Column]
    scratch: Sequence[Array] = ()
    """Arrays that the columns point into, and that nothing else keeps alive."""

    @property
    def blocks(self) -> Words:
        """How many blocks each tensor has."""
        rows = self.columns[ROW_SIZE.name] if self.kernel.by_rows else None
        found: Words = count_blocks(self.sizes, rows)
        return found

    def pieces(self, most: int) -> tuple[Words, Words, Words]:
        """Cut the tensors into pieces of about `most` blocks: each's entry, first block and end."""
        if BAND in self.kernel.slots:  # all of its tensors have one shape
            band: Any = self.columns[BAND.name]
            grain = band * count_blocks(self.columns[ROW_SIZE.name])
            most = max(most // grain, 1) * grain
        blocks = self.blocks
        pieces = -(-blocks // most)
        entries = np.repeat(np.arange(len(blocks), dtype=np.int64), pieces)
        first = (np.arange(len(entries)) - (np.cumsum(pieces) - pieces)[entries]) * most
        return entries, first, np.minimum(first + most, blocks[entries])


class Runner(ABC):
    """Launches made ready for a device. The host's part of a run is apart from the kernels'."""

    def __init__(self, launch: Call) -> None:
        self.launch = launch
        """Runs the launches in order. A CUDA graph or one native call can hold all of this."""
        self._running = fork_safe(threading.Lock())

    @abstractmethod
    def prepare(self, live: list[int] | Words) -> None:
        """Give the next `launch` its live words, whose arrays must outlast it."""

    def run(self, live: list[int] | Words) -> None:
        """Prepare and launch, one thread at a time."""
        with self._running:
            self.prepare(live)
            self.launch()


def count_blocks(sizes: Any, row_sizes: Any = None) -> Any:
    """Return how many blocks hold a size, or each of an array of sizes, perhaps row by row."""
    if row_sizes is None:
        return -(-sizes // BLOCK)
    return sizes // row_sizes * -(-row_sizes // BLOCK)


def some_entries(column: Column, span: slice) -> Column:
    """Return the words of some entries."""
    if isinstance(column, Live):
        return Live(column.positions[span])
    return column if isinstance(column, int) else column[span]


class Table:
    """The entries of a list of launches, end to end in one array that is kept between runs."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.launches = launches
        self.widths = [1 + len(launch.kernel.slots) for launch in launches]
        lengths = [len(launch.sizes) * w for launch, w in zip(launches, self.widths, strict=True)]
        self.starts = [int(start) for start in np.cumsum([0, *lengths])]
        self.words: Words = np.zeros(self.starts[-1], np.int64)
        none = np.zeros(0, np.intp)
        targets, sources = [none], [none]
        for number, launch in enumerate(launches):
            entries = self.entries(number)
            entries[:, 0] = launch.sizes
            for at, slot in enumerate(launch.kernel.slots, 1):
                column = launch.columns[slot.name]
                if isinstance(column, Live):
                    start, end = self.starts[number : number + 2]
                    targets.append(np.arange(start + at, end, self.widths[number]))
                    sources.append(np.asarray(column.positions, np.intp))
                else:
                    entries[:, at] = column
        self._targets, self._sources = np.concatenate(targets), np.concatenate(sources)
        self._pairs = None
        if len(self._targets) <= _FEW:
            self._pairs = list(zip(self._targets.tolist(), self._sources.tolist(), strict=True))
        self._view = self.words.data
        self._live: list[int] | None = None

    def entries(self, number: int) -> Words:
        """Return a view of the entries of one launch."""
        start, end = self.starts[number : number + 2]
        return self.words[start:end].reshape(-1, self.widths[number])

    def patch(self, live: list[int] | Words) -> None:
        """Put a run's words in their places."""
        if not isinstance(live, list) and len(live) <= _FEW:
            live = live.tolist()
        if not isinstance(live, list):
            self._live = None
            self.words[self._targets] = live[self._sources]
        elif live != self._live:
            self._live = None  # an interrupt must not leave old words paired with a new table
            if self._pairs is None:
                self.words[self._targets] = np.fromiter(live, np.int64, len(live))[self._sources]
            else:
                for target, source in self._pairs:
                    self._view[target] = live[source]
            self._live = live.copy()
