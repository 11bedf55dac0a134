"""The addresses of many NumPy arrays, in one native call.

`array.ctypes.data` takes a microsecond, as long as the update of 3,000 values. This reads fields
of NumPy's C struct instead, as the macros PyArray_DATA, PyArray_DESCR and PyArray_FLAGS do.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from string import Template

import numpy as np

from dualopt.kernels.cpu.compiler import Code, address_of, compile_function
from dualopt.kernels.cpu.target import host
from dualopt.kernels.launch import Array, Words

_PYTHON_CALLS = (
    "PyList_Size",
    "PyList_New",
    "PyList_GetItem",
    "PyList_SetItem",
    "PyLong_FromLongLong",
)

_ARRAY = Template("""
@dualopt_ndarray = external global i8
declare i64 @PyList_Size(ptr)
declare ptr @PyList_New(i64)
declare ptr @PyList_GetItem(ptr, i64)
declare i32 @PyList_SetItem(ptr, i64, ptr)
declare ptr @PyLong_FromLongLong(i64)

; the object's header up to its type; type, data, ndim, shape, strides, base, dtype, flags
%Array = type { [$before_type x i8], i64, i64, i32, ptr, ptr, ptr, ptr, i32 }

; An array's address: -1 if it is no plain ndarray, and 0 if its layout is not wanted.
define private i64 @address(ptr %array, i32 %any_layout) nounwind alwaysinline {
entry:
  %type_at = getelementptr %Array, ptr %array, i32 0, i32 1
  %type = load i64, ptr %type_at
  %is_array = icmp eq i64 %type, ptrtoint (ptr @dualopt_ndarray to i64)
  br i1 %is_array, label %read, label %foreign
read:
  %fields = load %Array, ptr %array
  %data = extractvalue %Array %fields, 2
  %flags = extractvalue %Array %fields, 8
  %allowed = or i32 %flags, %any_layout
  %contiguous = trunc i32 %allowed to i1
  %address = select i1 %contiguous, i64 %data, i64 0
  ret i64 %address
foreign:
  ret i64 -1
}
""")

_AS_LIST = Template("""
define ptr @read(ptr %arrays) nounwind {
entry:
  %count = call i64 @PyList_Size(ptr %arrays)
  %found = call ptr @PyList_New(i64 %count)
  br label %test
test:
  %i = phi i64 [ 0, %entry ], [ %following, %keep ]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %keep, label %done
keep:
  %array = call ptr @PyList_GetItem(ptr %arrays, i64 %i)
  %address = call i64 @address(ptr %array, i32 $any_layout)
  %number = call ptr @PyLong_FromLongLong(i64 %address)
  call i32 @PyList_SetItem(ptr %found, i64 %i, ptr %number)
  %following = add i64 %i, 1
  br label %test
done:
  ret ptr %found
}
""")

_IN_PLACE = Template("""
; Writes addresses for as long as the arrays fit, and returns how many do. %forms has each
; array's dtype, ndim and sizes, one after another.
define i64 @read(ptr %arrays, ptr %forms, ptr %found) nounwind {
entry:
  %count = call i64 @PyList_Size(ptr %arrays)
  br label %test
test:
  %i = phi i64 [ 0, %entry ], [ %following, %keep ]
  %form = phi ptr [ %forms, %entry ], [ %wanted_at, %keep ]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %find, label %done
find:
  %array = call ptr @PyList_GetItem(ptr %arrays, i64 %i)
  %address = call i64 @address(ptr %array, i32 0)
  %dense = icmp sgt i64 %address, 0
  br i1 %dense, label %compare, label %done
compare:
  %fields = load %Array, ptr %array
  %ndim = extractvalue %Array %fields, 3
  %shape = extractvalue %Array %fields, 4
  %dtype = extractvalue %Array %fields, 7
  %head = load { ptr, i64 }, ptr %form
  %wanted_dtype = extractvalue { ptr, i64 } %head, 0
  %wanted_ndim = extractvalue { ptr, i64 } %head, 1
  %sizes = getelementptr i64, ptr %form, i64 2
  %axes = zext i32 %ndim to i64
  %same_dtype = icmp eq ptr %dtype, %wanted_dtype
  %same_ndim = icmp eq i64 %axes, %wanted_ndim
  %alike = and i1 %same_dtype, %same_ndim
  br i1 %alike, label %next_axis, label %done
next_axis:
  %axis = phi i64 [ 0, %compare ], [ %following_axis, %measure ]
  %wanted_at = getelementptr i64, ptr %sizes, i64 %axis
  %more_axes = icmp slt i64 %axis, %axes
  br i1 %more_axes, label %measure, label %keep
measure:
  %size_at = getelementptr i64, ptr %shape, i64 %axis
  %size = load i64, ptr %size_at
  %wanted = load i64, ptr %wanted_at
  %following_axis = add i64 %axis, 1
  %same_size = icmp eq i64 %size, %wanted
  br i1 %same_size, label %next_axis, label %done
keep:
  %address_at = getelementptr i64, ptr %found, i64 %i
  store i64 %address, ptr %address_at
  %following = add i64 %i, 1
  br label %test
done:
  ret i64 %i
}
""")


def _compiled(function: Template, **constants: int) -> Code:
    symbols = {name: address_of(getattr(ctypes.pythonapi, name)) for name in _PYTHON_CALLS}
    source = _ARRAY.substitute(before_type=object.__basicsize__ - 8) + function.substitute(
        constants
    )
    return compile_function(source, "read", host(), symbols | {"dualopt_ndarray": id(np.ndarray)})


@cache
def address_reader(any_layout: bool) -> Callable[[list[Array]], list[int]]:
    """Return the function that gives each array's address, or -1 if it is no plain ndarray.

    Without `any_layout`, it gives 0 for an array that is not C-contiguous.
    """
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)  # it keeps the GIL
    return _compiled(_AS_LIST, any_layout=int(any_layout)).function(prototype)


@cache
def _in_place_reader() -> Callable[[list[Array], int, int], int]:
    prototype = ctypes.PYFUNCTYPE(
        ctypes.c_int64, ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p
    )
    return _compiled(_IN_PLACE).function(prototype)


class Locator:
    """Checks and finds arrays like some others, without making a Python object for any."""

    def __init__(self, like: Sequence[Array]) -> None:
        self._dtypes, self._read = [array.dtype for array in like], _in_place_reader()
        forms = [word for array in like for word in (id(array.dtype), array.ndim, *array.shape)]
        self._forms, self._found = np.array(forms, np.int64), np.zeros(len(like), np.int64)
        self._pointers = self._forms.ctypes.data, self._found.ctypes.data

    def locate(self, arrays: list[Array]) -> Words | None:
        """Return the addresses, in a buffer that the next call overwrites, if all are dense."""
        if len(arrays) == len(self._dtypes) == self._read(arrays, *self._pointers):
            return self._found
        return None
