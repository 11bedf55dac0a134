"""Attention from products and line kernels, one tile of scores at a time, on any device.

A tile has some queries and all the keys that they may see, so each softmax lies within one tile,
and the backward pass computes it again from the inputs alone. Operands are gathered into dense
scratch, in float32 if they are narrower, so their layout cannot change a bit.
"""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dualopt.kernels.attention.problem import Attention, Block, part, runs
from dualopt.kernels.calls import Call, Joinable, in_turn, parts
from dualopt.kernels.codecs.noise import unit_interval
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import BOOL, INT64, compute_dtype
from dualopt.kernels.ir.access import index
from dualopt.kernels.ir.elementary import exp
from dualopt.kernels.ir.reductions import line_max, line_sum
from dualopt.kernels.ir.trace import Value, where
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import Formula, bind_pointwise, unchanged
from dualopt.kernels.scratch import SharedScratch

PATH = "tiles"


class Limits(NamedTuple):
    """How large a tile may be: its scores, and its queries. Fewer queries skip more hidden keys."""

    scores: int
    queries: int


ON_HOST, ON_GPU = Limits(1 << 18, 64), Limits(1 << 25, 512)
_FEWEST_ROWS = 32  # below this, reading the keys would outweigh multiplying them
_LINE = 4  # a tile is [examples, heads of keys, queries, group, keys or size]


def _raised(score: Value, mask: Value, last: Value) -> Value:
    """Return the softmax's numerators. They are 0 for hidden keys, even if all are hidden."""
    score = where(mask, score, -math.inf) if mask.dtype == BOOL else score + mask
    score = where(index() <= last, score, -math.inf)
    largest = line_max(score)
    return exp(score - where(largest == -math.inf, 0, largest))


def _inverse_sum(raised: Value) -> Value:
    total = line_sum(raised)
    return 1 / where(total == 0, 1, total)


def _survives(seed: Value, row: Value, keys: Value, p: Value) -> Value:
    """Draw what `dropout` would on the whole matrix of weights."""
    return unit_interval(seed, row * keys + index()) >= p


def _dropped(x: Value, kept: Value) -> Value:
    return where(kept, x, 0)


def _scaled(x: Value, factor: Value) -> Value:
    return x * factor.astype(x.dtype)


def _normalized(x: Value, inverse: Value, factor: Value) -> Value:
    return x * (inverse * factor.astype(x.dtype))


def _score_gradient(g: Value, raised: Value, inverse: Value, kept: Value) -> Value:
    """`g` is the gradient of the weights after dropout, times `inverse`."""
    g = where(kept, g, 0)
    return raised * (g - line_sum(raised * g) * inverse)


def _matrices(tile: Array) -> Array:
    """Return a dense tile with a row for each query of each head of the group."""
    examples, heads, queries, group, width = tile.shape
    return tile.reshape(examples, heads, queries * group, width)


class _Weights(NamedTuple):
    """A tile's softmax, as `raised * inverse`, with its scaled queries and dropout's mask."""

    q: Array
    raised: Array
    inverse: Array
    kept: Any


