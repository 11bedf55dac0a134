"""The LLVM rendering of a line kernel: whole vectors, then one under a mask for the line's end."""

from typing import Any

from llvmlite import ir

from dualopt.kernels.cpu.instructions import I32, I64, POINTER
from dualopt.kernels.cpu.render import Function, without_half_ops
from dualopt.kernels.cpu.target import Target
from dualopt.kernels.ir import FOLDS, Level, Node, Sweep, fold_identity
from dualopt.kernels.lines import PARTIALS, LineKernel


def render_lines(kernel: LineKernel, target: Target) -> str:
    """Return the kernel as a module of LLVM IR."""
    return str(_LineFunction(without_half_ops(kernel, target), target).module)


class _LineFunction(Function):
    kernel: LineKernel

    def address(self, load: Node, position: Any) -> Any:
        base = self.b.inttoptr(self.words[load.attr], POINTER)
        return self.b.advance(base, self.scalars[load.args[0]], load.dtype)

    def scalar(self, n: Node, position: Any) -> Any:
        if n.op == "line":
            return position
        if n.op == "at":
            return self.b.read(self.address(n, position), n.dtype)
        if n.op in FOLDS:
            return self.b.fold_lanes(n, self.b.load(self.partials[n]))
        return super().scalar(n, position)

    def emit_block(self, block: Any) -> None:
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
        self.mask = None
        with b.loop(I64(0), whole, self.lanes, name="at") as at:
            self.emit_vector(sweep, at)
        with b.if_then(b.icmp_signed("<", whole, length)):
            left = b.splat(b.trunc(b.sub(length, whole), I32), self.lanes)
            self.mask = b.icmp_signed("<", self.lane_numbers(I32), left)
            self.emit_vector(sweep, whole)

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
            b.write(self.vector(s.value), self.items(s.target), s.target.dtype, self.mask)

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

    def element(self, n: Node) -> Any:
        if n.op == "at":
            return self.b.read(self.items(n), n.dtype, self.lanes, self.mask)
        return self.positions() if n.op == "index" else super().element(n)
