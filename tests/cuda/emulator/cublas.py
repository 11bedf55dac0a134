"""The stand-in for nvmath's cuBLASLt bindings. It sees descriptors and addresses, and no array."""

import ctypes
import itertools
from enum import IntEnum
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.cuda.emulator import machine
from tests.cuda.emulator.machine import RefusedError

MatrixLayoutAttribute = IntEnum("Layout", {"BATCH_COUNT": 5, "STRIDED_BATCH_OFFSET": 6})
MatmulDescAttribute = IntEnum("Desc", {"TRANSA": 3, "TRANSB": 4, "EPILOGUE": 7, "BIAS_POINTER": 8})
MatmulPreferenceAttribute = IntEnum(
    "Preference",
    {"MAX_WORKSPACE_BYTES": 1, "REDUCTION_SCHEME_MASK": 3}
    | {f"MIN_ALIGNMENT_{letter}_BYTES": 5 + at for at, letter in enumerate("ABCD")},
)
Epilogue = IntEnum("Epilogue", {"DEFAULT": 1, "BIAS": 4})
ReductionScheme = IntEnum("ReductionScheme", {"COMPUTE_TYPE": 2})

_DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
_EXACT, _DOUBLE, _TF32 = 68, 70, 77
_WIDE_ATTRIBUTES = {"STRIDED_BATCH_OFFSET", "BIAS_POINTER", "MAX_WORKSPACE_BYTES"}
_SPLIT_TERMS, _WORKSPACE = 32, 1024  # as on a card, a long sum needs a workspace

living = {}
"""The descriptors that have not been destroyed."""
_handles, _numbers = {}, itertools.count(1)


class cuBLASLtError(Exception):  # noqa: N801 - nvmath's name
    def __init__(self, status):
        self.status = status


class MatmulHeuristicResult:
    """Its memory holds the alignments that the algorithm assumes, and then its workspace."""

    def __init__(self, size=1):
        self._words = np.zeros(5, np.int64)
        self.ptr = self._words.ctypes.data

    workspace_size = property(lambda self: int(self._words[4]))


def _new(**fields):
    living[number := next(_numbers)] = SimpleNamespace(**fields)
    return number


def _destroy(descriptor):
    del living[descriptor]


def _set_attribute(descriptor, attr, buf, size_in_bytes):
    kind = ctypes.c_int64 if attr.name in _WIDE_ATTRIBUTES else ctypes.c_int32
    if size_in_bytes != ctypes.sizeof(kind):
        raise RefusedError(f"{attr.name} does not take {size_in_bytes} bytes")
    setattr(living[descriptor], attr.name, kind.from_address(buf).value)


matmul_desc_destroy = matrix_layout_destroy = matmul_preference_destroy = _destroy
matmul_desc_set_attribute = matrix_layout_set_attribute = _set_attribute
matmul_preference_set_attribute = _set_attribute


def create():
    _handles[number := next(_numbers)] = machine.Device().id
    return number


def destroy(light_handle):
    del _handles[light_handle]


def matmul_desc_create(compute_type, scale_type):
    return _new(compute=compute_type, scale=scale_type, TRANSA=0, TRANSB=0, EPILOGUE=1)


def matmul_preference_create():
    return _new()


def matrix_layout_create(type, rows, cols, ld):
    if min(rows, cols) < 1 or ld < rows:
        raise RefusedError(f"a layout of {rows} by {cols} with a leading dimension of {ld}")
    dtype = np.dtype(_DTYPES[type])
    return _new(dtype=dtype, rows=rows, cols=cols, ld=ld, BATCH_COUNT=1, STRIDED_BATCH_OFFSET=0)


