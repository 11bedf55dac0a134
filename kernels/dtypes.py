"""The element types of arrays and of the scalar IR, as NumPy dtypes."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = str | type | DType

BOOL: DType = np.dtype(np.bool_)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
INTEGERS = frozenset({UINT8, INT8, INT16, INT32, INT64})
TENSOR_DTYPES = FLOATS | INTEGERS | {BOOL}

_BY_NAME = {dtype.name: dtype for dtype in TENSOR_DTYPES}
_KNOWN: dict[object, DType] = {key: d for name, d in _BY_NAME.items() for key in (name, d)}


def as_dtype(dtype: DTypeLike) -> DType:
    """Return the tensor dtype that a name, a NumPy type or a dtype stands for."""
    try:
        return _KNOWN[dtype] if dtype in _KNOWN else _BY_NAME[np.dtype(dtype).name]
    except (KeyError, TypeError):
        raise TypeError(
            f"dtype must be one of {', '.join(sorted(_BY_NAME))}, got {dtype!r}"
        ) from None


def compute_dtype(dtype: DType) -> DType:
    """Return the type in which arithmetic on `dtype` is done: float32 for half precision."""
    return FLOAT32 if dtype in HALVES else dtype
