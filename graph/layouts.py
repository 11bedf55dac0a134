"""Copies that keep an array's layout. Layout decides the order of a library's sums, so its bits."""

from typing import NamedTuple

from dualopt.eager.shapes import Shape
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import DType
from dualopt.kernels.launch import Array


class Arrangement(NamedTuple):
    """All that libraries can tell of strides. Axes that it does not list repeat one element."""

    axes: tuple[int, ...]
    """From the outermost to the innermost."""
    gaps: tuple[bool, ...]
    """For each, whether its steps are longer than what lies within them."""
    backwards: tuple[bool, ...]


def arrangement(array: Array) -> Arrangement | None:
    """Return how an array lies in memory, or None if it is C-contiguous."""
    if array.flags.c_contiguous:
        return None
    shape, strides = array.shape, array.strides
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    axes = sorted(moving, key=lambda axis: -abs(strides[axis]))
    within = [abs(strides[axis]) * shape[axis] for axis in axes[1:]] + [array.itemsize]
    gaps = tuple(abs(strides[axis]) != span for axis, span in zip(axes, within, strict=False))
    return Arrangement(tuple(axes), gaps, tuple(strides[axis] < 0 for axis in axes))


class Arranged:
    """A new `array` in a given arrangement, with gaps as small as they can be."""

    def __init__(self, device: Device, shape: Shape, dtype: DType, how: Arrangement) -> None:
        sizes = [shape[axis] for axis in how.axes]
        room = [size + gap for size, gap in zip([*sizes, 1], [False, *how.gaps], strict=True)]
        cuts = [
            slice(size - 1, None, -1) if backwards else slice(size)
            for size, backwards in zip(sizes, how.backwards, strict=True)
        ]
        core = device.empty(tuple(room), dtype)[(*cuts, 0, ...)]
        core = core.transpose(sorted(range(core.ndim), key=how.axes.__getitem__))
        self._core = core[(*(slice(None) if at in how.axes else None for at in range(len(shape))),)]
        self._part = tuple(map(slice, self._core.shape))
        repeats = self._core.shape != shape
        self.array = device.xp.broadcast_to(self._core, shape) if repeats else self._core

    def fill(self, source: Array) -> Array:
        """Copy in an array of this device, shape and arrangement, and return `array`."""
        self._core[...] = source[self._part]
        return self.array


def copy_alike(device: Device, array: Array) -> Array:
    """Return a copy on which every op gives the bits that it gives on the array."""
    if (how := arrangement(array)) is None:
        return array.copy()
    return Arranged(device, array.shape, array.dtype, how).fill(array)
