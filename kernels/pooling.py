"""Pooling and its gradients, each as one kernel. A gradient gathers too, so it needs no atomics.

Images are `[N, C, H, W]`, or with `channels_last` `[N, H, W, C]`. Results are C-contiguous.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from dualopt.kernels.calls import NOTHING, Call, in_turn
from dualopt.kernels.copies import bind_fill, dense
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import INT64, DType, compute_dtype
from dualopt.kernels.ir.reductions import fold, line_max
from dualopt.kernels.ir.trace import Value, isnan, where
from dualopt.kernels.launch import Array
from dualopt.kernels.tables import Table, Whole
from dualopt.kernels.windows import (
    MOST_TABLES,
    Windows,
    bind_tap_sum,
    bind_taps,
    numbers,
    readers_of,
    taps_of,
)

_NOWHERE = 2**62


class Divisor(NamedTuple):
    """What a window's sum is divided by: `fixed`, or else its size, with or without padding."""

    padded: bool = False
    fixed: float | None = None


@lru_cache(maxsize=MOST_TABLES)
def _divisors(device: Device, windows: Windows, divisor: Divisor, dtype: DType) -> Array:
    sizes = windows.sizes(divisor.padded).reshape(-1).astype(compute_dtype(dtype))
    if divisor.fixed is not None:
        sizes[:] = divisor.fixed
    return device.upload(sizes)


def _first_largest(x: Table, outer: Value, inner: Value, *taps: Value) -> tuple[Value, Value]:
    largest, winner = x[outer, taps[0], inner], taps[0]
    for tap in taps[1:]:
        value = x[outer, tap, inner]
        wins = (tap >= 0) & ~(value <= largest) & ~isnan(largest)
        largest, winner = where(wins, value, largest), where(wins, tap, winner)
    return largest, winner


def _first_largest_along(x: Table, outer: Value, inner: Value, tap: Value) -> tuple[Value, Value]:
    def first(holds: Value) -> Value:
        return fold("min", where(holds & (tap >= 0), tap.astype(INT64), _NOWHERE))

    value = x[outer, tap, inner]
    largest, nan = line_max(where(tap >= 0, value, -math.inf)), first(isnan(value))
    winner = where(nan < _NOWHERE, nan, first(value == largest))
    return x[outer, winner, inner], winner


def _value(tap: Value, x: Table, outer: Value, inner: Value) -> Value:
    return x[outer, tap, inner]


def _if_won(
    window: Value, g: Table, winners: Table, at: Value, outer: Value, inner: Value
) -> Value:
    return where(winners[outer, window, inner] == at, g[outer, window, inner], 0)


def _share(window: Value, g: Table, divisors: Table, outer: Value, inner: Value) -> Value:
    return g[outer, window, inner] / divisors[window]


class Pooling(NamedTuple):
    """Binds the calls of one pooling. It sees images as `[outer, position in the plane, inner]`."""

    device: Device
    windows: Windows
    channels_last: bool

    def _planes(self, x: Array) -> Array:
        if self.channels_last:
            return x.reshape(x.shape[0], -1, x.shape[3])
        return x.reshape(x.shape[0] * x.shape[1], -1, 1)

    def _readable(self, x: Array) -> tuple[Call, Whole]:
        array, copy = dense(self.device, x)
        return copy, Whole(self._planes(array))

    def _places(self, planes: Array) -> tuple[Array, Array]:
        outer, _, inner = planes.shape
        return numbers(self.device, outer)[:, None, None], numbers(self.device, inner)

    def _sum(self, term: Any, out: Array, table: Array, *inputs: Any, **how: Any) -> Call:
        planes = self._planes(out)
        places = self._places(planes)
        return bind_tap_sum(self.device, term, planes, table[..., None], *inputs, *places, **how)

    def largest(self, out: Array, winners: Array, x: Array) -> Call:
        """Find each window's first largest value, or first NaN, and its position in the plane."""
        device = self.device
        if not x.size:
            return in_turn(bind_fill(device, out, -math.inf), bind_fill(device, winners, 0))
        (copy, values), outs = self._readable(x), (self._planes(out), self._planes(winners))
        taps, formulas = taps_of(device, self.windows, True), (_first_largest, _first_largest_along)
        places = self._places(outs[0])
        return in_turn(copy, bind_taps(device, formulas, outs, taps[..., None], values, *places))

    def largest_gradient(self, out: Array, g: Array, winners: Array) -> Call:
        """Give each value the gradients of the windows that it has won."""
        if not out.size:
            return NOTHING
        device, windows = self.device, self.windows
        (copy, gradients), (copy_winners, won) = self._readable(g), self._readable(winners)
        at = numbers(device, windows.height * windows.width)[:, None]
        gather = self._sum(_if_won, out, readers_of(device, windows), gradients, won, at)
        return in_turn(copy, copy_winners, gather)

    def mean(self, out: Array, x: Array, divisor: Divisor) -> Call:
        """Find each window's mean."""
        if not out.size:
            return NOTHING
        device, windows = self.device, self.windows
        if x.size:
            copy, values = self._readable(x)
        else:  # all its taps are padding, but a table must have an item
            nothing = device.scratch((1, 1, 1), x.dtype)
            copy, values = bind_fill(device, nothing, 0), Whole(nothing)
        by = _divisors(device, windows, divisor, x.dtype)[:, None]
        taps = taps_of(device, windows, True)
        return in_turn(copy, self._sum(_value, out, taps, values, divisor=by))

    def mean_gradient(self, out: Array, g: Array, divisor: Divisor) -> Call:
        """Give each value its share of the gradients of the windows that hold it."""
        if not out.size:
            return NOTHING
        device, windows = self.device, self.windows
        (copy, gradients), by = self._readable(g), _divisors(device, windows, divisor, g.dtype)
        readers = readers_of(device, windows)
        return in_turn(copy, self._sum(_share, out, readers, gradients, Whole(by)))
