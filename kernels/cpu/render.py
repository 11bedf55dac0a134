"""The LLVM rendering of a kernel: `void kernel(i64* entry, i64 first_block, i64 end_block)`.

Tensor-level scalars are computed first. Each block is swept in explicit vectors, once for each
phase between its folds. A short block that ends inside a vector is copied to the stack and padded
with zeros, so one loop serves all blocks and no access leaves an array.
"""

from contextlib import nullcontext
from typing import Any, TypeVar

from llvmlite import ir

from dualopt.kernels.codecs import halves
from dualopt.kernels.cpu.instructions import I32, I64, POINTER, Builder, scalar_type
from dualopt.kernels.cpu.target import Target
from dualopt.kernels.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT8, UINT32, DType
from dualopt.kernels.ir.nodes import (
    BLOCK,
    EXTREMES,
    ROW_SIZE,
    Kernel,
    Level,
    Nibbles,
    Node,
    Sweep,
    fold_identity,
)
from dualopt.kernels.ir.trace import Value

_CACHE_LINE = 64
_BY_BITS = {"from_half": halves.from_half_by_bits, "to_half": halves.to_half_by_bits}


_Kernel = TypeVar("_Kernel", bound=Kernel)


def render(kernel: Kernel, target: Target) -> str:
    """Return the kernel as a module of LLVM IR."""
    return str(Function(without_half_ops(kernel, target), target).module)


def without_half_ops(kernel: _Kernel, target: Target) -> _Kernel:
    """Return the kernel with integer steps for the conversions that the processor lacks."""
    while not target.converts_halves and (found := [n for n in kernel.nodes if n.op in _BY_BITS]):
        first = found[0]
        kernel = kernel.substituted({first: _BY_BITS[first.op](Value(first.args[0])).node})
    return kernel


def _kept_terms(fold: Node) -> Node:
    """Return what is kept of a fold's terms. To widen them only when read saves half the stores."""
    terms = fold.args[0]
    widened = terms.op == "cast" and (terms.args[0].dtype, terms.dtype) == (FLOAT32, FLOAT64)
    return terms.args[0] if widened else terms


