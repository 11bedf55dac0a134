"""Cutting a batch of matrix products into tiles, and the function that walks them.

Only the sizes of one product decide the cut, and one thread computes a tile. So a matrix's bits
depend neither on how many threads there are, nor on what it is stacked with.
"""

from abc import ABC, abstractmethod
from typing import Any

from llvmlite import ir

from dualopt.kernels.cpu.instructions import I64, POINTER, Builder
from dualopt.kernels.dtypes import INT64, UINT8

WORDS = (
    *("out", "x", "y", "bias"),  # addresses; 0 for no bias
    *("m", "k", "n", "tile_rows", "tile_columns", "itemsize"),
    *("out_down", "x_down", "x_across", "y_down", "y_across"),  # strides, in bytes
    *("gemm", "gemv", "get_threads", "set_threads"),  # the functions of BLAS, if it is used
    "axes",  # then for each batch axis, from the inside out: its size, and strides of out, x and y
)

# A tile packs its parts of both operands anew, so it is cut no smaller than threads need.
# Each row: so many tiles are wanted, of a side that is at least this long.
_CUTS = ((2, 32), (4, 128), (16, 256), (1 << 62, 512))
_LEAST_WORK = 1 << 20  # multiply-adds of a tile
_MULTIPLE = 16


def tile_shape(m: int, k: int, n: int) -> tuple[int, int]:
    """Return the rows and columns of a tile: the longer side is halved for as long as that pays."""
    sides, tiles = [m, n], 1
    while sides[0] * sides[1] * k >= 2 * _LEAST_WORK:
        longer = int(sides[1] >= sides[0])
        if not any(tiles < wanted and sides[longer] >= 2 * side for wanted, side in _CUTS):
            break
        sides[longer] = -(-sides[longer] // (2 * _MULTIPLE)) * _MULTIPLE
        tiles *= 2
    return sides[0], sides[1]


class TileFunction(ABC):
    """The emitter of `void product(i64* entry, i64 first_tile, i64 end_tile)`."""

    def __init__(self) -> None:
        self.module = ir.Module("product")
        signature = ir.FunctionType(ir.VoidType(), [POINTER, I64, I64])
        function = ir.Function(self.module, signature, "product")
        self.entry, first, end = function.args
        self.b = b = Builder(function.append_basic_block("entry"))
        b.branch(start := function.append_basic_block("start"))
        b.position_at_end(start)
        self.word = {name: self.load_word(I64(at)) for at, name in enumerate(WORDS)}
        with b.loop(first, end, name="tile") as tile:
            self.word = self.word | self.words_of(tile)
            self.emit_tile()
        b.ret_void()

    @abstractmethod
    def emit_tile(self) -> None:
        """Emit one product of matrices. `self.word` has the tile's addresses and sizes."""

    def load_word(self, at: Any) -> Any:
        return self.b.load(self.b.advance(self.entry, at, INT64), typ=I64)

    def item(self, array: str, *offsets: tuple[Any, Any]) -> Any:
        """Emit an address: a sum of positions times strides in bytes."""
        pointer = self.b.inttoptr(self.word[array], POINTER)
        for position, stride in offsets:
            pointer = self.b.advance(pointer, self.b.mul(position, stride), UINT8)
        return pointer

    def words_of(self, tile: Any) -> dict[str, Any]:
        """Emit the words in which one tile differs from the whole."""
        b, word, found = self.b, self.word, dict[str, Any]()
        rest = b.variable(tile)

        def position(size: Any) -> Any:
            left = b.load(rest)
            b.store(b.udiv(left, size), rest)
            return b.urem(left, size)

        def cut(size: str, side: Any) -> Any:
            first = b.mul(position(b.udiv(b.add(word[size], b.sub(side, I64(1))), side)), side)
            found[size] = b.call_named("llvm.smin.i64", I64, side, b.sub(word[size], first))
            return first

        row, column = cut("m", word["tile_rows"]), cut("n", word["tile_columns"])
        corners = {
            "out": self.item("out", (row, word["out_down"]), (column, word["itemsize"])),
            "x": self.item("x", (row, word["x_down"])),
            "y": self.item("y", (column, word["y_across"])),
        }
        starts = {name: b.variable(b.ptrtoint(corner, I64)) for name, corner in corners.items()}
        with b.loop(I64(0), word["axes"], name="axis") as axis:
            first = b.add(I64(len(WORDS)), b.mul(axis, I64(4)))
            at = position(self.load_word(first))
            for k, start in enumerate(starts.values(), 1):
                offset = b.mul(at, self.load_word(b.add(first, I64(k))))
                b.store(b.add(b.load(start), offset), start)
        bias = b.ptrtoint(self.item("bias", (column, word["itemsize"])), I64)
        found["bias"] = b.select(b.icmp_signed("==", word["bias"], I64(0)), I64(0), bias)
        return found | {name: b.load(start) for name, start in starts.items()}
