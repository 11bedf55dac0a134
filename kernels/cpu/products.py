"""Small float32 matrix products on AVX2, where OpenBLAS spends as long on setting up as on sums.

Each element is one chain of fused multiply-adds, first term to last, whatever the layouts are.
With AVX-512 OpenBLAS has small kernels of its own.
"""

import ctypes
import struct
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from llvmlite import ir

from dualopt.kernels.calls import Call, holding
from dualopt.kernels.cpu.compiler import compile_rendered
from dualopt.kernels.cpu.fingerprints import layer_fingerprint
from dualopt.kernels.cpu.instructions import I32, I64, POINTER, Builder
from dualopt.kernels.cpu.target import Target
from dualopt.kernels.dtypes import FLOAT32, INT64, UINT8
from dualopt.kernels.launch import Array

_LANES, _ROWS, _VECTORS = 8, 4, 2
_WIDTH = _LANES * _VECTORS
_MOST_TERMS = 512
_WORK = range(1 << 15, 1 << 20)  # multiply-adds; below it is not worth compiling, above BLAS wins
_WORDS = ("out", "x", "y", "bias", "m", "k", "n", "x_down", "x_across", "y_down", "y_across")
_RENDERER = layer_fingerprint()
_pack = struct.Struct(f"{len(_WORDS)}q").pack
_VECTOR = ir.VectorType(ir.FloatType(), _LANES)


