"""The addresses of many NumPy arrays, in one native call.

`array.ctypes.data` takes a microsecond, as long as the update of 3,000 values. This reads two
fields of NumPy's C struct instead, as the macros PyArray_DATA and PyArray_FLAGS do.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from string import Template

import numpy as np

from dualopt.kernels.cpu.target import compile_function, host
from dualopt.kernels.launch import Array

_SOURCE = Template("""
; the object's header up to its type; type, data, ndim, shape, strides, base, dtype, flags
%Array = type { [$before_type x i8], ptr, ptr, i32, ptr, ptr, ptr, ptr, i32 }

define ptr @read_addresses(ptr %arrays) nounwind {
entry:
  %count = call i64 $PyList_Size(ptr %arrays)
  %found = call ptr $PyList_New(i64 %count)
  br label %test
test:
  %i = phi i64 [ 0, %entry ], [ %following, %keep ]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %inspect, label %done
inspect:
  %array = call ptr $PyList_GetItem(ptr %arrays, i64 %i)
  %type_at = getelementptr %Array, ptr %array, i32 0, i32 1
  %type = load i64, ptr %type_at
  %is_array = icmp eq i64 %type, $ndarray
  br i1 %is_array, label %read, label %keep
read:
  %data_at = getelementptr %Array, ptr %array, i32 0, i32 2
  %flags_at = getelementptr %Array, ptr %array, i32 0, i32 8
  %data = load i64, ptr %data_at
  %flags = load i32, ptr %flags_at
  %allowed = or i32 %flags, $any_layout
  %contiguous = trunc i32 %allowed to i1
  %walkable = select i1 %contiguous, i64 %data, i64 0
  br label %keep
keep:
  %address = phi i64 [ %walkable, %read ], [ -1, %inspect ]
  %number = call ptr $PyLong_FromLongLong(i64 %address)
  call i32 $PyList_SetItem(ptr %found, i64 %i, ptr %number)
  %following = add i64 %i, 1
  br label %test
done:
  ret ptr %found
}
""")


@cache
def address_reader(any_layout: bool) -> Callable[[list[Array]], list[int]]:
    """Return the function that gives each array's address, or -1 if it is no plain ndarray.

    Without `any_layout`, it gives 0 for an array that is not C-contiguous.
    """
    calls = [name for name in _SOURCE.get_identifiers() if name.startswith("Py")]
    found = {name: ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p) for name in calls}
    functions = {name: f"inttoptr (i64 {pointer.value} to ptr)" for name, pointer in found.items()}
    source = _SOURCE.substitute(
        functions,
        before_type=object.__basicsize__ - 8,
        ndarray=id(np.ndarray),
        any_layout=int(any_layout),
    )
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)  # it keeps the GIL
    return prototype(compile_function(source, "read_addresses", host()))
