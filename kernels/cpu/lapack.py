"""Factorizations of one finite matrix, by the LAPACK in our one-thread OpenBLAS.

NumPy's would give other bits for another number of threads. Every array here is new and aligned,
so the bits cannot depend on an address either.
"""

import ctypes
from typing import Any

import numpy as np

from dualopt.kernels.cpu.blas import library
from dualopt.kernels.device import Device, HostArray
from dualopt.kernels.dtypes import FLOAT32, INT32, DType

_BY_COLUMNS = 102
_MOST_ITEMS = 2**31 - 1


class Lapack:
    """The part of `numpy.linalg` that the ops use, in the matrix's own precision."""

    def __init__(self, device: Device, dtype: DType) -> None:
        self._device, self._dtype, self._library = device, dtype, library()
        # threadpoolctl sets the threads of every OpenBLAS that it finds in the process.
        if self._library.scipy_openblas_get_num_threads() != 1:
            self._library.scipy_openblas_set_num_threads(1)

    def eigh(self, x: HostArray, triangle: str) -> tuple[HostArray, HostArray]:
        """Return the rising eigenvalues, and the eigenvectors as columns."""
        n = len(x)
        values, vectors = self._new(n), self._copy(x)
        integers = self._device.zeros((5 * n + 3,), INT32)
        given = b"V", triangle.encode(), n, vectors, n, values
        self._call("syevd", given, (integers, len(integers)), needs=2 * n * n + 6 * n + 1)
        return values, vectors

    def qr(self, x: HostArray, mode: str) -> HostArray | tuple[HostArray, HostArray]:
        """Return Q and R, or for the mode "r" only R."""
        (m, n), k = x.shape, min(x.shape)
        packed, scales = self._copy(x), self._new(k)
        self._call("geqrf", (m, n, packed, m, scales))
        width = m if mode == "complete" else k
        r = np.triu(packed[:width])
        if mode == "r":
            return r
        q = self._new(m, width)
        q[:, :k] = packed[:, :k]
        self._call("orgqr", (m, width, k, q, m, scales))
        return q, r

    def svd(self, x: HostArray, full: bool) -> tuple[HostArray, HostArray, HostArray]:
        """Return U, the falling singular values, and V transposed."""
        (m, n), k = x.shape, min(x.shape)
        u, s, vh = self._new(m, m if full else k), self._new(k), self._new(n if full else k, n)
        given = b"A" if full else b"S", m, n, self._copy(x), m, s, u, m, vh, len(vh)
        integers = self._device.zeros((8 * k,), INT32)
        self._call("gesdd", given, (integers,), needs=4 * k * k + 7 * k + max(m, n))
        return u, s, vh

    def _new(self, *shape: int) -> HostArray:
        """Return zeros whose columns are dense."""
        zeros: HostArray = self._device.zeros(shape[::-1], self._dtype)
        return zeros.T

    def _copy(self, x: HostArray) -> HostArray:
        copy = self._new(*x.shape)
        copy[...] = x
        return copy

    def _call(
        self, name: str, before: tuple[Any, ...], after: tuple[Any, ...] = (), needs: int = 0
    ) -> None:
        """Ask a routine for the size of its workspace, which is about `needs`, and then run it."""
        if max(needs, *(getattr(x, "size", 0) for x in before)) > _MOST_ITEMS:
            raise ValueError(f"the matrix is too large for the 32-bit indices of LAPACK's {name}")
        letter = "s" if self._dtype == FLOAT32 else "d"
        routine = getattr(self._library, f"scipy_LAPACKE_{letter}{name}_work")

        def run(work: HostArray, size: int) -> None:
            if code := routine(_BY_COLUMNS, *map(_argument, (*before, work, size, *after))):
                raise np.linalg.LinAlgError(f"{letter}{name} returned {code}")

        run(answer := self._new(1), -1)
        size = min(int(np.nextafter(answer[0], np.inf)), _MOST_ITEMS)  # a float32 may round down
        run(self._new(size), size)


def _argument(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return ctypes.c_void_p(x.ctypes.data)
    return ctypes.c_char(x) if isinstance(x, bytes) else ctypes.c_int(x)
