"""Tiles by OpenBLAS, on one thread each: the library, and the function that calls it.

It is the copy in the `scipy-openblas32` wheel, so NumPy's own keeps its threads.
"""

import ctypes
import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from llvmlite import ir

from dualopt.kernels.cpu.compiler import address_of
from dualopt.kernels.cpu.instructions import I32, I64, scalar_type
from dualopt.kernels.cpu.target import Target, in_llvm
from dualopt.kernels.cpu.tiles import TileFunction
from dualopt.kernels.dtypes import FLOAT32, DType
from dualopt.kernels.interrupts import uninterrupted

_ROW_MAJOR, _AS_IS, _TRANSPOSED = I32(101), I32(111), I32(112)
_THREADS = "OPENBLAS_NUM_THREADS"


@cache
def library() -> ctypes.CDLL:
    """Return the library, loading it on first use."""
    # Importing the package would make its symbols global, and SciPy's BLAS has the same names.
    spec = find_spec("scipy_openblas32")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("matrix products on the CPU need `pip install scipy-openblas32`")
    files = Path(spec.origin).with_name("lib").glob("libscipy_openblas*")
    path = next(file for file in files if file.suffix in (".so", ".dylib", ".dll"))
    with uninterrupted(), in_llvm:  # `fork` waits for that lock
        before = os.environ.get(_THREADS)
        os.environ[_THREADS] = "1"  # or it starts a pool of its own as it is loaded
        try:
            return ctypes.CDLL(str(path))
        finally:
            if before is None:
                del os.environ[_THREADS]
            else:
                os.environ[_THREADS] = before


@cache
def functions(dtype: DType) -> tuple[int, ...]:
    """Return the addresses that `tiles.WORDS` lists, loading the library on first use."""
    letter = "s" if dtype == FLOAT32 else "d"
    products = f"cblas_{letter}gemm", f"cblas_{letter}gemv"
    names = *products, "openblas_get_num_threads", "openblas_set_num_threads"
    found = (getattr(library(), f"scipy_{name}") for name in names)
    return tuple(map(address_of, found))


class BlasProduct(TileFunction):
    """The emitter. An operand's rows are dense if its `across` is one item, or else its columns."""

    def __init__(self, target: Target, dtype: DType) -> None:
        self.lanes, self.dtype = target.lanes, dtype
        self.one, self.zero = scalar_type(dtype)(1.0), scalar_type(dtype)(0.0)
        super().__init__()

    def call(self, name: str, *args: Any, result: Any = None) -> Any:
        kind = ir.FunctionType(result or ir.VoidType(), [arg.type for arg in args])
        return self.b.call(self.b.inttoptr(self.word[name], kind.as_pointer()), args)

    def in_items(self, stride: Any) -> Any:
        return self.b.trunc(self.b.udiv(stride, I64(self.dtype.itemsize)), I32)

    def layout(self, name: str) -> tuple[Any, Any]:
        """Emit whether a matrix's rows are dense, and its leading dimension."""
        down, across = self.word[f"{name}_down"], self.word[f"{name}_across"]
        by_rows = self.b.icmp_signed("==", across, I64(self.dtype.itemsize))
        return by_rows, self.in_items(self.b.select(by_rows, down, across))

    def emit_tile(self) -> None:
        b, word = self.b, self.word
        # threadpoolctl sets the threads of every OpenBLAS that it finds in the process.
        with b.if_then(b.icmp_signed("!=", self.call("get_threads", result=I32), I32(1))):
            self.call("set_threads", I32(1))
        m, k, n = (b.trunc(word[size], I32) for size in "mkn")
        (x_by_rows, ldx), (y_by_rows, ldy) = self.layout("x"), self.layout("y")
        x, y, ldo = (self.item("x"), ldx), (self.item("y"), ldy), self.in_items(word["out_down"])
        is_row, is_column = (b.icmp_signed("==", size, I32(1)) for size in (m, n))
        with b.if_else(b.or_(is_row, is_column)) as (vector, matrix):
            with matrix:
                flags = (b.select(dense, _AS_IS, _TRANSPOSED) for dense in (x_by_rows, y_by_rows))
                result = self.zero, self.item("out"), ldo
                self.call("gemm", _ROW_MAJOR, *flags, m, n, k, self.one, *x, *y, *result)
            with vector, b.if_else(is_row) as (row, column):
                with row:
                    self.emit_gemv(y, b.not_(y_by_rows), n, "x", "x_across", I32(1))
                with column:
                    self.emit_gemv(x, x_by_rows, m, "y", "y_down", ldo)
        with b.if_then(b.icmp_signed("!=", word["bias"], I64(0))):
            self.emit_bias()

    def emit_gemv(
        self, matrix: tuple[Any, Any], by_terms: Any, size: Any, vector: str, step: str, gap: Any
    ) -> None:
        """Emit a product with a vector, which spares the packing of the matrix."""
        b, k = self.b, self.b.trunc(self.word["k"], I32)
        shape = b.select(by_terms, size, k), b.select(by_terms, k, size)
        given = self.item(vector), self.in_items(self.word[step])
        flag, result = b.select(by_terms, _AS_IS, _TRANSPOSED), (self.zero, self.item("out"), gap)
        self.call("gemv", _ROW_MAJOR, flag, *shape, self.one, *matrix, *given, *result)

    def emit_bias(self) -> None:
        b, word = self.b, self.word
        whole = b.and_(word["n"], I64(-self.lanes))
        with b.loop(I64(0), word["m"], name="row") as row:
            for first, end, lanes in ((I64(0), whole, self.lanes), (whole, word["n"], 0)):
                with b.loop(first, end, lanes or 1, name="column") as column:
                    across = column, word["itemsize"]
                    place = self.item("out", (row, word["out_down"]), across)
                    terms = (
                        b.read(at, self.dtype, lanes) for at in (place, self.item("bias", across))
                    )
                    b.write(b.fadd(*terms), place, self.dtype)
