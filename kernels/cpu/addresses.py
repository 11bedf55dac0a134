"""The addresses of many NumPy arrays, in one native call.

`array.ctypes.data` takes a microsecond, as long as the update of 3,000 values. This reads fields
of NumPy's C struct instead, as the macros PyArray_DATA, PyArray_DESCR and PyArray_FLAGS do.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from string import Template
from typing import Any

import numpy as np

from dualopt.kernels.cpu.target import compile_function, host
from dualopt.kernels.dtypes import DType
from dualopt.kernels.launch import Array, Words

_SOURCE = Template("""
; the object's header up to its type; type, data, ndim, shape, strides, base, dtype, flags
%Array = type { [$before_type x i8], ptr, ptr, i32, ptr, ptr, ptr, ptr, i32 }

; An array's address: -1 if it is no plain ndarray, and 0 if its layout or dtype is not wanted.
define private i64 @address(ptr %array, i32 %any_layout, i64 %wanted) nounwind alwaysinline {
entry:
  %type_at = getelementptr %Array, ptr %array, i32 0, i32 1
  %type = load i64, ptr %type_at
  %is_array = icmp eq i64 %type, $ndarray
  br i1 %is_array, label %read, label %foreign
read:
  %data_at = getelementptr %Array, ptr %array, i32 0, i32 2
  %dtype_at = getelementptr %Array, ptr %array, i32 0, i32 7
  %flags_at = getelementptr %Array, ptr %array, i32 0, i32 8
  %data = load i64, ptr %data_at
  %dtype = load i64, ptr %dtype_at
  %flags = load i32, ptr %flags_at
  %allowed = or i32 %flags, %any_layout
  %contiguous = trunc i32 %allowed to i1
  %any_dtype = icmp eq i64 %wanted, 0
  %same_dtype = icmp eq i64 %wanted, %dtype
  %typed = or i1 %any_dtype, %same_dtype
  %fits = and i1 %contiguous, %typed
  %address = select i1 %fits, i64 %data, i64 0
  ret i64 %address
foreign:
  ret i64 -1
}
""")

_AS_LIST = Template("""
define ptr @read(ptr %arrays) nounwind {
entry:
  %count = call i64 $PyList_Size(ptr %arrays)
  %found = call ptr $PyList_New(i64 %count)
  br label %test
test:
  %i = phi i64 [ 0, %entry ], [ %following, %keep ]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %keep, label %done
keep:
  %array = call ptr $PyList_GetItem(ptr %arrays, i64 %i)
  %address = call i64 @address(ptr %array, i32 $any_layout, i64 0)
  %number = call ptr $PyLong_FromLongLong(i64 %address)
  call i32 $PyList_SetItem(ptr %found, i64 %i, ptr %number)
  %following = add i64 %i, 1
  br label %test
done:
  ret ptr %found
}
""")

_IN_PLACE = Template("""
; %words has each array's dtype, and then room for their addresses.
define i64 @read(ptr %arrays, ptr %words) nounwind {
entry:
  %count = call i64 $PyList_Size(ptr %arrays)
  %found = getelementptr i64, ptr %words, i64 %count
  br label %test
test:
  %i = phi i64 [ 0, %entry ], [ %following, %keep ]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %keep, label %done
keep:
  %array = call ptr $PyList_GetItem(ptr %arrays, i64 %i)
  %wanted_at = getelementptr i64, ptr %words, i64 %i
  %wanted = load i64, ptr %wanted_at
  %address = call i64 @address(ptr %array, i32 0, i64 %wanted)
  %address_at = getelementptr i64, ptr %found, i64 %i
  store i64 %address, ptr %address_at
  %following = add i64 %i, 1
  %fits = icmp sgt i64 %address, 0
  br i1 %fits, label %test, label %done
done:
  ret i64 %i
}
""")


def _compiled(function: Template, **constants: int) -> int:
    calls = [name for name in function.get_identifiers() if name.startswith("Py")]
    found = {name: ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p) for name in calls}
    functions = {name: f"inttoptr (i64 {pointer.value} to ptr)" for name, pointer in found.items()}
    shared = _SOURCE.substitute(before_type=object.__basicsize__ - 8, ndarray=id(np.ndarray))
    return compile_function(shared + function.substitute(functions, **constants), "read", host())


@cache
def address_reader(any_layout: bool) -> Callable[[list[Array]], list[int]]:
    """Return the function that gives each array's address, or -1 if it is no plain ndarray.

    Without `any_layout`, it gives 0 for an array that is not C-contiguous.
    """
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)  # it keeps the GIL
    return prototype(_compiled(_AS_LIST, any_layout=int(any_layout)))


@cache
def _in_place_reader() -> Callable[[list[Array], Any], int]:
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_void_p)(
        _compiled(_IN_PLACE)
    )


class Locator:
    """Checks and finds arrays of given dtypes, without making a Python object for any."""

    def __init__(self, dtypes: Sequence[DType]) -> None:
        self._dtypes, self._read = list(dtypes), _in_place_reader()
        words = np.array([*map(id, dtypes), *[0] * len(dtypes)], np.int64)
        self._words, self._found = words.ctypes.data, words[len(dtypes) :]

    def locate(self, arrays: list[Array]) -> Words | None:
        """Return the addresses, in a buffer that the next call overwrites, if all are dense."""
        if len(arrays) == len(self._dtypes) == self._read(arrays, self._words):
            return self._found
        return None
