"""Our own kernel for small float32 products, where BLAS spends as long on setting up as on sums.

Each element is one chain of fused multiply-adds, first term to last, whatever the layouts and the
width of a vector are.
"""

from typing import Any

from llvmlite import ir

from dualopt.kernels.cpu.instructions import I32, I64, POINTER
from dualopt.kernels.cpu.target import Target
from dualopt.kernels.cpu.tiles import TileFunction
from dualopt.kernels.dtypes import FLOAT32

_MOST_TERMS, _SQUARE = 512, 8
_TINY, _MOST_WORK = 1 << 13, 1 << 20  # multiply-adds


def suits(target: Target, m: int, k: int, n: int) -> bool:
    """Return whether the kernel should multiply float32 matrices of these sizes."""
    fills_vectors = m >= 4 and n >= 8
    is_small = k <= _MOST_TERMS and m * k * n < (_MOST_WORK if fills_vectors else _TINY)
    return is_small and {"+avx2", "+fma"} <= target.features


def vectors_for(target: Target, n: int) -> int:
    """Return how many vectors wide a panel is, for a product of `n` columns."""
    return 1 if n <= target.lanes else 2


class SmallProduct(TileFunction):
    """The emitter. A panel of columns of `y` is packed, and a few rows of `x` at a time meet it."""

    def __init__(self, target: Target, vectors: int) -> None:
        self.lanes, self.width, self.rows = target.lanes, target.lanes * vectors, 4
        self.vectors = vectors
        self.vector = ir.VectorType(ir.FloatType(), self.lanes)
        super().__init__()

    def emit_tile(self) -> None:
        b, n = self.b, self.word["n"]
        self.panel = b.reserve(ir.ArrayType(ir.FloatType(), _MOST_TERMS * self.width), "panel")
        self.panel.type = POINTER
        with b.loop(I64(0), n, self.width, name="column") as column:
            self.column, left = column, b.splat(b.trunc(b.sub(n, column), I32), self.lanes)
            lanes = (range(at, at + self.lanes) for at in range(0, self.width, self.lanes))
            self.masks = [b.icmp_signed("<", left.type(list(some)), left) for some in lanes]
            self.emit_panel()
            with b.loop(I64(0), self.word["m"], self.rows, name="row") as row:
                self.emit_rows(row)

    def clamped(self, first: Any, count: int, size: str) -> list[Any]:
        """Emit positions. Beyond the end they repeat the last, so no access leaves an array."""
        b, last = self.b, self.b.sub(self.word[size], I64(1))
        positions = (b.add(first, I64(at)) for at in range(count))
        return [b.select(b.icmp_signed("<", at, last), at, last) for at in positions]

    def in_panel(self, term: Any, at: int) -> Any:
        return self.b.advance(
            self.panel, self.b.add(self.b.mul(term, I64(self.width)), I64(at)), FLOAT32
        )

    def columns(self, start: Any) -> list[tuple[Any, Any]]:
        """Emit the address and the mask of each vector of the panel's columns, in a dense row."""
        firsts = (self.b.add(self.column, I64(at)) for at in range(0, self.width, self.lanes))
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
                        b.read(address, FLOAT32, self.lanes, mask),
                        self.in_panel(term, at * self.lanes),
                        FLOAT32,
                    )
            with strided:
                columns = self.clamped(self.column, self.width, "n")
                whole = b.and_(self.word["k"], I64(-_SQUARE))
                squared = b.select(b.icmp_signed("==", down, I64(4)), whole, I64(0))
                with b.loop(I64(0), squared, _SQUARE, name="square") as term:
                    for at in range(0, self.width, _SQUARE):
                        self.emit_square(term, at, columns[at : at + _SQUARE])
                with b.loop(squared, self.word["k"], name="term") as term:
                    for at, column in enumerate(columns):
                        value = b.read(self.item("y", (column, across), (term, down)), FLOAT32)
                        b.write(value, self.in_panel(term, at), FLOAT32)

    def emit_square(self, first: Any, at: int, columns: list[Any]) -> None:
        """Emit the packing of some terms of dense columns, which are transposed in registers."""
        b, word, half = self.b, self.word, _SQUARE // 2
        starts = (self.item("y", (c, word["y_across"]), (first, word["y_down"])) for c in columns)
        vectors = [b.read(start, FLOAT32, _SQUARE) for start in starts]
        zips = [
            ir.VectorType(I32, _SQUARE)([low + k // 2 + k % 2 * _SQUARE for k in range(_SQUARE)])
            for low in (0, half)
        ]
        for _ in range(half.bit_length()):  # so many perfect shuffles make a transposition
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [b.shuffle_vector(*pair, order) for pair in pairs for order in zips]
        for term, vector in enumerate(vectors):
            b.write(vector, self.in_panel(b.add(first, I64(term)), at), FLOAT32)

    def emit_rows(self, first: Any) -> None:
        b, word, rows = self.b, self.word, self.clamped(first, self.rows, "m")
        sums = [[b.variable(self.vector(None)) for _ in range(self.vectors)] for _ in rows]
        with b.loop(I64(0), word["k"], name="term") as term:
            right = [
                b.read(self.in_panel(term, at), FLOAT32, self.lanes)
                for at in range(0, self.width, self.lanes)
            ]
            for row, totals in zip(rows, sums, strict=True):
                place = self.item("x", (row, word["x_down"]), (term, word["x_across"]))
                left = b.splat(b.read(place, FLOAT32), self.lanes)
                for vector, total in zip(right, totals, strict=True):
                    b.store(
                        b.call_named(
                            f"llvm.fma.v{self.lanes}f32", self.vector, left, vector, b.load(total)
                        ),
                        total,
                    )
        with b.if_then(b.icmp_signed("!=", word["bias"], I64(0))):
            for at, (address, mask) in enumerate(self.columns(self.item("bias"))):
                bias = b.read(address, FLOAT32, self.lanes, mask)
                for totals in sums:
                    b.store(b.fadd(b.load(totals[at]), bias), totals[at])
        with b.if_else(b.extract_element(self.masks[-1], I32(self.lanes - 1))) as branches:
            for branch, masked in zip(
                branches, (False, True), strict=True
            ):  # a masked store is slow
                with branch:
                    for row, totals in zip(rows, sums, strict=True):
                        start = self.item("out", (row, word["out_down"]))
                        for (address, mask), total in zip(self.columns(start), totals, strict=True):
                            b.write(b.load(total), address, FLOAT32, mask if masked else None)
