"""Arrays that compute with NumPy, and allow only what CuPy's do."""

import operator
from functools import partial
from types import SimpleNamespace

import cupy
import numpy as np

from tests.cuda.emulator import machine
from tests.cuda.emulator.machine import RefusedError
from tests.cuda.emulator.signatures import check_keywords, find

_VIEWS = {"view", "transpose", "swapaxes", "squeeze", "broadcast_to", "expand_dims", "moveaxis"}
_VIEWS |= {"may_share_memory"}
_WAITING = {"nonzero", "flatnonzero", "unique", "item", "tolist", "tobytes"}
_WAITING |= {"bool", "int", "float"}


def _allocation(values):
    while isinstance(values.base, np.ndarray):
        values = values.base
    return values


def _unwrap(item, found):
    if isinstance(item, Array):
        found.append(item)
        return item._values
    if isinstance(item, np.ndarray):
        raise RefusedError("a NumPy array is no operand for CuPy")
    if type(item) in (tuple, list):
        return type(item)(_unwrap(part, found) for part in item)
    return item


def _wrap(result, operands):
    if type(result) in (tuple, list):
        return type(result)(_wrap(part, operands) for part in result)
    if not isinstance(result, np.ndarray | np.generic):
        return result
    result = np.asarray(result)
    for operand in operands:
        if _allocation(result) is _allocation(operand._values):
            return operand if result is operand._values else Array(result, operand._index)
    machine.allocate(_allocation(result))
    return Array(result, machine.Device().id)


def _captured(name, function, args, keywords):
    """Record one of the few CuPy calls that were seen to allocate nothing."""
    if not (name in ("setitem", "fill") or (isinstance(function, np.ufunc) and "out" in keywords)):
        machine.refuse_in_capture(f"CuPy's {name}")
    work = np.errstate(all="ignore")(lambda: function(*args, **keywords))
    machine.get_current_stream().submit(work)


def call(name, function, /, *args, **keywords):
    """Do a NumPy function as CuPy would: on device arrays, in stream order, with no warnings."""
    operands = []
    args = _unwrap(args, operands)
    keywords = {key: _unwrap(value, operands) for key, value in keywords.items()}
    if name in ("matmul", "add.at") and any(x.dtype.name == "bfloat16" for x in operands):
        raise RefusedError(f"CuPy's {name} cannot be trusted with bfloat16")
    if name not in _VIEWS:
        for operand in operands:
            machine.require_current(operand._index)
        if machine.is_capturing():
            return _captured(name, function, args, keywords)
        (machine.wait if name in _WAITING else machine.drain)()
    with np.errstate(all="ignore"):
        return _wrap(function(*args, **keywords), operands)


def checked_call(real, name, function, /, *args, **keywords):
    check_keywords(real, name, keywords)
    return call(name, function, *args, **keywords)


def _at(shape, dtype, memptr):
    memory, offset = memptr
    return np.ndarray(shape, dtype, np.asarray(memory), offset), memory.device_id


def _uploaded(values):
    return _wrap(values, [])


class Array:
    __slots__ = ("__weakref__", "_index", "_values")
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, *arguments):
        """Take values and their GPU's number, or CuPy's `shape, dtype, memptr`."""
        self._values, self._index = arguments if len(arguments) == 2 else _at(*arguments)

    def __del__(self, release=machine.release, allocation=_allocation):
        if not isinstance(allocation(self._values).base, machine.UnownedMemory):
            release(self._values)

    def __reduce__(self):
        return _uploaded, (self.get(),)

    def __getattr__(self, name):
        real = find(cupy.ndarray, name)
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(real):
            return partial(checked_call, real, name, getattr(np.ndarray, name), self)
        return _wrap(getattr(self._values, name), [self])

    shape = property(lambda self: self._values.shape)
    dtype = property(lambda self: self._values.dtype)
    size = property(lambda self: self._values.size)
    ndim = property(lambda self: self._values.ndim)
    device = property(lambda self: machine.Device(self._index))

    @property
    def flags(self):
        flags = self._values.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    @property
    def data(self):
        whole = _allocation(self._values)
        ptr = self._values.ctypes.data if whole.size else 0  # CuPy allocates nothing for no bytes
        return machine.MemoryPointer(ptr, whole.ctypes.data + whole.nbytes, self._index)

    def get(self, order="C"):
        machine.wait()
        return self._values.copy(order)

    def set(self, arr):
        machine.require_current(self._index)
        if type(arr) is not np.ndarray or (arr.dtype, arr.shape) != (self.dtype, self.shape):
            raise RefusedError("set takes a NumPy array of the same dtype and shape")
        if not (self.flags.c_contiguous or self.flags.f_contiguous):
            raise RefusedError("set needs a contiguous array")
        if machine.pointer_attributes(arr.ctypes.data).type:  # pinned memory is read in due course
            machine.get_current_stream().submit(partial(np.copyto, self._values, arr), "copies")
            return
        machine.wait()  # a copy from pageable memory may wait for the stream
        self._values[...] = arr

    def reshape(self, *shape, **keywords):
        name = "view" if self._values.flags.c_contiguous else "reshape"
        return checked_call(
            cupy.ndarray.reshape, name, np.ndarray.reshape, self, *shape, **keywords
        )

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if not any(item is ... for item in key):
            key = (*key, ...)  # one element is a view too
        for item in key:
            if isinstance(item, slice) and abs(item.step or 1) >= 2**63:
                raise RefusedError("CuPy overflows on so large a step")
        arrays = [item for item in key if isinstance(item, Array | list)]
        masked = any(getattr(item, "dtype", None) == np.bool_ for item in arrays)
        name = "nonzero" if masked else "take" if arrays else "view"
        return call(name, operator.getitem, self, key)

    def __setitem__(self, key, value):
        if isinstance(value, list | tuple):
            raise RefusedError("a list is no operand for CuPy")
        call("setitem", operator.setitem, self, key, value)

    def __len__(self):
        return len(self._values)

    def __str__(self):
        return str(self.get())

    def __array__(self, dtype=None, copy=None):
        raise RefusedError("CuPy allows no implicit conversion to a NumPy array")

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        return self  # only the emulated `from_dlpack` can open this capsule

    def __dlpack_device__(self):
        return 2, self._index


def _operator(name):
    find(cupy.ndarray, f"__{name}__")
    function = getattr(np.ndarray, f"__{name}__")
    kind = "matmul" if "matmul" in name else name
    setattr(Array, f"__{name}__", lambda *operands: call(kind, function, *operands))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    for _form in ("", "r", "i"):
        _operator(_form + _name)
for _name in ("lt", "le", "eq", "ne", "gt", "ge", "lshift", "rshift", "matmul"):
    _operator(_name)
for _name in ("neg", "abs", "invert", "bool", "int", "float"):
    _operator(_name)
