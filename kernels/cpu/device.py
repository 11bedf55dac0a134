"""The host as a device: NumPy arrays and LLVM kernels."""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import numpy as np

from dualopt.kernels.calls import Call, Joinable
from dualopt.kernels.cpu.add_rows import bind_add_rows, bind_sum_rows
from dualopt.kernels.cpu.addresses import Locator, address_reader
from dualopt.kernels.cpu.line_launcher import line_launcher
from dualopt.kernels.cpu.native import Native, joined
from dualopt.kernels.cpu.products import bind_product
from dualopt.kernels.cpu.range_check import bind_range_check
from dualopt.kernels.cpu.runner import CpuRunner
from dualopt.kernels.cpu.target import host
from dualopt.kernels.device import CPUPlace, Device, HostArray, LineLauncher, Mirror, binder
from dualopt.kernels.dtypes import DType
from dualopt.kernels.ir.lines import LineKernel
from dualopt.kernels.launch import Array, Launch, Runner, Words

_CACHE_LINE = 64
_WORTH_ALIGNING = 1 << 14  # elements; aligning costs a microsecond


def _aligned(allocate: Callable[..., Array], shape: tuple[int, ...], dtype: DType) -> Array:
    """Return an array that starts on a cache line, so that no vector straddles two."""
    raw = allocate(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -address_reader(True)([raw])[0] % _CACHE_LINE)


class CpuDevice(Device):
    """The host."""

    place = CPUPlace()
    xp, is_host = np, True
    alignment, span, library_limit = _CACHE_LINE, 1 << 13, 1 << 16

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        if math.prod(shape) < _WORTH_ALIGNING:
            return np.empty(shape, dtype)
        return _aligned(np.empty, shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return _aligned(np.zeros, shape, dtype)

    def upload(self, source: HostArray) -> Array:
        return source.copy() if source.size < _WORTH_ALIGNING else super().upload(source)

    def write(self, target: Array, source: HostArray) -> None:
        target[...] = source

    def download(self, array: Array) -> HostArray:
        return np.array(array, order="C")

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def addresses(self, arrays: list[Array]) -> list[int]:
        found = address_reader(False)(arrays)
        if -1 in found:
            return [self.address(a) if a.flags.c_contiguous else 0 for a in arrays]
        return found

    def starts(self, arrays: list[Array]) -> list[int]:
        found = address_reader(True)(arrays)
        return list(map(self.address, arrays)) if -1 in found else found

    def at_address(
        self, address: int, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] | None
    ) -> Array:
        layout = {"shape": shape, "strides": strides, "typestr": f"|V{dtype.itemsize}"}
        interface = {**layout, "data": (address, False), "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)

    def is_writable(self, array: Array) -> bool:
        return bool(array.flags.writeable)

    def add_rows(self, target: Array, rows: Array, values: Array) -> Call:
        return bind_add_rows(self, target, rows, values)

    def sum_rows(
        self, named: Array, sums: Array, rows: Array, values: Array, size: int, padding: int
    ) -> Call:
        return bind_sum_rows(self, named, sums, rows, values, size, padding)

    def product(self, out: Array, x: Array, y: Array, bias: Array | None = None) -> Call:
        return bind_product(self, host(), out, x, y, bias)

    def range_check(
        self,
        indices: Array,
        low: int,
        high: int,
        error: Callable[[int], Exception],
        ignored: int | None = None,
    ) -> Call:
        if (plan := binder.get()) is None:
            return super().range_check(indices, low, high, error, ignored)
        return bind_range_check(self, indices, range(low, high), ignored, error, plan.blame)

    def join(self, calls: Sequence[Joinable]) -> Call | None:
        native = [call for call in calls if isinstance(call, Native)]
        return joined(native) if len(native) == len(calls) else None

    def locator(self, like: Sequence[Array]) -> Callable[[list[Array]], Words | None]:
        return Locator(like).locate

    def describe(self) -> str:
        return f"{host().cpu}, {host().triple}"

    def mirror(self, host: HostArray) -> Mirror:
        return Mirror(host)

    def runner(self, launches: Sequence[Launch]) -> Runner:
        return CpuRunner(launches, host())

    def line_launcher(self, kernel: LineKernel, lines: int, width: int) -> LineLauncher:
        return line_launcher(kernel, lines, width, host())


CPU = CpuDevice()
