"""The host as a device: NumPy arrays and LLVM kernels."""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from dualopt.kernels.cpu.runner import CpuRunner
from dualopt.kernels.cpu.target import compile_function, host
from dualopt.kernels.device import CPUPlace, Device, HostArray, Mirror
from dualopt.kernels.dtypes import DType
from dualopt.kernels.launch import Array, Launch, Runner

_CACHE_LINE = 64

# `array.ctypes.data` takes a microsecond, as long as the update of 3,000 values. This reads the
# two fields from NumPy's C struct, as the macros PyArray_DATA and PyArray_FLAGS do.
_ADDRESS_READER = """
; data, ndim, shape, strides, base, dtype, flags
%Fields = type { ptr, i32, ptr, ptr, ptr, ptr, i32 }

define void @read_addresses(ptr %list, i64 %count, i64 %header, ptr %item_of, ptr %out) nounwind {
entry:
  br label %next
next:
  %i = phi i64 [ 0, %entry ], [ %following, %next ]
  %array = call ptr %item_of(ptr %list, i64 %i)
  %at = getelementptr i8, ptr %array, i64 %header
  %fields = load %Fields, ptr %at
  %data = extractvalue %Fields %fields, 0
  %flags = extractvalue %Fields %fields, 6
  %contiguous = trunc i32 %flags to i1
  %address = select i1 %contiguous, ptr %data, ptr null
  %slot = getelementptr ptr, ptr %out, i64 %i
  store ptr %address, ptr %slot
  %following = add i64 %i, 1
  %more = icmp slt i64 %following, %count
  br i1 %more, label %next, label %done
done:
  ret void
}
"""
_LIST_ITEM = ctypes.cast(ctypes.pythonapi.PyList_GetItem, ctypes.c_void_p).value
_NDARRAY_ONLY = {np.ndarray}


@cache
def _address_reader() -> Callable[..., None]:
    word, pointer = ctypes.c_int64, ctypes.c_void_p
    prototype = ctypes.PYFUNCTYPE(None, ctypes.py_object, word, word, pointer, pointer)
    return prototype(compile_function(_ADDRESS_READER, "read_addresses", host()))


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
        if set(map(type, arrays)) != _NDARRAY_ONLY:
            return [self.address(a) if a.flags.c_contiguous else 0 for a in arrays]
        found = (ctypes.c_int64 * len(arrays))()
        _address_reader()(arrays, len(arrays), object.__basicsize__, _LIST_ITEM, found)
        return found[:]

    def is_writable(self, array: Array) -> bool:
        return bool(array.flags.writeable)

    def add_rows(self, target: Array, rows: Array, values: Array) -> None:
        if target.shape[1] < 64:
            np.add.at(target, rows, values)
        else:  # for long rows a loop in Python is several times as fast as `add.at`
            for row, value in zip(rows.tolist(), values, strict=True):
                target[row] += value

    def mirror(self, host: HostArray) -> Mirror:
        return Mirror(host)

    def runner(self, launches: Sequence[Launch]) -> Runner:
        return CpuRunner(launches, host())


CPU = CpuDevice()
