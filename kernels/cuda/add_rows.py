"""Adding values into the rows that they name, on a GPU: a merge sort, then sums of the repeats."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from dualopt.kernels.calls import Call, Joinable, holding, in_turn
from dualopt.kernels.cuda.render import THREADS, shipped_source
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT32, FLOAT64, INT64, DType
from dualopt.kernels.launch import Array

_FAN, _CHUNK = 8, 64  # as in add_rows.cu
_C_TYPES = {FLOAT32: "float", FLOAT64: "double"}

Load: TypeAlias = Callable[[str, str], Any]
"""Loads a source file's kernel by its name."""


@cache
def source(dtype: DType) -> str:
    """Return the source file for values of a dtype."""
    return f"typedef {_C_TYPES[dtype]} Item;\n{shipped_source('add_rows.cu')}"


def _sorted_and_added(
    device: Device, load: Load, last: str, rows: Array, values: Array, *leading: int
) -> Call:
    """Return the sort of `rows`, and then the kernel `last`, which takes `leading` first."""
    count, width = values.shape
    shift, calls = count.bit_length(), list[Call]()

    def launch(name: str, threads: int, *arguments: Any) -> None:
        typed = tuple(np.int64(x) if isinstance(x, int) else x for x in arguments)
        kernel = load(source(values.dtype), name)
        calls.append(Joinable(kernel, (-(-threads // THREADS),), (THREADS,), typed))

    keys, run, buffers = rows, 1, [device.scratch((count,), INT64) for _ in range(2)]
    while run == 1 or run < count:
        launch("merge_keys", count, buffers[0], keys, count, run, shift)
        keys, run, buffers = buffers[0], run * _FAN, buffers[::-1]
    sums = device.scratch((count // _CHUNK, width), values.dtype)
    at_sums, at_values = device.starts(arrays := [sums, values])
    if sums.size:
        launch("sum_chunks", sums.size, at_sums, keys, at_values, count, width, shift)
    launch(last, values.size, *leading, at_sums, keys, at_values, count, width, shift)
    return holding(in_turn(*calls), arrays)


def bind_add_rows(device: Device, load: Load, target: Array, rows: Array, values: Array) -> Call:
    """Return the call of `Device.add_rows`."""
    call = _sorted_and_added(device, load, "add_rows", rows, values, device.address(target))
    return holding(call, [target])


def bind_sum_rows(
    device: Device,
    load: Load,
    named: Array,
    sums: Array,
    rows: Array,
    values: Array,
    size: int,
    padding: int,
) -> Call:
    """Return the call of `Device.sum_rows`."""
    leading = *device.starts([named, sums]), size, padding
    call = _sorted_and_added(device, load, "sum_rows", rows, values, *leading)
    return holding(call, [named, sums])
