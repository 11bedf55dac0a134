"""The CUDA C++ rendering of a line kernel. A warp does a line, and the words are its arguments."""

from dualopt.kernels.cuda.expressions import literal, type_name
from dualopt.kernels.cuda.render import THREADS, Emitter
from dualopt.kernels.ir.lines import PARTIALS, LineKernel
from dualopt.kernels.ir.nodes import FOLDS, Level, Node, Sweep, fold_identity

LINES_PER_BLOCK = THREADS // PARTIALS


def render_lines(kernel: LineKernel) -> str:
    """Return the kernel as a source file that stands alone."""
    return _LineFunction(kernel).source()


class _LineFunction(Emitter):
    def __init__(self, kernel: LineKernel) -> None:
        super().__init__(kernel)
        self.partials = {n: f"partial{k}" for k, n in enumerate(kernel.nodes) if n.op in FOLDS}
        words = "".join(f", i64 {kernel.label(slot)}" for slot in kernel.slots)
        self.emit(f'extern "C" __global__ void __launch_bounds__({THREADS})')
        with self.nested(f"{kernel.symbol}(i64 lines{words})"):
            self.emit(f"const int lane = threadIdx.x % {PARTIALS};")
            self.emit(
                f"const i64 line = i64(blockIdx.x) * {LINES_PER_BLOCK} + threadIdx.x / {PARTIALS};"
            )
            self.emit("if (line >= lines) return;")
            for n in kernel.nodes:
                if n.level is Level.TENSOR:
                    self.define(n)
            for sweep in kernel.sweeps:
                for n in sweep.blocks:
                    self.define(n)
                if sweep.has_work:
                    self.emit_sweep(sweep, self.names[kernel.length])
            if any(store.target.level is Level.BLOCK for store in kernel.stores):
                with self.nested("if (lane == 0)"):
                    self.emit_scalar_stores(Level.BLOCK)

    def item(self, load: Node) -> str:
        position = " * ".join(["at", *(self.names[stride] for stride in load.args[1:])])
        return f"{self.array(load)}[{position if load.level is Level.ELEMENT else 0}]"

    def value(self, n: Node) -> str:
        match n.op:
            case "line":
                return "line"
            case "index":
                return "at"
            case "at":
                return self.item(n)
            case "gather":
                start = f"array_at<{type_name(n.dtype)}>({self.kernel.label(n.attr)}, 0)"
                return f"{start}[{self.names[n.args[0]]}]"
            case op if op in FOLDS:
                return f"fold_lanes<{op}>({self.partials[n]}, lane)"
            case _:
                return super().value(n)

    def emit_sweep(self, sweep: Sweep, length: str) -> None:
        for n in sweep.folds:
            self.emit(f"{type_name(n.dtype)} {self.partials[n]} = {literal(fold_identity(n))};")
        self.emit("#pragma unroll 4")
        with self.nested(f"for (i64 at = lane; at < {length}; at += {PARTIALS})"):
            for n in sweep.elements:
                self.define(n)
            for n in sweep.folds:
                partial = self.partials[n]
                self.emit(f"{partial} = {n.op}::of({partial}, {self.names[n.args[0]]});")
            for store in sweep.stores:
                self.emit(f"{self.item(store.target)} = {self.names[store.value]};")
