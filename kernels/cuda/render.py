"""The CUDA C++ rendering of a kernel. It needs neither CuPy nor a GPU.

A scalar kernel takes `(table, entries)`, and a thread does an entry. A block kernel takes
`(table, pieces)`: a thread block does the piece `(entry, first block, end block)`, and its warps
take turns at that piece's blocks.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib import resources

from dualopt.kernels.cuda.expressions import expression, literal, type_name
from dualopt.kernels.dtypes import UINT32
from dualopt.kernels.ir.nodes import (
    BAND,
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

THREADS = 128


@cache
def shipped_source(name: str) -> str:
    """Return a file of CUDA C++ that comes with the package."""
    return resources.files("dualopt.kernels.cuda").joinpath(name).read_text(encoding="ascii")


def render(kernel: Kernel) -> str:
    """Return the kernel as a source file that stands alone."""
    return _Function(kernel).source()


class Emitter:
    """What the emitters of all kinds of kernels share: lines, names and scalar statements."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.depth = 0
        self.names: dict[Node, str] = {}
        self.defined = 0

    def source(self) -> str:
        return "\n".join([shipped_source("prelude.cuh"), *self.lines, ""])

    def emit(self, line: str) -> None:
        self.lines.append(line if line.startswith("#") else "  " * self.depth + line)

    @contextmanager
    def nested(self, opening: str) -> Iterator[None]:
        self.emit(opening + " {")
        self.depth += 1
        yield
        self.depth -= 1
        self.emit("}")

    def define(self, n: Node) -> None:
        if n.op == "const":
            self.names[n] = literal(n)
            return
        name = f"{n.level.name[0].lower()}{self.defined}"
        self.defined += 1
        self.emit(f"const {type_name(n.dtype)} {name} = {self.value(n)};")
        self.names[n] = name

    def array(self, load: Node) -> str:
        slot, offset = self.kernel.label(load.attr), self.names[load.args[0]]
        return f"array_at<{type_name(load.dtype)}>({slot}, {offset})"

    def item(self, load: Node) -> str:
        return f"{self.array(load)}[{'block' if load.level is Level.BLOCK else 0}]"

    def value(self, n: Node) -> str:
        if n.op == "word":
            return self.kernel.label(n.attr)
        return expression(n, [self.names[arg] for arg in n.args])

    def emit_scalar_stores(self, level: Level) -> None:
        for store in self.kernel.stores:
            if store.target.level is level:
                self.emit(f"{self.item(store.target)} = {self.names[store.value]};")


