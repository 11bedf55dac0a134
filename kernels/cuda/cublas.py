"""cuBLASLt: the descriptors and the algorithm for each form of product, and their launch."""

import ctypes
import importlib
import math
import threading
import weakref
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dualopt.kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from dualopt.kernels.locks import fork_safe

ALIGNMENT = 16
"""The bytes that each operand's address must be a multiple of. No algorithm asks for more."""

_MOST_WORKSPACE = 32 << 20
_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14}  # cudaDataType
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77  # cublasComputeType_t
_NOT_SUPPORTED = 15  # cublasStatus_t
_SCALES = {dtype: np.array([1, 0], dtype) for dtype in (FLOAT32, FLOAT64)}
"""Alpha and beta."""


class CublasUnavailableError(RuntimeError):
    """cuBLASLt or its bindings cannot be loaded."""


def load_cublaslt() -> Any:
    """Return nvmath's bindings, with the libraries behind them loaded."""
    try:
        bindings = importlib.import_module("nvmath.bindings.cublasLt")
        for library in ("cudart", "cublasLt"):
            importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(library)
    except (ImportError, RuntimeError) as error:
        raise CublasUnavailableError(
            f"cuBLASLt cannot be loaded ({error}): install dualopt's cuda13 or cuda12 extra"
        ) from error
    return bindings


class Matrices(NamedTuple):
    """How an operand lies: one matrix or a stack of them, without gaps."""

    rows: int
    columns: int
    by_columns: bool
    stacked: bool

    @property
    def leading(self) -> int:
        """The items from one dense row or column to the next."""
        return self.rows if self.by_columns else self.columns


class Form(NamedTuple):
    """All that chooses the algorithm of `x @ y + bias`. The result lies by rows."""

    dtype: DType
    batch: int
    x: Matrices
    y: Matrices
    biased: bool
    tf32: bool


def _put(setter: Any, descriptor: int, attribute: int, value: Any) -> None:
    setter(descriptor, attribute, ctypes.addressof(value), ctypes.sizeof(value))


class Matmul:
    """The descriptors of one form on the current GPU, which are destroyed with this object.

    cuBLAS is column-major, so it is asked for the transpose of the result: `y' @ x'`.
    """

    def __init__(self, lt: Any, handle: int, form: Form) -> None:
        self._lt, self._handle, self._form = lt, handle, form
        self._owned = ExitStack()
        weakref.finalize(self, self._owned.close).atexit = False
        self._lock = fork_safe(threading.Lock())
        scale = FLOAT64 if form.dtype == FLOAT64 else FLOAT32
        self._alpha = _SCALES[scale].ctypes.data
        self._beta = self._alpha + scale.itemsize
        self._operation = self._describe_operation(scale)
        out = Matrices(form.x.rows, form.y.columns, by_columns=False, stacked=True)
        operands = (form.y, form.x, out, out)
        a, b, result = map(self._describe_layout, operands[:3])
        self._layouts = (a, b, result, result)
        self._choice = lt.MatmulHeuristicResult(1)
        self.is_supported = self._choose(operands)
        """Whether the library has an algorithm for the form."""
        self.workspace_bytes = int(self._choice.workspace_size)

    def _describe_operation(self, scale: DType) -> int:
        lt, form = self._lt, self._form
        compute = _COMPUTE_64F if scale == FLOAT64 else _COMPUTE_TF32 if form.tf32 else _COMPUTE_32F
        operation: int = lt.matmul_desc_create(compute, _TYPES[scale])
        self._owned.callback(lt.matmul_desc_destroy, operation)
        put, names = partial(_put, lt.matmul_desc_set_attribute, operation), lt.MatmulDescAttribute
        put(names.TRANSA, ctypes.c_int32(form.y.by_columns))
        put(names.TRANSB, ctypes.c_int32(form.x.by_columns))
        if form.biased:
            put(names.EPILOGUE, ctypes.c_uint32(lt.Epilogue.BIAS))
        return operation

    def _describe_layout(self, matrices: Matrices) -> int:
        lt, form, leading = self._lt, self._form, matrices.leading
        size = matrices.rows * matrices.columns
        layout: int = lt.matrix_layout_create(_TYPES[form.dtype], leading, size // leading, leading)
        self._owned.callback(lt.matrix_layout_destroy, layout)
        if form.batch > 1:
            put = partial(_put, lt.matrix_layout_set_attribute, layout)
            put(lt.MatrixLayoutAttribute.BATCH_COUNT, ctypes.c_int32(form.batch))
            step = size if matrices.stacked else 0
            put(lt.MatrixLayoutAttribute.STRIDED_BATCH_OFFSET, ctypes.c_int64(step))
        return layout

    def _choose(self, operands: tuple[Matrices, ...]) -> bool:
        """Take the first algorithm that the heuristic offers. Timing would not repeat."""
        lt, names, found = self._lt, self._lt.MatmulPreferenceAttribute, ctypes.c_int32()
        preference = lt.matmul_preference_create()
        try:
            put = partial(_put, lt.matmul_preference_set_attribute, preference)
            put(names.MAX_WORKSPACE_BYTES, ctypes.c_uint64(_MOST_WORKSPACE))
            # The other schemes add partial sums in half precision.
            put(names.REDUCTION_SCHEME_MASK, ctypes.c_uint32(lt.ReductionScheme.COMPUTE_TYPE))
            for letter, matrices in zip("ABCD", operands, strict=True):
                aligned = math.gcd(ALIGNMENT, matrices.leading * self._form.dtype.itemsize)
                put(names[f"MIN_ALIGNMENT_{letter}_BYTES"], ctypes.c_uint32(aligned))
            results = (1, self._choice.ptr, ctypes.addressof(found))
            lt.matmul_algo_get_heuristic(
                self._handle, self._operation, *self._layouts, preference, *results
            )
        except lt.cuBLASLtError as error:
            if error.status != _NOT_SUPPORTED:
                raise
            return False
        finally:
            lt.matmul_preference_destroy(preference)
        return found.value > 0

    def launch(self, stream: int, out: int, x: int, y: int, bias: int, workspace: int) -> None:
        """Queue the product of the arrays at these addresses."""
        lt, (a, b, c, d) = self._lt, self._layouts
        operands = (self._alpha, y, a, x, b, self._beta, out, c, out, d)
        algorithm = self._choice.ptr  # the first member of the heuristic's result
        with self._lock:  # the bias's address is part of the descriptor, which threads share
            if self._form.biased:
                name = lt.MatmulDescAttribute.BIAS_POINTER
                _put(lt.matmul_desc_set_attribute, self._operation, name, ctypes.c_uint64(bias))
            memory = (workspace, self.workspace_bytes)
            lt.matmul(self._handle, self._operation, *operands, algorithm, *memory, stream)
