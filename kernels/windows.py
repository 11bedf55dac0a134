"""Windows on images, as small tables from which kernels learn what to gather.

A *tap* is one place in a window. A *plane* is one channel of one image, with its positions counted
row by row. A table has a row for each tap and a column for each position that a kernel writes, and
holds the position to read, or -1 for none. So one kernel serves every size, stride and padding.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dualopt.kernels.calls import Call
from dualopt.kernels.device import Device, HostArray
from dualopt.kernels.dtypes import INT32, INT64
from dualopt.kernels.ir.reductions import line_sum
from dualopt.kernels.ir.trace import Value, where
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import Formula, bind_pointwise
from dualopt.kernels.tables import Whole

MOST_TABLES = 128
"""How many tables of one kind stay on their devices."""
_MOST_UNROLLED = 25  # taps; more become a line to fold along


class Slide(NamedTuple):
    """How a window moves along one axis."""

    kernel: int
    stride: int
    dilation: int
    padding: tuple[int, int] | None
    """Before and after. None is as much as gives a window for each stride."""
    ceil: bool

    @property
    def reach(self) -> int:
        """The distance that a window covers."""
        return (self.kernel - 1) * self.dilation + 1

    def margins(self, size: int) -> tuple[int, int]:
        """Return the padding before and after an axis of this size."""
        if self.padding is not None:
            return self.padding
        total = max((-(-size // self.stride) - 1) * self.stride + self.reach - size, 0)
        return total // 2, total - total // 2

    def positions(self, size: int) -> int:
        """Return the number of windows."""
        before, after = self.margins(size)
        if (slack := before + size + after - self.reach) < 0:
            raise ValueError(
                f"a window of {self.reach} does not fit an axis of size {size} with padding "
                f"{(before, after)}. Use a smaller kernel, or more padding."
            )
        # With `ceil` a last window may overhang, if it starts before the values end.
        last = slack // self.stride
        overhangs = slack % self.stride > 0 and (last + 1) * self.stride < before + size
        return last + 1 + (self.ceil and overhangs)

    def starts(self, size: int) -> HostArray:
        """Return where each window starts. Padding lies below 0."""
        return np.arange(self.positions(size)) * self.stride - self.margins(size)[0]

    def taps(self, size: int) -> HostArray:
        """Return the table of one axis."""
        places = np.arange(self.kernel)[:, None] * self.dilation + self.starts(size)
        return np.where((places >= 0) & (places < size), places, -1)

    def lengths(self, size: int, padded: bool) -> HostArray:
        """Return how many values each window has, with or without those of the padding."""
        (before, after), starts = self.margins(size), self.starts(size)
        low, high = (-before, size + after) if padded else (0, size)
        lengths: HostArray = np.minimum(starts + self.kernel, high) - np.maximum(starts, low)
        return lengths


class Tiling(NamedTuple):
    """So many windows, that cover an axis as evenly as they can."""

    windows: int

    def positions(self, size: int) -> int:
        """Return the number of windows."""
        return self.windows

    def starts(self, size: int) -> HostArray:
        """Return where each window starts."""
        return np.arange(self.windows) * size // self.windows

    def taps(self, size: int) -> HostArray:
        """Return the table of one axis."""
        lengths = self.lengths(size, False)
        steps = np.arange(lengths.max(initial=1))[:, None]
        return np.where(steps < lengths, self.starts(size) + steps, -1)

    def lengths(self, size: int, padded: bool) -> HostArray:
        """Return how many values each window has."""
        ends = -(-np.arange(1, self.windows + 1) * size // self.windows)
        lengths: HostArray = ends - self.starts(size)
        return lengths


Cover: TypeAlias = Slide | Tiling


class Windows(NamedTuple):
    """The windows on a plane."""

    down: Cover
    across: Cover
    height: int
    width: int

    @property
    def counts(self) -> tuple[int, int]:
        """The numbers of windows, down and across."""
        return self.down.positions(self.height), self.across.positions(self.width)

    def sizes(self, padded: bool) -> HostArray:
        """Return how many values each window has, with or without those of the padding."""
        down, across = (
            self.down.lengths(self.height, padded),
            self.across.lengths(self.width, padded),
        )
        return np.outer(down, across)


def _on_device(device: Device, table: HostArray) -> Array:
    return device.upload(table.astype(INT32 if table.max(initial=0) < 2**31 else INT64))


def _crossed(rows: HostArray, columns: HostArray) -> HostArray:
    """Return a plane's table from each axis's share of its entries."""
    rows, columns = rows[:, None, :, None], columns[None, :, None, :]
    table = np.where((rows < 0) | (columns < 0), -1, rows + columns)
    return table.reshape(table.shape[0] * table.shape[1], -1)


def _packed(taps: HostArray) -> HostArray:
    """Return an axis's table with each window's values first, and no row that is all padding."""
    ordered = np.take_along_axis(taps, np.argsort(taps < 0, axis=0, kind="stable"), 0)
    return ordered[: (taps >= 0).sum(0).max(initial=1)]


@lru_cache(maxsize=MOST_TABLES)
def taps_of(device: Device, windows: Windows, packed: bool) -> Array:
    """Return the table of each window's values. If `packed`, the first tap is never padding."""
    rows, columns = windows.down.taps(windows.height), windows.across.taps(windows.width)
    if packed:
        rows, columns = _packed(rows), _packed(columns)
    return _on_device(device, _crossed(rows * windows.width, columns))