class _Function(Emitter):
    """The emitter of a scalar kernel's or a block kernel's function."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        second = "const i64* pieces" if kernel.over_blocks else "i64 entries"
        # A scalar kernel has few threads, so the assembler need not spill to fit more blocks.
        bounds = f"{THREADS}" if kernel.over_blocks else f"{THREADS}, 1"
        self.emit(f'extern "C" __global__ void __launch_bounds__({bounds})')
        with self.nested(f"{kernel.symbol}(const i64* table, {second})"):
            if kernel.over_blocks:
                self.emit("const i64* piece = pieces + 3 * i64(blockIdx.x);")
                self.emit_entry("piece[0]")
                self.emit_blocks()
            else:
                self.emit(f"const i64 at = i64(blockIdx.x) * {THREADS} + threadIdx.x;")
                self.emit("if (at >= entries) return;")
                self.emit_entry("at")
                self.emit_scalar_stores(Level.TENSOR)

    def value(self, n: Node) -> str:
        match n.op:
            case "size" | "row" | "block":
                return n.op
            case "index":
                return "first + offset<RUN>(k)"
            case "load":
                return f"in_{self.streams[n]}[k]" if n.level is Level.ELEMENT else self.item(n)
            case "serial_sum":
                terms = f"array_at<{type_name(n.dtype)}>({self.kernel.label(n.attr)}, 0)"
                return f"serial_sum({terms}, size)"
            case "add" | "sub" if n.level is Level.BLOCK and n.dtype == UINT32:
                return f"opaque({super().value(n)})"
            case "block_sum":
                return f"fold<RUN, block_sum>({self.kept[n]}, lane)"
            case op if op in EXTREMES:
                return f"extreme<{op}>({self.kept[n]})"
            case _:
                return super().value(n)

    def emit_entry(self, number: str) -> None:
        kernel = self.kernel
        self.emit(f"const i64* entry = table + {1 + len(kernel.slots)} * {number};")
        self.emit("[[maybe_unused]] const i64 size = entry[0];")
        for at, slot in enumerate(kernel.slots, 1):
            self.emit(f"const i64 {kernel.label(slot)} = entry[{at}];")
        for n in kernel.nodes:
            if n.level is Level.TENSOR:
                self.define(n)
            if n is kernel.when:
                self.emit(f"if (!{self.names[n]}) return;")

    def emit_blocks(self) -> None:
        kernel = self.kernel
        arrays = dict.fromkeys((*kernel.reads, *kernel.writes))
        self.streams = {n: f"{kernel.label(n.attr)}_{k}" for k, n in enumerate(arrays)}
        # The widest type's runs fill 128 bits, so that a warp's accesses leave no gaps.
        widest = max((n.dtype.itemsize for n in arrays), default=4)
        self.emit(f"constexpr int RUN = {4 if widest >= 4 else 8};")
        warp = "threadIdx.x / 32"
        if any(n.op in EXTREMES for n in kernel.nodes):
            # The assembler then knows that lanes stay together, and needs no second copy of folds.
            warp = f"across_warp(block_max(), {warp})"
        self.emit(f"const int lane = threadIdx.x % 32, warp = {warp};")
        if kernel.by_rows:
            self.emit(f"const i64 per_row = ({kernel.label(ROW_SIZE)} + {BLOCK - 1}) / {BLOCK};")
        if BAND not in kernel.slots:
            with self.loop("block", "piece[1] + warp", "piece[2]", THREADS // 32):
                return self.emit_block()
        with (  # one lane has all of a column
            self.loop("strip", "warp", "per_row", THREADS // 32),
            self.loop("block", "piece[1] + strip", "piece[2]", "per_row"),
        ):
            return self.emit_block()

    def loop(self, name: str, first: str, end: str, step: object) -> AbstractContextManager[None]:
        return self.nested(f"for (i64 {name} = {first}; {name} < {end}; {name} += {step})")

    def emit_block(self) -> None:
        kernel = self.kernel
        if kernel.by_rows:
            row_size = kernel.label(ROW_SIZE)
            self.emit(
                f"const i64 row = block / per_row, column = (block - row * per_row) * {BLOCK};"
            )
            self.emit(f"const i64 start = row * {row_size} + column, left = {row_size} - column;")
        else:
            self.emit(f"const i64 start = block * {BLOCK}, left = size - start;")
        self.emit(f"const int count = left < {BLOCK} ? int(left) : {BLOCK};")
        self.emit("[[maybe_unused]] const i64 first = start + lane * RUN;")
        self.emit("[[maybe_unused]] const int rest = count - lane * RUN;")
        self.emit(f"[[maybe_unused]] bool whole = count == {BLOCK};")
        for n in kernel.sweeps[0].blocks:  # the offsets are among them
            self.define(n)
        if kernel.only is not None:
            self.emit(f"if (!{self.names[kernel.only]}) continue;")
        for n, name in self.streams.items():
            if isinstance(n.attr, Nibbles):
                place = f"{kernel.label(n.attr)}, ({self.names[n.args[0]]} + first) >> 1"
                self.emit(f"Nibbles* const {name} = array_at<Nibbles>({place});")
            else:
                self.emit(f"{type_name(n.dtype)}* const {name} = {self.array(n)} + first;")
            self.emit(f"whole = whole && is_aligned<RUN>({name});")
        self.kept = {n: f"kept{k}" for k, n in enumerate(kernel.kept)}
        registers = [
            *((n, f"in_{self.streams[n]}") for n in kernel.reads),
            *((n, f"out_{self.streams[n]}") for n in kernel.writes),
            *self.kept.items(),
        ]
        for n, name in registers:
            self.emit(f"{type_name(n.dtype)} {name}[8];")

        self.emit_transfers("load", "in", kernel.reads)
        for sweep in kernel.sweeps:
            for n in sweep.blocks if sweep is not kernel.sweeps[0] else ():
                self.define(n)
            if sweep.has_work:
                self.emit_sweep(sweep)
        self.emit_transfers("store", "out", kernel.writes)
        if any(store.target.level is Level.BLOCK for store in kernel.stores):
            self.emit("__syncwarp();  // every lane has read what lane 0 now overwrites")
            with self.nested("if (lane == 0)"):
                self.emit_scalar_stores(Level.BLOCK)

    def emit_transfers(self, verb: str, side: str, arrays: tuple[Node, ...]) -> None:
        paths = [("if (whole)", "runs", ""), ("else", "singly", ", rest")]
        for opening, how, rest in paths if arrays else ():
            with self.nested(opening):
                for name in map(self.streams.get, arrays):
                    self.emit(f"{verb}_{how}<RUN>({side}_{name}, {name}{rest});")

    def emit_sweep(self, sweep: Sweep) -> None:
        self.emit("#pragma unroll")
        with self.nested("for (int k = 0; k < 8; ++k)"):
            for n in sweep.elements:
                self.define(n)
                if n in self.kept:
                    self.emit(f"{self.kept[n]}[k] = {self.names[n]};")
                    self.names[n] = f"{self.kept[n]}[k]"
            for n in sweep.folds:
                term, padding = self.names[n.args[0]], literal(fold_identity(n))
                self.emit(f"{self.kept[n]}[k] = offset<RUN>(k) < rest ? {term} : {padding};")
            for store in sweep.stores:
                self.emit(f"out_{self.streams[store.target]}[k] = {self.names[store.value]};")
