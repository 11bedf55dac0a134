"""The LLVM rendering of a line kernel: whole vectors, then one under a mask for the line's end."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from dualopt.kernels.cpu.instructions import I32, I64, POINTER
from dualopt.kernels.cpu.render import Function, without_half_ops
from dualopt.kernels.cpu.target import Target
from dualopt.kernels.ir.lines import PARTIALS, LineKernel
from dualopt.kernels.ir.nodes import FOLDS, Level, Node, Sweep, fold_identity

_LONG = 24  # ops


def render_lines(kernel: LineKernel, target: Target, compact: bool = False) -> str:
    """Return the kernel as a module of LLVM IR.

    If `compact`, a long sweep is not emitted again for the line's end. That compiles in about half
    the time, and runs up to a quarter slower.
    """
    return str(_LineFunction(without_half_ops(kernel, target), target, compact).module)


class _LineFunction(Function):
    kernel: LineKernel

    def __init__(self, kernel: LineKernel, target: Target, compact: bool) -> None:
        self.compact = compact
        super().__init__(kernel, target)

    def address(self, load: Node, position: Any) -> Any:
        base = self.b.inttoptr(self.words[load.attr], POINTER)
        return self.b.advance(base, self.scalars[load.args[0]], load.dtype)

    def scalar(self, n: Node, position: Any) -> Any:
        if n.op == "line":
            return position
        if n.op == "row":
            return self.row
        if n.op == "at":
            return self.b.read(self.address(n, position), n.dtype)
        if n.op in FOLDS:
            return self.b.fold_lanes(n, self.b.load(self.partials[n]))
        return super().scalar(n, position)

    def emit_block(self, block: Any) -> None:
        self.emit_scalars(list(self.kernel.leading), block)
        if self.kernel.bundle is None:
            self.emit_line(block)
            return
        with self.b.loop(I64(0), self.scalars[self.kernel.bundle[1]], name="row") as self.row:
            self.emit_line(block)

    def emit_line(self, block: Any) -> None:
        self.partials: dict[Node, Any] = {}
        native = self.lanes
        for sweep in self.kernel.sweeps:
            self.emit_scalars(sweep.blocks, block)
            self.lanes = PARTIALS if sweep.folds else native
            if sweep.has_work:
                self.emit_sweep(sweep)
        self.emit_scalar_stores(Level.BLOCK, block)

    def emit_sweep(self, sweep: Sweep) -> None:
        b, length = self.b, self.scalars[self.kernel.length]
        for n in sweep.folds:
            self.partials[n] = b.variable(b.splat(self.scalar(fold_identity(n), None), self.lanes))
        whole = b.and_(length, I64(-self.lanes))
        self.mask = self.is_whole = None
        if self.compact and len(sweep.elements) > _LONG:
            with b.loop(I64(0), length, self.lanes, name="at") as at:
                self.is_whole, self.mask = b.icmp_signed("<", at, whole), self.inside(at, length)
                self.emit_vector(sweep, at)
            return
        with b.loop(I64(0), whole, self.lanes, name="at") as at:
            self.emit_vector(sweep, at)
        with b.if_then(b.icmp_signed("<", whole, length)):
            self.mask = self.inside(whole, length)
            self.emit_vector(sweep, whole)

    def inside(self, at: Any, length: Any) -> Any:
        b = self.b
        left = b.call_named("llvm.smin.i64", I64, b.sub(length, at), I64(self.lanes))
        return b.icmp_signed("<", self.lane_numbers(I32), b.splat(b.trunc(left, I32), self.lanes))

    def access(self, emit: Callable[[Any], Any]) -> Any:
        """Emit a load or a store, given its mask. Masks are slow, so a whole vector has none."""
        if self.is_whole is None:
            return emit(self.mask)
        results = []
        with self.b.if_else(self.is_whole, likely=True) as branches:
            for branch, mask in zip(branches, (None, self.mask), strict=True):
                with branch:
                    results.append((emit(mask), self.b.block))
        if results[0][0] is None:
            return None
        value = self.b.phi(results[0][0].type)
        for result in results:
            value.add_incoming(*result)
        return value

    def emit_vector(self, sweep: Sweep, at: Any) -> None:
        b = self.b
        self.at, self.vectors = at, dict[Node, Any]()
        for n in sweep.elements:
            self.vectors[n] = self.element(n)
        for n in sweep.folds:
            old = b.load(self.partials[n])
            new = b.combine(n, old, self.vector(n.args[0]))
            b.store(new if self.mask is None else b.select(self.mask, new, old), self.partials[n])
        for s in sweep.stores:
            self.access(
                partial(b.write, self.vector(s.value), self.items(s.target), s.target.dtype)
            )

    def positions(self) -> Any:
        return self.b.add(self.b.splat(self.at, self.lanes), self.lane_numbers(I64))

    def items(self, n: Node) -> Any:
        """Emit the address of a vector's items or, if they lie apart, a vector of addresses."""
        b, start = self.b, self.address(n, None)
        if len(n.args) == 1:
            return b.advance(start, self.at, n.dtype)
        step = b.splat(b.mul(self.scalars[n.args[1]], I64(n.dtype.itemsize)), self.lanes)
        first = b.splat(b.ptrtoint(start, I64), self.lanes)
        addresses = b.add(first, b.mul(self.positions(), step))
        return b.inttoptr(addresses, ir.VectorType(POINTER, self.lanes))

    def gathered(self, n: Node) -> Any:
        """Emit a vector of addresses, from each element's offset."""
        b = self.b
        distances = b.mul(self.vector(n.args[0]), b.splat(I64(n.dtype.itemsize), self.lanes))
        addresses = b.add(b.splat(self.words[n.attr], self.lanes), distances)
        return b.inttoptr(addresses, ir.VectorType(POINTER, self.lanes))

    def element(self, n: Node) -> Any:
        if n.op == "gather":
            return self.access(partial(self.b.read, self.gathered(n), n.dtype, self.lanes))
        if n.op == "at":
            return self.access(partial(self.b.read, self.items(n), n.dtype, self.lanes))
        return self.positions() if n.op == "index" else super().element(n)
