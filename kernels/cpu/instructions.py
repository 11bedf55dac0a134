"""LLVM instructions for each op of the scalar IR, on scalars and on vectors alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from dualopt.kernels.dtypes import BOOL, FLOAT32, FLOAT64, DType
from dualopt.kernels.ir.nodes import Node

I32, I64, POINTER = ir.IntType(32), ir.IntType(64), ir.PointerType()

_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_ON_FLOATS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_ON_UNSIGNED = {
    **{op: op for op in ("add", "sub", "mul", "xor", "shl")},
    "div": "udiv",
    "rem": "urem",
    "and": "and_",
    "or": "or_",
    "shr": "lshr",
}
_ON_SIGNED = _ON_UNSIGNED | {"div": "sdiv", "rem": "srem"}


def scalar_type(dtype: DType) -> Any:
    """Return the LLVM type of a value."""
    if dtype.kind == "f":
        return {FLOAT32: ir.FloatType(), FLOAT64: ir.DoubleType()}[dtype]
    return ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)


def _shaped_like(value: Any, scalar: Any) -> Any:
    vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(scalar, value.type.count) if vector else scalar


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """An instruction builder that knows the scalar IR's ops, arrays and counted loops."""

    def operation(self, n: Node, args: list[Any]) -> Any:
        """Emit an op that only computes."""
        source = n.args[0].dtype
        result = _shaped_like(args[0], scalar_type(n.dtype))
        match n.op:
            case "select":
                return self.select(*args)
            case "cast":
                return self.convert(args[0], source, n.dtype)
            case "bitcast":
                return self.bitcast(args[0], result)
            case "abs" | "sqrt":
                return self.intrinsic("fabs" if n.op == "abs" else "sqrt", args[0], n.dtype)
            case "from_half":
                half = self.bitcast(args[0], _shaped_like(args[0], ir.HalfType()))
                return self.fpext(half, result)
            case "to_half":
                half = self.fptrunc(args[0], _shaped_like(args[0], ir.HalfType()))
                return self.bitcast(half, result)
            case "powi":
                return self.power(*args)
            case op if op in _COMPARISONS:
                return self.compare(op, source, *args)
            case op:
                methods = {"f": _ON_FLOATS, "i": _ON_SIGNED}.get(source.kind, _ON_UNSIGNED)
                return getattr(self, methods[op])(*args)

    def compare(self, op: str, dtype: DType, a: Any, b: Any) -> Any:
        """Emit a comparison. Only `ne` holds for NaN."""
        if dtype.kind == "f":
            emit = self.fcmp_unordered if op == "ne" else self.fcmp_ordered
        else:
            emit = self.icmp_signed if dtype.kind == "i" else self.icmp_unsigned
        return emit(_COMPARISONS[op], a, b)

    def combine(self, fold: Node, a: Any, b: Any) -> Any:
        """Emit one step of a block's fold."""
        if fold.op == "block_sum":
            return self.fadd(a, b) if fold.dtype.kind == "f" else self.add(a, b)
        smaller = self.compare("lt", fold.dtype, a, b)
        return self.select(smaller, *((a, b) if fold.op == "block_min" else (b, a)))

    def fold_lanes(self, fold: Node, vector: Any) -> Any:
        """Emit the folding of a vector in halves, down to a scalar."""
        while vector.type.count > 1:
            vector = self.combine(fold, *self.halves(vector))
        return self.extract_element(vector, I32(0))

    def convert(self, value: Any, source: DType, dtype: DType) -> Any:
        """Emit the conversion of a number to another type."""
        if dtype == BOOL:
            return self.compare("ne", source, value, ir.Constant(value.type, None))
        wider = dtype.itemsize > source.itemsize or source == BOOL
        if source.kind == dtype.kind == "f":
            emit = self.fpext if wider else self.fptrunc
        elif source.kind == "f":
            emit = self.fptosi if dtype.kind == "i" else self.fptoui
        elif dtype.kind == "f":
            emit = self.sitofp if source.kind == "i" else self.uitofp
        elif wider:
            emit = self.sext if source.kind == "i" else self.zext
        else:
            emit = self.trunc if dtype.itemsize < source.itemsize else self.bitcast
        return emit(value, _shaped_like(value, scalar_type(dtype)))

    def intrinsic(self, name: str, value: Any, dtype: DType) -> Any:
        """Emit a call of one of LLVM's functions of one float."""
        lanes = f"v{value.type.count}" if isinstance(value.type, ir.VectorType) else ""
        return self.call_named(f"llvm.{name}.{lanes}f{8 * dtype.itemsize}", value.type, value)

    def opaque(self, words: Any) -> Any:
        """Emit 32-bit integers as they are, in a way that the optimizer cannot see through."""
        floats = self.bitcast(words, _shaped_like(words, ir.FloatType()))
        return self.bitcast(self.intrinsic("arithmetic.fence", floats, FLOAT32), words.type)

    def call_named(self, name: str, result: Any, *args: Any) -> Any:
        """Emit a call, declaring the function on first use."""
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [arg.type for arg in args]), name)
        return self.call(self.module.globals[name], args)

    def power(self, base: Any, count: Any) -> Any:
        """Emit square-and-multiply."""
        result, square = self.variable(base.type(1.0)), self.variable(base)
        zeros = self.call_named("llvm.ctlz.i64", I64, count, ir.IntType(1)(0))
        with self.loop(I64(0), self.sub(I64(64), zeros), name="bit") as bit:
            product, factor = self.load(result), self.load(square)
            is_set = self.trunc(self.lshr(count, bit), ir.IntType(1))
            self.store(self.select(is_set, self.fmul(product, factor), product), result)
            self.store(self.fmul(factor, factor), square)
        return self.load(result)

    def splat(self, value: Any, lanes: int) -> Any:
        """Emit a vector with a scalar in each lane."""
        vector = self.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, I32(0))
        return self.shuffle_vector(vector, vector, ir.VectorType(I32, lanes)(None))

    def halves(self, vector: Any) -> list[Any]:
        """Emit the lower and the upper half of a vector."""
        half = vector.type.count // 2
        masks = (ir.VectorType(I32, half)(list(range(at, at + half))) for at in (0, half))
        return [self.shuffle_vector(vector, vector, mask) for mask in masks]

    def unpack_nibbles(self, pairs: Any) -> Any:
        """Emit the vector of each byte's low half and then its high half."""
        count = pairs.type.count
        low = self.and_(pairs, pairs.type([15] * count))
        high = self.lshr(pairs, pairs.type([4] * count))
        order = [at + half for at in range(count) for half in (0, count)]
        return self.shuffle_vector(low, high, ir.VectorType(I32, 2 * count)(order))

    def pack_nibbles(self, codes: Any) -> Any:
        """Emit the inverse of `unpack_nibbles`, for bytes below 16."""
        count = codes.type.count // 2
        pairs = self.bitcast(codes, ir.VectorType(ir.IntType(16), count))  # little-endian
        joined = self.or_(pairs, self.lshr(pairs, pairs.type([4] * count)))
        return self.trunc(joined, ir.VectorType(ir.IntType(8), count))

    def clear_nibble(self, pointer: Any, count: Any) -> None:
        """Emit the clearing of a byte's high half, if a count of halves is odd."""
        byte = ir.IntType(8)
        with self.if_then(self.trunc(count, ir.IntType(1))):
            self.store(self.and_(self.load(pointer, typ=byte), byte(15)), pointer)

    def variable(self, initial: Any) -> Any:
        """Emit a local variable."""
        pointer = self.reserve(initial.type)
        self.store(initial, pointer)
        return pointer

    def reserve(self, kind: Any, name: str = "") -> Any:
        """Emit room on the stack, once for the whole call."""
        with self.goto_entry_block():
            pointer = self.alloca(kind, name=name)
        pointer.align = 64
        return pointer

    def advance(self, pointer: Any, items: Any, dtype: DType) -> Any:
        """Emit the address of an item of an array."""
        return self.gep(pointer, [items], source_etype=ir.IntType(8 * dtype.itemsize))

    def read(self, pointer: Any, dtype: DType, lanes: int = 0, mask: Any = None) -> Any:
        """Emit the load of a scalar, or of a vector of `lanes`. A boolean takes a byte.

        `pointer` may be a vector of addresses. Lanes outside a mask touch no memory.
        """
        item = ir.IntType(8) if dtype == BOOL else scalar_type(dtype)
        kind = ir.VectorType(item, lanes) if lanes else item
        if mask is None and not isinstance(pointer.type, ir.VectorType):
            value = self.load(pointer, typ=kind, align=1)
        else:
            name, *args = self.masked_access(("load", "gather"), pointer, dtype, lanes, mask)
            value = self.call_named(name, kind, *args, kind(None))
        return self.convert(value, dtype, BOOL) if dtype == BOOL else value

    def write(self, value: Any, pointer: Any, dtype: DType, mask: Any = None) -> None:
        """Emit the store of a scalar or of a vector, as `read` would find it."""
        if dtype == BOOL:
            value = self.zext(value, _shaped_like(value, ir.IntType(8)))
        if mask is None and not isinstance(pointer.type, ir.VectorType):
            self.store(value, pointer, align=1)
        else:
            lanes = value.type.count
            name, *args = self.masked_access(("store", "scatter"), pointer, dtype, lanes, mask)
            self.call_named(name, ir.VoidType(), value, *args)

    def masked_access(
        self, verbs: tuple[str, str], pointer: Any, dtype: DType, lanes: int, mask: Any
    ) -> tuple[Any, ...]:
        """Return the name of a masked intrinsic, then its address, alignment and mask."""
        apart = isinstance(pointer.type, ir.VectorType)
        vector = f"v{lanes}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
        name = f"llvm.masked.{verbs[apart]}.{vector}.{f'v{lanes}' if apart else ''}p0"
        everywhere = ir.VectorType(ir.IntType(1), lanes)([1] * lanes)
        return name, pointer, I32(1), everywhere if mask is None else mask

    @contextmanager
    def loop(self, start: Any, end: Any, step: int = 1, *, name: str) -> Iterator[Any]:
        """Emit `for name in range(start, end, step)` around what is emitted in the body."""
        before = self.block
        test, body, after = (self.append_basic_block(name + s) for s in (".test", ".body", ".end"))
        self.branch(test)
        self.position_at_end(test)
        counter = self.phi(I64, name)
        counter.add_incoming(start, before)
        self.cbranch(self.icmp_signed("<", counter, end), body, after)
        self.position_at_end(body)
        yield counter
        counter.add_incoming(self.add(counter, I64(step)), self.block)
        self.branch(test)
        self.position_at_end(after)
