"""Converting a tensor from one codec's arrays to another's, by tracing both."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dualopt.kernels.codecs.codec import StateCodec
from dualopt.kernels.device import Device
from dualopt.kernels.ir.nodes import Kernel
from dualopt.kernels.launch import Array, Launch


class Encoded(NamedTuple):
    """A codec, and its C-contiguous arrays by suffix."""

    codec: StateCodec
    arrays: Mapping[str, Array]


def recode(device: Device, source: Encoded, target: Encoded, size: int, pages: int = 1) -> None:
    """Fill `target` with the nearest values to those of `source`, `pages` tensors of `size`.

    The two codecs must have different names.
    """
    if size:
        columns = {
            codec.name + suffix: device.address(array) + np.arange(pages) * (array.nbytes // pages)
            for codec, arrays in (source, target)
            for suffix, array in arrays.items()
        }
        kernel = Kernel("recode", tuple(target.codec.write(source.codec.read())))
        device.runner([Launch(kernel, np.full(pages, size), columns)]).run([])
