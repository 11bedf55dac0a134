"""The host as a device: NumPy arrays and LLVM kernels."""

import math
from collections.abc import Sequence

import numpy as np

from dualopt.kernels.cpu.addresses import read_addresses
from dualopt.kernels.cpu.runner import CpuRunner
from dualopt.kernels.cpu.target import host
from dualopt.kernels.device import CPUPlace, Device, HostArray, Mirror
from dualopt.kernels.dtypes import DType
from dualopt.kernels.launch import Array, Launch, Runner

_CACHE_LINE = 64


class CpuDevice(Device):
    """The host."""

    place = CPUPlace()
    xp = np

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return np.empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        length = math.prod(shape) * dtype.itemsize
        raw = np.zeros(length + _CACHE_LINE, np.uint8)
        return np.ndarray(shape, dtype, raw, -self.address(raw) % _CACHE_LINE)

    def write(self, target: Array, source: HostArray) -> None:
        target[...] = source

    def download(self, array: Array) -> HostArray:
        return np.array(array, order="C")

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def addresses(self, arrays: list[Array]) -> list[int]:
        found = read_addresses(arrays)
        if -1 in found:
            return [self.address(a) if a.flags.c_contiguous else 0 for a in arrays]
        return found

    def is_writable(self, array: Array) -> bool:
        return bool(array.flags.writeable)

    def add_rows(self, target: Array, rows: Array, values: Array) -> None:
        if target.shape[1] < 64:
            np.add.at(target, rows, values)
        else:  # for long rows a loop in Python is several times as fast as `add.at`
            for row, value in zip(rows.tolist(), values, strict=True):
                target[row] += value

    def describe(self) -> str:
        return f"{host().cpu}, {host().triple}"

    def mirror(self, host: HostArray) -> Mirror:
        return Mirror(host)

    def runner(self, launches: Sequence[Launch]) -> Runner:
        return CpuRunner(launches, host())


CPU = CpuDevice()
