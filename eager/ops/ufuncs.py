"""Elementwise ops that have no formula, and call a ufunc of the device's array library."""

from functools import partial
from typing import Any

import numpy as np

from dualopt.eager.op import Bind
from dualopt.kernels.calls import NOTHING, Call, Joinable, in_turn
from dualopt.kernels.copies import bind_into, dense
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT32, HALVES, compute_dtype
from dualopt.kernels.launch import Array


def library_call(device: Device, function: Any, *args: Any, **keywords: Any) -> Call:
    """Return a call of the array library that allocates nothing, so that a CUDA graph holds it."""
    return (partial if device.is_host else Joinable)(function, *args, **keywords)


def _widened(device: Device, x: Any) -> tuple[Any, Call]:
    if x.dtype not in HALVES:
        return x, NOTHING
    return (np.float32(x), NOTHING) if isinstance(x, np.generic) else dense(device, x, FLOAT32)


def bind_ufunc(name: str) -> Bind:
    """Return the `bind` of a ufunc. Half precision is computed in float32, and rounded once."""

    def bind(device: Device, out: Array, *inputs: Any) -> Call:
        function = getattr(device.xp, name)
        if out.dtype not in HALVES:
            return library_call(device, function, *inputs, out=out)
        wide, copies = zip(*(_widened(device, x) for x in inputs), strict=True)
        compute = lambda result: library_call(device, function, *wide, out=result)  # noqa: E731
        return in_turn(*copies, bind_into(device, out, compute_dtype(out.dtype), compute))

    return bind