class Function:
    """The emitter of one kernel's function."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel = kernel
        self.lanes = self.native_lanes = target.lanes
        self.module = ir.Module(kernel.symbol)
        self.module.triple = target.triple
        signature = ir.FunctionType(ir.VoidType(), [POINTER, I64, I64])
        function = ir.Function(self.module, signature, kernel.symbol)
        function.attributes.add("nounwind")
        entry, first, end = function.args
        entry.name, first.name, end.name = "entry", "first_block", "end_block"
        self.b = b = Builder(function.append_basic_block("start"))
        b.branch(start := function.append_basic_block("start"))
        b.position_at_end(start)

        self.size = b.load(entry, "size", typ=I64)
        self.words = {
            slot: b.load(b.advance(entry, I64(at), INT64), kernel.label(slot), typ=I64)
            for at, slot in enumerate(kernel.slots, 1)
        }
        self.scalars: dict[Node, Any] = {}
        self.emit_scalars([n for n in kernel.nodes if n.level is Level.TENSOR], I64(0))
        if kernel.over_blocks:
            with b.loop(first, end, name="block") as block:
                self.emit_block(block)
        else:
            self.emit_scalar_stores(Level.TENSOR, I64(0))
        b.ret_void()

    def address(self, load: Node, position: Any) -> Any:
        base = self.b.inttoptr(self.words[load.attr], POINTER)
        return self.item(load, base, self.b.add(self.scalars[load.args[0]], position))

    def item(self, load: Node, array: Any, at: Any) -> Any:
        packed = isinstance(load.attr, Nibbles)
        return self.b.advance(array, self.b.lshr(at, I64(1)) if packed else at, load.dtype)

    def emit_scalars(self, nodes: list[Node], position: Any) -> None:
        for n in nodes:
            self.scalars[n] = self.scalar(n, position)
            if n is self.kernel.when:
                with self.b.if_then(self.b.not_(self.scalars[n])):
                    self.b.ret_void()

    def scalar(self, n: Node, position: Any) -> Any:
        match n.op:
            case "const":
                return scalar_type(n.dtype)(n.number.item())
            case "size":
                return self.size
            case "row":
                return self.row
            case "block":
                return position
            case "word":
                return self.words[n.attr]
            case "load":
                return self.b.read(self.address(n, position), n.dtype)
            case "serial_sum":
                return self.serial_sum(n)
            case "block_sum":
                return self.fold(n)
            case op if op in EXTREMES:
                return self.b.fold_lanes(n, self.b.load(self.partials[n]))
            case _:
                return self.b.operation(n, [self.scalars[arg] for arg in n.args])

    def serial_sum(self, n: Node) -> Any:
        b = self.b
        total = b.variable(scalar_type(n.dtype)(0.0))
        terms = b.inttoptr(self.words[n.attr], POINTER)
        with b.loop(I64(0), self.size, name="term") as at:
            b.store(b.fadd(b.load(total), b.read(b.advance(terms, at, n.dtype), n.dtype)), total)
        return b.load(total)

    def emit_scalar_stores(self, level: Level, position: Any) -> None:
        for store in self.kernel.stores:
            if store.target.level is level:
                address = self.address(store.target, position)
                self.b.write(self.scalars[store.value], address, store.target.dtype)

    def block_buffer(self, dtype: DType, name: str) -> Any:
        room = self.b.reserve(ir.ArrayType(ir.IntType(8 * dtype.itemsize), BLOCK), name)
        room.type = POINTER
        return room

    def locate(self, block: Any) -> Any:
        """Find a block's start, and return how many elements its tensor or row has from there."""
        b = self.b
        if not self.kernel.by_rows:
            self.start = b.mul(block, I64(BLOCK), "start")
            return b.sub(self.size, self.start)
        row_size = self.words[ROW_SIZE]
        per_row = b.udiv(b.add(row_size, I64(BLOCK - 1)), I64(BLOCK), "per_row")
        self.row = b.udiv(block, per_row, "row")
        column = b.mul(b.urem(block, per_row), I64(BLOCK), "column")
        self.start = b.add(b.mul(self.row, row_size), column, "start")
        return b.sub(row_size, column)

    def emit_block(self, block: Any) -> None:
        b, kernel = self.b, self.kernel
        if any(n.dtype.itemsize < 4 for n in kernel.writes):  # so that narrow items fill a register
            self.lanes = min(2 * self.lanes, 16)
        left = self.locate(block)
        self.count = b.select(b.icmp_signed("<", left, I64(BLOCK)), left, I64(BLOCK), "count")
        self.emit_scalars(kernel.sweeps[0].blocks, block)  # the offsets are among them
        for n in kernel.upcoming:
            with b.loop(I64(0), self.count, _CACHE_LINE // n.dtype.itemsize, name="ahead") as at:
                self.prefetch(self.address(n, b.add(self.start, at)))
        with nullcontext() if kernel.only is None else b.if_then(self.scalars[kernel.only]):
            self.emit_elements(block)

    def emit_elements(self, block: Any) -> None:
        b, kernel = self.b, self.kernel
        short = b.icmp_signed("!=", b.and_(self.count, I64(self.lanes - 1)), I64(0), "short")
        arrays = {n: self.address(n, self.start) for n in (*kernel.reads, *kernel.writes)}
        tails = {n: self.block_buffer(n.dtype, "tail") for n in arrays}
        self.streams = {n: b.select(short, tails[n], arrays[n]) for n in arrays}
        self.kept = {
            n: self.block_buffer(n.dtype, "kept") for n in kernel.kept if n.op not in EXTREMES
        }
        self.partials: dict[Node, Any] = {}

        with b.if_then(short, likely=False):
            for n in kernel.reads:
                length = I64(BLOCK * n.dtype.itemsize)
                self.call_memory("memset.p0.i64", tails[n], ir.IntType(8)(0), length)
                self.copy_tail(tails[n], arrays[n], n)
        for sweep in kernel.sweeps:
            self.emit_scalars([n for n in sweep.blocks if n not in self.scalars], block)
            if sweep.has_work:
                self.emit_sweep(sweep)
        self.emit_scalar_stores(Level.BLOCK, block)
        with b.if_then(short, likely=False):
            for n in kernel.writes:
                if isinstance(n.attr, Nibbles):
                    b.clear_nibble(self.item(n, tails[n], self.count), self.count)
                self.copy_tail(arrays[n], tails[n], n)

    def call_memory(self, name: str, *args: Any) -> None:
        self.b.call_named(f"llvm.{name}", ir.VoidType(), *args, ir.IntType(1)(0))

    def copy_tail(self, to: Any, source: Any, n: Node) -> None:
        length = self.b.mul(self.count, I64(n.dtype.itemsize))
        if isinstance(n.attr, Nibbles):
            length = self.b.lshr(self.b.add(length, I64(1)), I64(1))
        self.call_memory("memcpy.p0.p0.i64", to, source, length)

    def emit_sweep(self, sweep: Sweep) -> None:
        b = self.b
        extremes = [n for n in sweep.folds if n.op in EXTREMES]
        for n in extremes:  # their order does not matter, so each stays in one register
            self.partials[n] = b.variable(b.splat(self.identity(n), self.native_lanes))
        shared = (arg for n in sweep.elements for arg in n.args if arg.level < Level.ELEMENT)
        self.splats = {
            n: b.splat(self.scalars[n], self.lanes)
            for n in dict.fromkeys(shared)
            if n in self.scalars
        }
        with b.loop(I64(0), self.count, self.lanes, name="at") as at:
            self.emit_vector(sweep, at)
            self.emit_extremes(extremes)
        for n in filter(self.kept.__contains__, sweep.folds):  # so that full blocks need no masks
            dtype = _kept_terms(n).dtype
            with b.loop(self.count, I64(BLOCK), name="padding") as at:
                padding = scalar_type(dtype)(fold_identity(n).number.item())
                b.write(padding, b.advance(self.kept[n], at, dtype), dtype)

    def emit_vector(self, sweep: Sweep, at: Any) -> None:
        self.at, self.vectors = at, dict(self.splats)
        for n in sweep.elements:
            self.vectors[n] = self.element(n)
            if n in self.kept:
                self.write_vector(self.vectors[n], self.kept[n], n.dtype)
        for n in filter(self.kept.__contains__, sweep.folds):
            terms = _kept_terms(n)
            self.write_vector(self.vector(terms), self.kept[n], terms.dtype)
        for s in sweep.stores:
            value, packed = self.vector(s.value), isinstance(s.target.attr, Nibbles)
            place = self.item(s.target, self.streams[s.target], at)
            self.b.write(self.b.pack_nibbles(value) if packed else value, place, s.target.dtype)

    def identity(self, fold: Node) -> Any:
        return scalar_type(fold.dtype)(fold_identity(fold).number.item())

    def emit_extremes(self, folds: list[Node]) -> None:
        if not folds:
            return
        b, left = self.b, self.b.sub(self.count, self.at)
        terms = {n: b.variable(self.vector(n.args[0])) for n in folds}
        with b.if_then(b.icmp_signed("<", left, I64(self.lanes)), likely=False):
            count = b.splat(b.trunc(left, I32), self.lanes)
            inside = b.icmp_signed("<", self.lane_numbers(I32), count)
            for n, place in terms.items():
                b.store(
                    b.select(inside, b.load(place), b.splat(self.identity(n), self.lanes)), place
                )
        for n, place in terms.items():
            vector = b.load(place)
            if self.lanes > self.native_lanes:
                vector = b.combine(n, *b.halves(vector))
            b.store(b.combine(n, b.load(self.partials[n]), vector), self.partials[n])

    def lane_numbers(self, kind: Any) -> Any:
        return ir.VectorType(kind, self.lanes)(list(range(self.lanes)))

    def read_vector(self, array: Any, at: Any, dtype: DType) -> Any:
        return self.b.read(self.b.advance(array, at, dtype), dtype, self.lanes)

    def write_vector(self, value: Any, array: Any, dtype: DType) -> None:
        self.b.write(value, self.b.advance(array, self.at, dtype), dtype)

    def vector(self, n: Node) -> Any:
        if n not in self.vectors:
            if n.level is Level.ELEMENT:
                self.vectors[n] = self.read_vector(self.kept[n], self.at, n.dtype)
            else:
                self.vectors[n] = self.b.splat(self.scalars[n], self.lanes)
        return self.vectors[n]

    def prefetch(self, address: Any) -> None:
        """Ask for the cache line at an address, which cannot fault."""
        self.b.call_named("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))

    def element(self, n: Node) -> Any:
        b = self.b
        if n.op == "load":
            if not self.kernel.upcoming:  # the processor's own prefetcher lags with many streams
                self.prefetch(b.advance(self.streams[n], b.add(self.at, I64(BLOCK)), n.dtype))
            if isinstance(n.attr, Nibbles):
                place = self.item(n, self.streams[n], self.at)
                return b.unpack_nibbles(b.read(place, n.dtype, self.lanes // 2))
            return self.read_vector(self.streams[n], self.at, n.dtype)
        if n.op == "index":
            return b.add(b.splat(b.add(self.start, self.at), self.lanes), self.lane_numbers(I64))
        value = b.operation(n, [self.vector(arg) for arg in n.args])
        is_code = n.op == "cast" and n.args[0].dtype == UINT8 and n.dtype in (INT32, UINT32)
        return b.opaque(value) if is_code else value  # to compare bytes would cost more shuffles

    def fold(self, n: Node) -> Any:
        dtype = _kept_terms(n).dtype

        def every(stride: int, start: int) -> Any:
            if stride == BLOCK:
                terms = self.read_vector(self.kept[n], I64(start), dtype)
                return terms if dtype == n.dtype else self.b.convert(terms, dtype, n.dtype)
            return self.b.combine(n, every(2 * stride, start), every(2 * stride, start + stride))

        return self.b.fold_lanes(n, every(self.lanes, 0))
