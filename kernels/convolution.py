"""Convolution and its gradients on any device, as matrix products over unfolded windows.

The windows of a few images at a time are unfolded into scratch, and again for a gradient. Half
precision is widened on the way, and each result is rounded once.
"""

import math
import operator
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.copies import bind_copy
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import compute_dtype
from dualopt.kernels.ir.trace import Value, where
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import bind_pointwise
from dualopt.kernels.tables import Table, Whole
from dualopt.kernels.windows import Slide, Windows, bind_tap_sum, numbers, readers_of, taps_of

_HOST_SCRATCH, _GPU_SCRATCH = 1 << 21, 1 << 25  # values; a single image may need more


class Wanted(Enum):
    """Which array of a convolution is computed from the other two."""

    OUTPUT = "forward"
    INPUT_GRADIENT = "input"
    WEIGHT_GRADIENT = "weight"


class Convolution(NamedTuple):
    """One pass of a convolution. Images are `[N, C, H, W]` views, and no array is empty.

    For a gradient, `y` is the output's gradient, and `x` or `weight` is to be filled. That array is
    C-contiguous in the user's format.
    """

    wanted: Wanted
    x: Array
    weight: Array
    y: Array
    bias: Array | None
    slides: tuple[Slide, Slide]
    channels_last: bool
    """The user's format. Unlike strides, it is the same in both modes."""

    def deliver(self, device: Device, out: Array, sums: Array) -> Call:
        """Return the call that stores sums, with the bias if there is one. It may work in place."""
        is_last = self.channels_last and self.wanted is not Wanted.WEIGHT_GRADIENT
        if is_last:  # kernels walk the last axis first
            out, sums = out.transpose((0, 2, 3, 1)), sums.transpose((0, 2, 3, 1))
        if self.bias is None:
            return bind_copy(device, out, sums)
        bias = self.bias if is_last else self.bias[:, None, None]
        return bind_pointwise(device, operator.add, out, sums, bias)


def bind_convolution(device: Device, work: Convolution) -> Call:
    """Return the call that does a pass."""
    return in_turn(*_Unfolding(device, work).calls())


def _unfolded(x: Table, image: Value, channel: Value, tap: Value) -> Value:
    return where(tap >= 0, x[image, channel, tap], 0)


def _folded(place: Value, columns: Table, channel: Value, image: Value, area: Value) -> Value:
    return columns[channel, image * area + place]


class _Unfolding:
    """Windows lie as `[C, taps, images, windows]`, so that each group's are one matrix."""

    def __init__(self, device: Device, work: Convolution) -> None:
        self._device, self._work = device, work
        (batch, channels, *sizes), outputs = work.x.shape, work.y.shape[1]
        self._windows = Windows(*work.slides, *sizes)
        self._wide = compute_dtype(work.x.dtype)
        self._groups = channels // work.weight.shape[1]
        self._taps, self._area = math.prod(work.weight.shape[2:]), math.prod(work.y.shape[2:])
        each = (channels * self._taps + outputs) * self._area
        rounds = -(-batch // max((_HOST_SCRATCH if device.is_host else _GPU_SCRATCH) // each, 1))
        self._most = -(-batch // rounds)
        self._rooms: dict[str, Array] = {}

    def _room(self, role: str, *shape: int) -> Array:
        """Return scratch. Each round gets what the first and largest had in that role."""
        if role not in self._rooms:
            self._rooms[role] = self._device.scratch((math.prod(shape),), self._wide)
        return self._rooms[role][: math.prod(shape)].reshape(shape)

    def _is_ready(self, x: Array) -> bool:
        return bool(x.dtype == self._wide and x.flags.c_contiguous)

    def _by_group(self, x: Array, rows: int) -> Array:
        if self._groups == 1:
            return x.reshape(rows, -1)
        return x.reshape(self._groups, rows // self._groups, -1)

    def calls(self) -> Iterator[Call]:
        """Yield the calls of the pass."""
        device, (wanted, x, weight, y, *_) = self._device, self._work
        dense = weight if self._is_ready(weight) else self._room("weight", *weight.shape)
        filters = self._by_group(dense, len(weight))
        if dense is not weight and wanted is not Wanted.WEIGHT_GRADIENT:
            yield bind_copy(device, dense, weight)
        for first in range(0, len(x), self._most):
            images, results = x[first : first + self._most], y[first : first + self._most]
            windows = self._room("windows", x.shape[1], self._taps, len(images), self._area)
            by_channel = self._room("results", y.shape[1], len(images), *y.shape[2:])
            columns = self._by_group(windows, x.shape[1] * self._taps)
            rows = self._by_group(by_channel, y.shape[1])
            if wanted is not Wanted.INPUT_GRADIENT:
                yield from self._unfold(windows, images)
            if wanted is Wanted.OUTPUT:
                yield device.product(rows, filters, columns)
                yield self._work.deliver(device, results, by_channel.swapaxes(0, 1))
                continue
            yield bind_copy(device, by_channel, results.swapaxes(0, 1))
            if wanted is Wanted.INPUT_GRADIENT:
                yield device.product(columns, filters.swapaxes(-1, -2), rows)
                yield from self._fold(images, windows)
                continue
            term = self._room("term", *filters.shape) if first else filters
            yield device.product(term, rows, columns.swapaxes(-1, -2))
            if first:
                yield bind_pointwise(device, operator.add, filters, filters, term)
        if dense is not weight and wanted is Wanted.WEIGHT_GRADIENT:
            yield bind_copy(device, weight, dense)

    def _unfold(self, windows: Array, images: Array) -> Iterator[Call]:
        device, (count, channels) = self._device, images.shape[:2]
        dense = images if self._is_ready(images) else self._room("images", *images.shape)
        if dense is not images:
            yield bind_copy(device, dense, images)
        image, channel = numbers(device, count)[:, None], numbers(device, channels)
        planes, taps = dense.reshape(count, channels, -1), taps_of(device, self._windows, False)
        places = image, channel[:, None, None, None], taps[:, None]
        yield bind_pointwise(device, _unfolded, windows, Whole(planes), *places)

    def _fold(self, images: Array, windows: Array) -> Iterator[Call]:
        device, (count, channels) = self._device, images.shape[:2]
        dense = images if images.flags.c_contiguous else self._room("images", *images.shape)
        readers = readers_of(device, self._windows, count * self._area)
        places = numbers(device, channels)[:, None], numbers(device, count)[:, None, None]
        planes, columns = dense.reshape(count, channels, -1), Whole(windows.reshape(channels, -1))
        yield bind_tap_sum(device, _folded, planes, readers, columns, *places, self._area)
        if dense is not images:
            yield bind_copy(device, images, dense)
