"""The CUDA C++ rendering of a line kernel. A team of threads does a line, or a bundle of them.

The shape alone sizes the team. Where there are folds, each thread has runs of 4 neighbours,
whatever the dtypes and the alignment. So fusion, which changes those, changes no sum's order.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from dualopt.kernels.cuda.expressions import literal, type_name
from dualopt.kernels.cuda.render import THREADS, Emitter, shipped_source
from dualopt.kernels.ir.lines import LineKernel
from dualopt.kernels.ir.nodes import FOLDS, Level, Node, Sweep, fold_identity

_WARP, _MOST_THREADS = 32, 512
_EACH = 8  # elements that a thread has at a time


def _weave(kernel: LineKernel) -> int:
    """Return how many lines alternate among the threads: enough to use whole 32-byte sectors."""
    return 8 if kernel.crosswise else 1


class Teams(NamedTuple):
    """How a launch's threads share its lines."""

    size: int
    held: bool
    """Whether a line fits its team's registers, and so is read only once."""
    blocks: int
    threads: int

    @classmethod
    def of(cls, kernel: LineKernel, lines: int, width: int) -> "Teams":
        """Return the teams for so many lines of up to `width` elements."""
        weave = _weave(kernel)
        wanted = max(-(-width // _EACH), 1) * weave
        if wanted <= _WARP:
            together, threads = 1 << (wanted - 1).bit_length(), THREADS
        else:
            together = threads = min(-(-wanted // _WARP) * _WARP, _MOST_THREADS)
        size = together // weave
        return cls(size, width <= _EACH * size, -(-lines // (threads // size)), threads)


def render_lines(kernel: LineKernel, held: bool = True) -> str:
    """Return the kernel as a source file that stands alone."""
    return _LineFunction(kernel, held).source()


class _LineFunction(Emitter):
    """A team with no line left goes through the motions on the last one, for the folds' sake."""

    kernel: LineKernel

    def __init__(self, kernel: LineKernel, held: bool) -> None:
        super().__init__(kernel)
        self.held, self.shares = held, 0
        self.partials = {n: f"partial{k}" for k, n in enumerate(kernel.nodes) if n.op in FOLDS}
        self.carried = kernel.carried if held else ()
        self.registers: dict[Node, str] = {}
        self.lines.append(shipped_source("lines.cuh"))
        words = "".join(f", i64 {kernel.label(slot)}" for slot in kernel.slots)
        self.emit(f'extern "C" __global__ void __launch_bounds__({_MOST_THREADS}, 1)')
        with self.nested(f"{kernel.symbol}(i64 lines, i64 team_size{words})"):
            self.emit(f"[[maybe_unused]] constexpr int RUN = {self.run()};")
            self.emit(f"const Team<{_weave(kernel)}> team(team_size);")
            self.emit("const bool has_line = team.line < lines;")
            self.emit("[[maybe_unused]] const i64 line = has_line ? team.line : lines - 1;")
            for n in (*(n for n in kernel.nodes if n.level is Level.TENSOR), *kernel.leading):
                self.define(n)
            if kernel.bundle is None:
                self.emit("const bool is_live = has_line;")
                self.emit_line()
            else:
                self.emit_bundle(*(self.names[n] for n in kernel.bundle))

    def run(self) -> int:
        """The widest type's runs fill 128 bits, so that a warp's accesses leave no gaps."""
        places = (*self.kernel.nodes, *(store.target for store in self.kernel.stores))
        sizes = [n.dtype.itemsize for n in places if n.op == "at" and n.level is Level.ELEMENT]
        return 4 if self.partials or max(sizes, default=4) >= 4 else 8

    def item(self, load: Node) -> str:
        return f"{self.array(load)}[0]"

    def value(self, n: Node) -> str:
        match n.op:
            case "line" | "row":
                return n.op
            case "index":
                return f"{'' if self.held else 'base + '}{self.share}.at(k)"
            case "at":
                return f"{self.registers[n]}[k]" if n.level is Level.ELEMENT else self.item(n)
            case "gather":
                start = f"array_at<{type_name(n.dtype)}>({self.kernel.label(n.attr)}, 0)"
                return f"{self.share}.has(k) ? {start}[{self.names[n.args[0]]}] : 0"
            case op if op in FOLDS:
                return f"team.fold<{op}>({self.partials[n]})"
            case _:
                return super().value(n)

    def emit_bundle(self, most: str, depth: str) -> None:
        carried = self.declare(self.carried, "carried", " = {}")
        self.registers.update(carried)
        with self.nested(f"for (i64 turn = 0; turn < {most}; ++turn)"):
            self.emit(f"const bool is_live = has_line && turn < {depth};")
            self.emit(f"const i64 row = turn < {depth} ? turn : 0;")
            self.emit_line()
        if carried:
            self.emit_share(carried, "has_line", in_runs=True)
            self.emit_transfers("store", carried)

    def emit_line(self) -> None:
        for sweep in self.kernel.sweeps:
            for n in sweep.blocks:
                self.define(n)
            for n in sweep.folds:
                start = literal(fold_identity(n))
                self.emit(f"{type_name(n.dtype)} {self.partials[n]} = {start};")
            if sweep.has_work:
                with self.chunks():
                    self.emit_chunk(sweep)
        if any(store.target.level is Level.BLOCK for store in self.kernel.stores):
            with self.nested("if (is_live && team.member == 0)"):
                self.emit_scalar_stores(Level.BLOCK)

    def chunks(self) -> AbstractContextManager[None]:
        if self.held:
            return nullcontext()
        self.registers.clear()
        length = self.names[self.kernel.length]
        return self.nested(f"for (i64 base = 0; base < {length}; base += {_EACH} * team.size)")

    def emit_chunk(self, sweep: Sweep) -> None:
        unread = [n for n in sweep.elements if n.op == "at" and n not in self.registers]
        loaded = self.declare(unread, "in")
        stored = self.declare(
            (s.target for s in sweep.stores if s.target not in self.carried), "out"
        )
        self.registers.update(loaded)
        # Where no order depends on it, threads take turns at the items of an unaligned line.
        in_runs = bool(sweep.folds or self.carried or (self.held and self.partials))
        self.emit_share({**loaded, **stored}, "is_live", in_runs=in_runs)
        self.emit_transfers("load", loaded)
        self.emit("#pragma unroll")
        with self.nested(f"for (int k = 0; k < {_EACH}; ++k)"):
            for n in sweep.elements:
                self.define(n)
            for n in sweep.folds:
                partial, term = self.partials[n], self.names[n.args[0]]
                self.emit(f"if ({self.share}.has(k)) {partial} = {n.op}::of({partial}, {term});")
            for store in sweep.stores:
                place = stored.get(store.target) or f"if (is_live) {self.registers[store.target]}"
                self.emit(f"{place}[k] = {self.names[store.value]};")
        self.emit_transfers("store", stored)

    def declare(self, places: Iterable[Node], prefix: str, start: str = "") -> dict[Node, str]:
        names = {
            n: f"{'strided_' if len(n.args) > 1 else ''}{prefix}_{self.shares}_{k}"
            for k, n in enumerate(places)
        }
        for n, name in names.items():
            self.emit(f"{type_name(n.dtype)} {name}[{_EACH}]{start};")
        return names

    def start(self, place: Node) -> str:
        """Return the address of the first item at hand."""
        steps = " * ".join(["base", *(self.names[stride] for stride in place.args[1:])])
        return self.array(place) if self.held else f"{self.array(place)} + {steps}"

    def emit_share(self, places: Iterable[Node], is_live: str, *, in_runs: bool) -> None:
        self.shares += 1
        self.share, self.aligned = f"share{self.shares}", f"aligned{self.shares}"
        tests = [f"is_aligned<RUN>({self.start(n)})" for n in places if len(n.args) == 1]
        self.emit(f"[[maybe_unused]] const bool {self.aligned} = {' & '.join(tests) or 'false'};")
        left = self.names[self.kernel.length] + ("" if self.held else " - base")
        arguments = f"team, {is_live} ? {left} : 0, {'true' if in_runs else self.aligned}"
        self.emit(f"const Share<RUN> {self.share}({arguments});")

    def emit_transfers(self, verb: str, places: dict[Node, str]) -> None:
        dense = {n: name for n, name in places.items() if len(n.args) == 1}
        whole = f"if ({self.aligned} && {self.share}.has({_EACH - 1}))"
        for opening, how in ((whole, "runs"), ("else", "singly")) if dense else ():
            with self.nested(opening):
                for n, name in dense.items():
                    self.emit(f"{self.share}.{verb}_{how}({name}, {self.start(n)});")
        for n, name in places.items():
            if n not in dense:
                step = self.names[n.args[1]]
                self.emit(f"{self.share}.{verb}_singly({name}, {self.start(n)}, {step});")
