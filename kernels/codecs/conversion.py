"""Converting a tensor from one codec's arrays to another's, by tracing both."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dualopt.kernels.codecs.codec import StateCodec
from dualopt.kernels.codecs.four_bit import RelativeFourBit
from dualopt.kernels.codecs.plain import Plain
from dualopt.kernels.device import Device
from dualopt.kernels.ir.nodes import ROW_SIZE, Kernel
from dualopt.kernels.launch import Array, Column, Launch


class Encoded(NamedTuple):
    """A codec, and its C-contiguous arrays by suffix."""

    codec: StateCodec
    arrays: Mapping[str, Array]
    other: Array | None = None
    """For a codec that is relative to another quantity, that one's values."""

    def linked(self) -> "Encoded":
        """Return the codec that reads `other`, with that among its arrays."""
        if not isinstance(self.codec, RelativeFourBit):
            return self
        assert self.other is not None
        values = Plain(self.codec.name + " other", self.other.dtype).read()
        return Encoded(self.codec.over(values, values), {**self.arrays, " other": self.other})


def recode(
    device: Device, source: Encoded, target: Encoded, shape: tuple[int, ...], pages: int = 1
) -> None:
    """Fill `target` with the nearest values to those of `source`, `pages` tensors of `shape`.

    The two codecs must have different names, and the same blocks if both have any.
    """
    if size := math.prod(shape):
        source, target = source.linked(), target.linked()
        columns: dict[str, Column] = {
            codec.name + suffix: device.address(array) + np.arange(pages) * (array.nbytes // pages)
            for codec, arrays, _ in (source, target)
            for suffix, array in arrays.items()
        }
        columns[ROW_SIZE.name] = math.prod(shape[1:])
        by_rows = source.codec.by_rows or target.codec.by_rows
        kernel = Kernel("recode", tuple(target.codec.write(source.codec.read())), by_rows=by_rows)
        device.runner([Launch(kernel, np.full(pages, size), columns)]).run([])