def _readers(taps: HostArray, size: int, window_step: int, tap_step: int) -> HostArray:
    tap, window = np.nonzero(taps >= 0)
    order = np.argsort(taps[tap, window], kind="stable")
    read = taps[tap, window][order]
    rank = np.arange(read.size) - np.searchsorted(read, read)
    table = np.full((rank.max(initial=0) + 1, size), -1)
    table[rank, read] = (window * window_step + tap * tap_step)[order]
    return table


@lru_cache(maxsize=MOST_TABLES)
def readers_of(device: Device, windows: Windows, pitch: int = 0) -> Array:
    """Return the table of the windows that hold each value, plus `pitch` times the value's tap."""
    rows, columns = windows.down.taps(windows.height), windows.across.taps(windows.width)
    down = _readers(rows, windows.height, columns.shape[1], pitch * len(columns))
    return _on_device(device, _crossed(down, _readers(columns, windows.width, 1, pitch)))


@lru_cache(maxsize=MOST_TABLES)
def _numbers(device: Device, bits: int) -> Array:
    return _on_device(device, np.arange(1 << bits))


def numbers(device: Device, count: int) -> Array:
    """Return `0, 1, ... count - 1`, from which a formula learns its position along an axis."""
    return _numbers(device, count.bit_length())[:count]


def bind_taps(
    device: Device, formulas: tuple[Formula, Formula], out: Any, table: Array, *inputs: Any
) -> Call:
    """Return the call of a formula on `inputs` and then the taps, which lie along `table`'s rows.

    The first formula gets each tap as an argument. Where those would be too many, the second gets
    one argument, and folds along its line.
    """
    if len(table) <= _MOST_UNROLLED:
        return bind_pointwise(
            device, formulas[0], out, *inputs, *map(table.__getitem__, range(len(table)))
        )
    outs = tuple(x[..., None] for x in (out if isinstance(out, tuple) else (out,)))
    given = [x if isinstance(x, Whole | int | float) else x[..., None] for x in inputs]
    taps = table.transpose((*range(1, table.ndim), 0))
    results = outs if isinstance(out, tuple) else outs[0]
    return bind_pointwise(device, formulas[1], results, *given, taps, along=outs[0].ndim - 1)


@dataclass(frozen=True)
class _TapSum:
    term: Callable[..., Value]
    inputs: int
    folds: bool

    def __call__(self, divisor: Value, *rest: Any) -> Value:
        inputs, taps = rest[: self.inputs], rest[self.inputs :]
        terms = [where(tap >= 0, self.term(tap, *inputs), 0) for tap in taps]
        return (line_sum(terms[0]) if self.folds else reduce(operator.add, terms)) / divisor


def bind_tap_sum(
    device: Device, term: Formula, out: Array, table: Array, *inputs: Any, divisor: Any = 1
) -> Call:
    """Return the call that fills `out` with the sum of `term(tap, *inputs)`, over `divisor`."""
    formulas = _TapSum(term, len(inputs), False), _TapSum(term, len(inputs), True)
    return bind_taps(device, formulas, out, table, divisor, *inputs)
