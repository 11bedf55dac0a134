"""One traced function over the elements of arrays of one shape, as a generated kernel."""

import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import TypeAlias

import numpy as np

from dualopt.kernels.codecs import Plain
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT64, INT64, DType
from dualopt.kernels.ir import Kernel, Slot
from dualopt.kernels.launch import Array, Launch, Live, Runner
from dualopt.kernels.trace import Value, word

Formula: TypeAlias = Callable[..., Value]


@cache
def pointwise_kernel(
    formula: Formula, dtypes: tuple[DType, ...], kinds: tuple[type, ...]
) -> Kernel:
    """Trace `formula` for a result and inputs of `dtypes`, then for numbers of `kinds`."""
    result, *inputs = (Plain(f"operand {k}", dtype) for k, dtype in enumerate(dtypes))
    words = [word(Slot(f"operand {k}", INT64)) for k in range(len(dtypes), len(dtypes + kinds))]
    numbers = [w.view(FLOAT64) if k is float else w for w, k in zip(words, kinds, strict=True)]
    value = formula(*(codec.read() for codec in inputs), *numbers)
    return Kernel("pointwise", tuple(result.write(value)))


@lru_cache(maxsize=512)
def _runner(
    device: Device, formula: Formula, dtypes: tuple[DType, ...], kinds: tuple[type, ...], size: int
) -> Runner:
    columns = {f"operand {k}": Live([k]) for k in range(len(dtypes + kinds))}
    kernel = pointwise_kernel(formula, dtypes, kinds)
    return device.runner([Launch(kernel, np.array([size], np.int64), columns)])


def _as_word(number: float) -> int:
    packed = struct.pack("d", number) if type(number) is float else struct.pack("Q", number % 2**64)
    return int(struct.unpack("q", packed)[0])


def run_pointwise(
    device: Device, formula: Formula, out: Array, *inputs: Array, numbers: Sequence[float] = ()
) -> None:
    """Fill the C-contiguous `out` with `formula(*inputs, *numbers)`.

    The inputs have the shape of `out`. The numbers are Python floats and integers of 64 bits;
    changing them compiles nothing.
    """
    arrays = [out, *inputs]
    addresses = device.addresses(arrays)
    if 0 in addresses:
        arrays = [a if at else device.copy(a) for a, at in zip(arrays, addresses, strict=True)]
        addresses = device.addresses(arrays)
    dtypes = tuple([array.dtype for array in arrays])
    runner = _runner(device, formula, dtypes, tuple(map(type, numbers)), out.size)
    runner.run([*addresses, *map(_as_word, numbers)])