class _Tiling:
    """Collects the calls of one pass."""

    def __init__(self, device: Device, problem: Attention, shared: SharedScratch) -> None:
        self._device, self._problem = device, problem
        self._dtype, self._shared = compute_dtype(problem.out.dtype), shared
        self._calls: list[Call] = []
        self._upscale = 1 / (1 - problem.dropout) if problem.dropout < 1 else 1.0
        self._seen = min(problem.keys, problem.queries) if problem.causal else problem.keys

        limits, per_query = ON_HOST if device.is_host else ON_GPU, problem.group * self._seen
        height = max(limits.scores // per_query, _FEWEST_ROWS // problem.group)
        self._rows = runs(problem.queries, min(height, limits.queries))
        gathered = self._seen * max(problem.k.shape[3], problem.v.shape[3])
        self._most = limits.scores // max(self._rows[0].stop * per_query, gathered)

        self._q = self._grouped(problem.q)
        mask = problem.mask
        self._mask = None if mask is None else self._grouped(mask.swapaxes(1, 2))
        self._places = self._counting((1, 1, problem.queries, 1)) if problem.causal else None
        self._row_numbers = self._counting(problem.statistics.shape) if problem.dropout else None

    def _grouped(self, x: Array) -> Array:
        """Return a view of `[batch, length, heads, size]` with a tile's axes."""
        batch, length, heads, size = x.shape
        group = min(self._problem.group, heads)
        return x.reshape(batch, length, heads // group, group, size).swapaxes(1, 2)

    def _counting(self, shape: tuple[int, ...]) -> Array:
        """Return 0, 1, 2 and so on in `[batch, heads, queries, 1]`, with a tile's axes."""
        numbers = self._device.scratch(shape, INT64)
        self._run(index, numbers)
        return self._grouped(numbers.swapaxes(1, 2))

    def _run(self, formula: Formula, out: Array, *inputs: Any, along: int | None = None) -> None:
        self._calls.append(bind_pointwise(self._device, formula, out, *inputs, along=along))

    def _multiply(self, out: Array, x: Array, y: Array) -> None:
        with self._shared.frame():
            self._calls.append(self._device.product(out, x, y))

    def _new(self, *shape: int) -> Array:
        return self._device.scratch(shape, self._dtype)

    def _gathered(self, x: Array, block: Block) -> Array:
        """Return a block's keys or values as dense matrices."""
        dense = self._new(*block.shape, self._seen, x.shape[3])
        self._run(unchanged, dense, part(x.swapaxes(1, 2), *block, slice(self._seen)))
        return dense

    def _blocks(self) -> Iterator[tuple[Block, Array, Array]]:
        problem = self._problem
        for block in problem.blocks(self._most):
            with self._shared.frame():
                yield block, self._gathered(problem.k, block), self._gathered(problem.v, block)

    def _tiles(self) -> Iterator[tuple[slice, slice]]:
        """Yield each tile's queries and keys. The first tile has all keys that any has."""
        for rows in reversed(self._rows):
            with self._shared.frame():
                yield (
                    rows,
                    slice(min(rows.stop, self._seen) if self._problem.causal else self._seen),
                )

    def _weights(self, block: Block, rows: slice, k: Array) -> _Weights:
        problem, cut = self._problem, (*block, rows)
        shape, keys = (*block.shape, rows.stop - rows.start, problem.group), k.shape[2]
        q, raised, inverse = (self._new(*shape, width) for width in (k.shape[3], keys, 1))
        self._run(_scaled, q, part(self._q, *cut), problem.scale)
        self._multiply(_matrices(raised), _matrices(q), k.swapaxes(2, 3))
        mask = np.True_ if self._mask is None else part(self._mask, *cut)[..., :keys]
        last = keys if self._places is None else part(self._places, *cut)
        self._run(_raised, raised, raised, mask, last, along=_LINE)
        self._run(_inverse_sum, inverse, raised, along=_LINE)
        if self._row_numbers is None:
            return _Weights(q, raised, inverse, np.True_)
        kept = self._device.scratch(raised.shape, BOOL)
        draw = (problem.seed, self._row_numbers[cut], problem.keys, problem.dropout)
        self._run(_survives, kept, *draw, along=_LINE)
        return _Weights(q, raised, inverse, kept)

    def _drop(self, weights: _Weights) -> Array:
        """Return the numerators as matrices, after dropout in place."""
        if self._problem.dropout:
            self._run(_dropped, weights.raised, weights.raised, weights.kept)
        return _matrices(weights.raised)

    def _accumulate(self, total: Array, x: Array, y: Array, *, first: bool) -> None:
        """Add `xᵀ @ y` to the first rows of `total`."""
        if first:
            self._multiply(total, x.swapaxes(2, 3), y)
            return
        rows = total[:, :, : x.shape[3]]
        with self._shared.frame():
            self._multiply(term := self._new(*rows.shape), x.swapaxes(2, 3), y)
            self._run(operator.add, rows, rows, term)

    def forward(self) -> Call:
        out = self._grouped(self._problem.out)
        self._run(
            unchanged, self._problem.statistics, math.nan
        )  # no other path can go on from here
        for block, k, v in self._blocks():
            for rows, seen in self._tiles():
                weights, target = self._weights(block, rows, k[:, :, seen]), out[(*block, rows)]
                sums = self._new(*target.shape)
                self._multiply(_matrices(sums), self._drop(weights), v[:, :, seen])
                self._run(_normalized, target, sums, weights.inverse, self._upscale)
        return self._joined()

    def backward(self, dout: Array, dq: Array, dk: Array, dv: Array) -> Call:
        dout, dq = self._grouped(dout), self._grouped(dq)
        for block, k, v in self._blocks():
            by_k, by_v = self._new(*k.shape), self._new(*v.shape)
            for at, (rows, seen) in enumerate(self._tiles()):
                weights, cut = self._weights(block, rows, k[:, :, seen]), (*block, rows)
                q, raised, inverse, kept = weights
                g, by_score, by_q = (self._new(*x.shape) for x in (dout[cut], raised, q))
                self._run(_normalized, g, dout[cut], inverse, self._upscale)
                self._multiply(_matrices(by_score), _matrices(g), v[:, :, seen].swapaxes(2, 3))
                self._run(_score_gradient, by_score, by_score, raised, inverse, kept, along=_LINE)
                self._multiply(_matrices(by_q), _matrices(by_score), k[:, :, seen])
                self._run(_scaled, dq[cut], by_q, self._problem.scale)
                self._accumulate(by_k, _matrices(by_score), _matrices(q), first=not at)
                self._accumulate(by_v, self._drop(weights), _matrices(g), first=not at)
            for target, total in ((dk, by_k), (dv, by_v)):
                self._run(unchanged, target.swapaxes(1, 2)[(*block, slice(self._seen))], total)
        for target in (dk, dv) if self._seen < self._problem.keys else ():
            self._run(unchanged, target[:, self._seen :], 0.0)
        return self._joined()

    def _joined(self) -> Call:
        call = in_turn(*self._calls)
        if isinstance(first := next(parts(call)), Joinable):
            first.path = PATH
        return call


def bind_forward(device: Device, problem: Attention) -> Call:
    """Return the call that fills `out`, which has elements, from at least one key."""
    with (shared := SharedScratch(device)).serving():
        return _Tiling(device, problem, shared).forward()


def bind_backward(
    device: Device, problem: Attention, dout: Array, dq: Array, dk: Array, dv: Array
) -> Call:
    """Return the call that fills the three gradients, each with the whole batch."""
    with (shared := SharedScratch(device)).serving():
        return _Tiling(device, problem, shared).backward(dout, dq, dk, dv)
