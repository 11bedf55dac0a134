"""The NumPy rendering of kernels: slow and plain, the reference that the others are held to."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dualopt.kernels.dtypes import FLOAT16, FLOAT32, UINT8, UINT16
from dualopt.kernels.ir.lines import PARTIALS, LineKernel
from dualopt.kernels.ir.nodes import (
    BAND,
    BLOCK,
    FOLDS,
    ROW_SIZE,
    Kernel,
    Level,
    Nibbles,
    Node,
    fold_identity,
)
from dualopt.kernels.launch import Array, Launch, Runner, Table, Words, count_blocks


def _powi(base: Any, count: Any) -> Any:
    result = np.float64(1)
    for bit in reversed(f"{int(count):b}"):
        result, base = result * base if bit == "1" else result, base * base
    return result


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else a // b


def _larger(a: Any, b: Any) -> Any:
    return np.where(a < b, b, a)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "select": np.where,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "from_half": lambda bits: bits.view(FLOAT16).astype(FLOAT32),
    "to_half": lambda x: x.astype(FLOAT16).view(UINT16),
    "powi": _powi,
    "block_sum": np.add,
    "block_min": np.minimum,
    "block_max": np.maximum,
}


class _Entry:
    """A kernel on one tensor. Elements have the shape (blocks, BLOCK), and blocks (blocks, 1)."""

    def __init__(self, kernel: Kernel, words: Words) -> None:
        self.kernel = kernel
        self.size = int(words[0])
        self.words = dict(zip(kernel.slots, words[1:], strict=True))
        self.values: dict[Node, Any] = {}
        self.row_size = int(self.words[ROW_SIZE]) if kernel.by_rows else max(self.size, 1)

    def run(self) -> None:
        blocks = np.arange(count_blocks(self.size, self.row_size), dtype=np.int64)
        band = int(self.words.get(BAND, 1))
        turns = blocks // count_blocks(self.row_size) % band
        for turn in range(turns.max(initial=0) + 1):
            self.blocks = blocks[turns == turn, None]
            self.run_blocks()

    def run_blocks(self) -> None:
        for n in self.kernel.nodes:
            self.values[n] = self.evaluate(n)
            assert self.values[n].dtype == n.dtype
            if n is self.kernel.when and not self.values[n]:
                return
        if (only := self.kernel.only) is not None and not (kept := self.values[only][:, 0]).all():
            self.blocks = self.blocks[kept]
            self.run_blocks()
            return
        for store in self.kernel.stores:
            memory, at, inside = self.items(store.target)
            values = np.broadcast_to(self.values[store.value], inside.shape)[inside]
            if isinstance(store.target.attr, Nibbles):
                memory[at // 2] = 0
                np.bitwise_or.at(memory, at // 2, values << (at % 2 * 4).astype(UINT8))
            else:
                memory[at] = values

    def array(self, n: Node, offset: int, count: int) -> Array:
        address = int(self.words[n.attr]) + offset * n.dtype.itemsize
        raw = (ctypes.c_char * (count * n.dtype.itemsize)).from_address(address)
        return np.frombuffer(memoryview(raw), n.dtype)

    def items(self, n: Node) -> tuple[Array, Array, Array]:
        """Return a load's array, its items' places there, and which of its values are items."""
        own = self.positions() if n.level is Level.ELEMENT else self.blocks if n.level else 0
        places = np.asarray(own + self.values[n.args[0]])
        inside = self.inside() if n.level is Level.ELEMENT else np.ones(places.shape, bool)
        last = int(places[inside].max(initial=0)) >> isinstance(n.attr, Nibbles)
        return self.array(n, 0, last + 1), places[inside], inside

    def positions(self) -> Array:
        rows, columns = self.places()
        return rows * self.row_size + columns

    def places(self) -> tuple[Array, Array]:
        """Return each block's row, and each of its elements' columns. A flat tensor is one row."""
        rows, within = divmod(self.blocks, count_blocks(self.row_size))
        return rows, within * BLOCK + np.arange(BLOCK)

    def inside(self) -> Array:
        """Return which elements lie in memory, and are no padding."""
        return self.places()[1] < self.row_size

    def evaluate(self, n: Node) -> Any:
        args = [self.values[arg] for arg in n.args]
        match n.op:
            case "const":
                return n.number
            case "size":
                return np.int64(self.size)
            case "index":
                return self.positions()
            case "block":
                return self.blocks
            case "row":
                return self.places()[0]
            case "word":
                return self.words[n.attr]
            case "load":
                memory, at, inside = self.items(n)
                padded = np.zeros(inside.shape, n.dtype)
                packed = isinstance(n.attr, Nibbles)
                padded[inside] = (memory[at // 2] >> at % 2 * 4) & 15 if packed else memory[at]
                return padded
            case "cast":
                return args[0].astype(n.dtype)
            case "bitcast":
                return args[0].view(n.dtype)
            case "serial_sum":
                return np.add.accumulate([0.0, *self.array(n, 0, self.size)])[-1]
            case op if op in FOLDS:
                terms = np.where(self.inside(), args[0], fold_identity(n).number)
                while terms.shape[1] > 1:
                    terms = _FUNCTIONS[op](*np.hsplit(terms, 2))
                return terms
            case op:
                return _FUNCTIONS[op](*args)


class _Line(_Entry):
    """One line of a line kernel, or one bundle. Element values have the shape (length,)."""

    kernel: LineKernel

    def __init__(self, kernel: LineKernel, words: Words, number: int) -> None:
        super().__init__(kernel, words)
        self.number, self.row = np.int64(number), np.int64(0)
        self.length = kernel.length

    def run(self) -> None:
        bundle = self.kernel.bundle
        while self.row == 0 or (bundle and self.row < self.values[bundle[1]]):
            for n in self.kernel.nodes:
                self.values[n] = self.evaluate(n)
            for store in self.kernel.stores:
                self.memory(store.target)[...] = self.values[store.value]
            self.row += 1

    def memory(self, n: Node) -> Array:
        first = self.array(n, int(self.values[n.args[0]]), 1)
        if n.level is not Level.ELEMENT:
            return first.reshape(())
        stride = int(self.values[n.args[1]]) if n.args[1:] else 1
        return as_strided(first, (int(self.values[self.length]),), (stride * first.itemsize,))

    def positions(self) -> Array:
        return np.arange(int(self.values[self.length]))

    def evaluate(self, n: Node) -> Any:
        if n.op in ("line", "row"):
            return self.number if n.op == "line" else self.row
        if n.op == "at":
            return self.memory(n).copy()
        if n.op == "gather":
            return np.array(
                [self.array(n, int(at), 1)[0] for at in self.values[n.args[0]]], n.dtype
            )
        if n.op not in FOLDS:
            return super().evaluate(n)
        join: Any = _larger if n.op == "block_max" else _FUNCTIONS[n.op]
        terms = np.broadcast_to(self.values[n.args[0]], self.positions().shape)
        partials = np.full(PARTIALS, fold_identity(n).number)
        for start in range(0, terms.size, PARTIALS):
            part = terms[start : start + PARTIALS]
            partials[: part.size] = join(partials[: part.size], part)
        while partials.size > 1:
            partials = join(*np.split(partials, 2))
        return partials[0]


@np.errstate(all="ignore")
def run_lines(kernel: LineKernel, lines: int, *words: int) -> None:
    """Run a line kernel on host memory, one line at a time."""
    for number in range(lines):
        _Line(kernel, np.array([lines, *words], np.int64), number).run()


class ReferenceRunner(Runner):
    """Runs launches on host memory, one entry at a time."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        super().__init__(self._launch)
        self._table = Table(launches)

    def prepare(self, live: list[int] | Words) -> None:
        self._table.patch(live)

    def _launch(self) -> None:
        with np.errstate(all="ignore"):
            for number, launch in enumerate(self._table.launches):
                for words in self._table.entries(number):
                    if words[0] or not launch.kernel.over_blocks:
                        _Entry(launch.kernel, words).run()