class _Product:
    """The emitter. A panel of columns of `y` is packed, and tiles of rows of `x` run down it."""

    def __init__(self) -> None:
        self.module = ir.Module("product")
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [POINTER]), "product")
        self.b = b = Builder(function.append_basic_block("entry"))
        b.branch(start := function.append_basic_block("start"))
        b.position_at_end(start)
        self.word = {
            name: b.load(b.advance(function.args[0], I64(at), INT64), name, typ=I64)
            for at, name in enumerate(_WORDS)
        }
        self.panel = b.reserve(ir.ArrayType(ir.FloatType(), _MOST_TERMS * _WIDTH), "panel")
        self.panel.type = POINTER
        with b.loop(I64(0), self.word["n"], _WIDTH, name="column") as column:
            self.column, left = column, b.splat(b.trunc(b.sub(self.word["n"], column), I32), _LANES)
            lanes = (range(at, at + _LANES) for at in range(0, _WIDTH, _LANES))
            self.masks = [b.icmp_signed("<", left.type(list(some)), left) for some in lanes]
            self.emit_panel()
            with b.loop(I64(0), self.word["m"], _ROWS, name="row") as row:
                self.emit_tile(row)
        b.ret_void()

    def item(self, array: str, *offsets: tuple[Any, Any]) -> Any:
        """Emit an address: a sum of positions times strides in bytes."""
        pointer = self.b.inttoptr(self.word[array], POINTER)
        for position, stride in offsets:
            pointer = self.b.advance(pointer, self.b.mul(position, stride), UINT8)
        return pointer

    def clamped(self, first: Any, count: int, size: str) -> list[Any]:
        """Emit positions. Beyond the end they repeat the last, so no access leaves an array."""
        b, last = self.b, self.b.sub(self.word[size], I64(1))
        positions = (b.add(first, I64(at)) for at in range(count))
        return [b.select(b.icmp_signed("<", at, last), at, last) for at in positions]

    def in_panel(self, term: Any, at: int) -> Any:
        return self.b.advance(
            self.panel, self.b.add(self.b.mul(term, I64(_WIDTH)), I64(at)), FLOAT32
        )

    def columns(self, start: Any) -> list[tuple[Any, Any]]:
        """Emit the address and the mask of each vector of the panel's columns, in a dense row."""
        firsts = (self.b.add(self.column, I64(at)) for at in range(0, _WIDTH, _LANES))
        return [
            (self.b.advance(start, at, FLOAT32), m)
            for at, m in zip(firsts, self.masks, strict=True)
        ]

    def emit_panel(self) -> None:
        b, down, across = self.b, self.word["y_down"], self.word["y_across"]
        with b.if_else(b.icmp_signed("==", across, I64(4))) as (dense, strided):
            with dense, b.loop(I64(0), self.word["k"], name="term") as term:
                for at, (address, mask) in enumerate(self.columns(self.item("y", (term, down)))):
                    b.write(
                        b.read(address, FLOAT32, _LANES, mask),
                        self.in_panel(term, at * _LANES),
                        FLOAT32,
                    )
            with strided:
                columns = self.clamped(self.column, _WIDTH, "n")
                with b.loop(I64(0), self.word["k"], name="term") as term:
                    for at, column in enumerate(columns):
                        value = b.read(self.item("y", (column, across), (term, down)), FLOAT32)
                        b.write(value, self.in_panel(term, at), FLOAT32)

    def emit_tile(self, first: Any) -> None:
        b, word, rows = self.b, self.word, self.clamped(first, _ROWS, "m")
        sums = [[b.variable(_VECTOR(None)) for _ in range(_VECTORS)] for _ in rows]
        with b.loop(I64(0), word["k"], name="term") as term:
            right = [
                b.read(self.in_panel(term, at), FLOAT32, _LANES) for at in range(0, _WIDTH, _LANES)
            ]
            for row, totals in zip(rows, sums, strict=True):
                place = self.item("x", (row, word["x_down"]), (term, word["x_across"]))
                left = b.splat(b.read(place, FLOAT32), _LANES)
                for vector, total in zip(right, totals, strict=True):
                    b.store(
                        b.call_named("llvm.fma.v8f32", _VECTOR, left, vector, b.load(total)), total
                    )
        with b.if_then(b.icmp_signed("!=", word["bias"], I64(0))):
            for at, (address, mask) in enumerate(self.columns(self.item("bias"))):
                bias = b.read(address, FLOAT32, _LANES, mask)
                for totals in sums:
                    b.store(b.fadd(b.load(totals[at]), bias), totals[at])
        with b.if_else(b.extract_element(self.masks[-1], I32(_LANES - 1))) as branches:
            for branch, masked in zip(
                branches, (False, True), strict=True
            ):  # a masked store is slow
                with branch:
                    for row, totals in zip(rows, sums, strict=True):
                        start = self.item("out", (row, b.mul(word["n"], I64(4))))
                        for (address, mask), total in zip(self.columns(start), totals, strict=True):
                            b.write(b.load(total), address, FLOAT32, mask if masked else None)


@cache
def _compiled(target: Target) -> Callable[[bytes], None] | None:
    if target.lanes != _LANES or not {"+avx2", "+fma"} <= target.features:
        return None
    code = compile_rendered(_RENDERER, lambda: str(_Product().module), "product", target)
    return code.function(ctypes.CFUNCTYPE(None, ctypes.c_char_p))


def bind_small(
    target: Target,
    starts_of: Callable[[list[Array]], list[int]],
    out: Array,
    x: Array,
    y: Array,
    bias: Array | None,
) -> Call | None:
    """Return the call that fills `out` with `x @ y + bias`, if these are matrices that it suits."""
    (m, k), (terms, n) = x.shape, y.shape
    if not (m * k * n in _WORK and m >= _ROWS and n >= _LANES and k == terms <= _MOST_TERMS):
        return None
    added = out if bias is None else bias
    fits = out.shape == (m, n) and added.shape[-1] == n and out.flags.c_contiguous
    if not (fits and out.dtype == x.dtype == y.dtype == added.dtype == FLOAT32):
        return None
    if (native := _compiled(target)) is None:
        return None
    starts = starts_of([out, x, y, added])
    words = (*starts[:3], 0 if bias is None else starts[3], m, k, n, *x.strides, *y.strides)
    return holding(partial(native, _pack(*words)), (out, x, y, added))
