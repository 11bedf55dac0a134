"""Factorizing a stack of matrices: by LAPACK on the CPU, and by cuSOLVER through CuPy on a GPU.

Each matrix has a call of its own, since a batched routine may choose its method by the count. One
that is not finite never reaches the library, which might raise or never return. It gets NaNs.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from dualopt.kernels.cpu.lapack import Lapack
from dualopt.kernels.cpu.threads import get_num_threads
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT64, compute_dtype
from dualopt.kernels.launch import Array

Method: TypeAlias = Callable[[Any, Array], Sequence[Array]]
"""Given a library like `numpy.linalg` and one matrix, it returns the factors."""

_WORTH_A_THREAD = 64 * 64  # elements of a matrix


def factorize(device: Device, method: Method, outs: Sequence[Array], x: Array) -> None:
    """Fill `outs` with the factors of each matrix in the last two axes of `x`."""
    if not x.size:
        for out in outs:  # a complete basis, of which an empty matrix fixes nothing
            if out.size:
                out[...] = device.xp.eye(out.shape[-1]).astype(out.dtype)
        return
    places = list(np.ndindex(x.shape[:-2]))
    solve = partial(_on_host if device.is_host else _on_gpu, device, method)

    @np.errstate(all="ignore")
    def fill(at: tuple[int, ...]) -> None:
        for out, factor in zip(outs, solve(x[at]) or [np.nan] * len(outs), strict=True):
            out[at] = factor

    threads = min(len(places), get_num_threads())
    if device.is_host and threads > 1 and x.size >= _WORTH_A_THREAD * len(places):
        with ThreadPoolExecutor(threads, "dualopt-lapack") as pool:
            list(pool.map(fill, places))
    else:
        for at in places:
            fill(at)


def _on_host(device: Device, method: Method, x: Array) -> Sequence[Array] | None:
    if np.isfinite(x).all():
        for dtype in (compute_dtype(x.dtype), FLOAT64):  # float32 may fail to converge
            with suppress(np.linalg.LinAlgError):
                return method(Lapack(device, dtype), x)
    return None


def _on_gpu(device: Device, method: Method, x: Array) -> Sequence[Array]:
    xp = device.xp
    wide = x.astype(compute_dtype(x.dtype), order="C")
    finite = xp.isfinite(wide).all()
    factors = method(xp.linalg, xp.where(finite, wide, 0))
    return [xp.where(finite, factor, np.nan).astype(x.dtype, copy=False) for factor in factors]