def _check(handle, operation, a, b, c, d):
    """Refuse a problem that does not fit together, and return the terms in each of its sums."""
    machine.require_current(_handles[handle])
    m, k = (a.cols, a.rows) if operation.TRANSA else (a.rows, a.cols)
    terms, n = (b.cols, b.rows) if operation.TRANSB else (b.rows, b.cols)
    if (terms, m, n) != (k, d.rows, d.cols) or c != d:
        raise RefusedError("the layouts' sizes do not fit")
    if len({(layout.dtype, layout.BATCH_COUNT) for layout in (a, b, d)}) > 1:
        raise RefusedError("the layouts differ in dtype or in batch count")
    allowed = {"float64": [(_DOUBLE, 1)], "float32": [(_EXACT, 0), (_TF32, 0)]}
    if (operation.compute, operation.scale) not in allowed.get(d.dtype.name, [(_EXACT, 0)]):
        raise RefusedError(f"compute type {operation.compute} for {d.dtype}")
    if operation.EPILOGUE == Epilogue.BIAS and d.BATCH_COUNT > 1:
        raise RefusedError("the bias of a stack was not seen to be right")
    return k


def matmul_algo_get_heuristic(handle, operation, a, b, c, d, preference, count, results, found):
    wishes, operation = living[preference], living[operation]
    terms = _check(handle, operation, *(living[layout] for layout in (a, b, c, d)))
    if wishes.REDUCTION_SCHEME_MASK != ReductionScheme.COMPUTE_TYPE:
        raise RefusedError("other reduction schemes add partial sums in half precision")
    if operation.EPILOGUE == Epilogue.BIAS and operation.compute == _DOUBLE:
        raise cuBLASLtError(15)  # so that one dtype takes the way round a missing algorithm
    alignments = [getattr(wishes, f"MIN_ALIGNMENT_{letter}_BYTES") for letter in "ABCD"]
    workspace = min(_WORKSPACE, wishes.MAX_WORKSPACE_BYTES) * (terms >= _SPLIT_TERMS)
    _at(results, np.int64, 5)[:] = [*alignments, workspace]
    ctypes.c_int32.from_address(found).value = 1


def _at(address, dtype, count):
    memory = (ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address)
    return np.frombuffer(memory, dtype)


def _stack(address, layout, alignment):
    """Return the column-major matrices at an address."""
    shape = (layout.BATCH_COUNT, layout.rows, layout.cols)
    steps = (layout.STRIDED_BATCH_OFFSET, 1, layout.ld)
    strides = [step * layout.dtype.itemsize for step in steps]
    if not address or address % alignment or strides[0] % alignment:
        raise RefusedError(f"a matrix is not aligned to the {alignment} bytes that were promised")
    extent = 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    memory = _at(address, np.uint8, extent * layout.dtype.itemsize)
    return np.ndarray(shape, layout.dtype, memory, 0, strides)


def _as_tf32(x):
    return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


def matmul(handle, desc, alpha, a, la, b, lb, beta, c, lc, d, ld, algo, workspace, size, stream):
    operation, layouts = living[desc], [living[layout] for layout in (la, lb, lc, ld)]
    _check(handle, operation, *layouts)
    *alignments, needed = _at(algo, np.int64, 5).tolist()
    if size < needed or (needed and not workspace):
        raise RefusedError(f"the algorithm needs a workspace of {needed} bytes")
    scale, tf32 = _DTYPES[operation.scale], operation.compute == _TF32
    if (_at(alpha, scale, 1)[0], _at(beta, scale, 1)[0]) != (1, 0):
        raise RefusedError("only alpha = 1 and beta = 0 are emulated")
    left, right, _, out = map(_stack, (a, b, c, d), layouts, alignments)
    left, right = left.mT if operation.TRANSA else left, right.mT if operation.TRANSB else right
    bias = None
    if operation.EPILOGUE == Epilogue.BIAS:
        if operation.BIAS_POINTER % alignments[3]:
            raise RefusedError("the bias is not aligned")
        bias = _at(operation.BIAS_POINTER, out.dtype, out.shape[1])[:, None]

    @np.errstate(all="ignore")
    def work():
        if needed:
            _at(workspace, np.uint8, needed).fill(0xEE)
        x, y = (operand.astype(scale, order="K") for operand in (left, right))
        sums = _as_tf32(x) @ _as_tf32(y) if tf32 else x @ y
        out[...] = sums if bias is None else sums + bias.astype(scale)

    machine.stream_at(stream).submit(work, "launches")
