"""Launches, and the table of words through which their kernels find every array."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dualopt.kernels.ir.nodes import BLOCK, Kernel

Array: TypeAlias = Any
"""An array of some device: NumPy's on the CPU, CuPy's on a GPU."""

Words: TypeAlias = NDArray[np.int64]

_FEW = 32  # a Python loop patches this many words before NumPy's indexing has started


@dataclass(frozen=True)
class Live:
    """A column that is given anew for each run: row `i` takes word `positions[i]` of the run."""

    positions: Sequence[int]


Column: TypeAlias = Sequence[int] | Words | Live


@dataclass(frozen=True)
class Launch:
    """One kernel over many rows. `columns` holds each row's word, by the name of the slot."""

    kernel: Kernel
    sizes: Words
    columns: Mapping[str, Column]
    scratch: Sequence[Array] = ()
    """Arrays that the columns point into, and that nothing else keeps alive."""


class Runner(Protocol):
    """Launches made ready for a device."""

    def run(self, live: list[int] | Words) -> None:
        """Run the launches in order. The arrays behind `live` must outlast this call."""


def count_blocks(sizes: Any) -> Any:
    """Return how many blocks hold a size, or each of an array of sizes."""
    return -(-sizes // BLOCK)


def cut_rows(sizes: Words, most: int) -> tuple[Words, Words, Words]:
    """Cut rows into pieces of at most `most` blocks: each piece's row, first block and end."""
    blocks = count_blocks(sizes)
    pieces = -(-blocks // most)
    rows = np.repeat(np.arange(len(sizes), dtype=np.int64), pieces)
    first = (np.arange(len(rows)) - (np.cumsum(pieces) - pieces)[rows]) * most
    return rows, first, np.minimum(first + most, blocks[rows])


class Table:
    """The rows of a list of launches, end to end in one array that is kept between runs."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.launches = launches
        self.widths = [1 + len(launch.kernel.slots) for launch in launches]
        lengths = [len(launch.sizes) * w for launch, w in zip(launches, self.widths, strict=True)]
        self.starts = [int(start) for start in np.cumsum([0, *lengths])]
        self.words: Words = np.zeros(self.starts[-1], np.int64)
        targets: list[int] = []
        sources: list[int] = []
        for number, launch in enumerate(launches):
            rows = self.rows(number)
            rows[:, 0] = launch.sizes
            for at, slot in enumerate(launch.kernel.slots, 1):
                column = launch.columns[slot.name]
                if isinstance(column, Live):
                    start, end = self.starts[number : number + 2]
                    targets.extend(range(start + at, end, self.widths[number]))
                    sources.extend(column.positions)
                else:
                    rows[:, at] = column
        self._targets = np.array(targets, np.intp)
        self._sources = np.array(sources, np.intp)
        self._pairs = list(zip(targets, sources, strict=True)) if len(targets) <= _FEW else None
        self._view = self.words.data
        self._live: list[int] | None = None

    def rows(self, number: int) -> Words:
        """Return a view of the rows of one launch."""
        start, end = self.starts[number : number + 2]
        return self.words[start:end].reshape(-1, self.widths[number])

    def patch(self, live: list[int] | Words) -> None:
        """Put a run's words in their places."""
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
