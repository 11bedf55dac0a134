"""Reductions of a formula along any axes, as a few line kernels that pass partial results on.

Neighbouring reduced axes count as one, and the innermost is reduced first: as lines if it is the
shape's last, and otherwise in bundles. The order of a sum depends on the shape and on the kind of
device, never on dtypes, strides or threads.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, starmap
from typing import Any, NamedTuple

import numpy as np

from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import DType, compute_dtype
from dualopt.kernels.ir.nodes import Level, fold_identity, node
from dualopt.kernels.ir.reductions import line_fold
from dualopt.kernels.ir.trace import Value, typed
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import (
    Formula,
    Grouping,
    Layout,
    Stage,
    kinds_of,
    unchanged,
    values_of,
)

_Shape = tuple[int, ...]

_PIECE, _LONGEST = 4096, 16384  # a line that is longer than the second is cut to the first
_CPU_BUNDLE = 64
_GPU_PARTIALS = 1 << 20  # values; that many keep a GPU's threads busy, and stay in its cache
_GPU_ROWS, _GPU_BUNDLE = 1024, 256


def _bundle(on_host: bool, rows: int, size: int) -> int:
    """Return how many rows of `size` values in all make a bundle. 1 is to fold columns as lines."""
    if on_host:
        return min(rows, _CPU_BUNDLE)
    wanted = max(-(-size // _GPU_PARTIALS), min(-(-rows // _GPU_ROWS), 32))
    return min(1 << (wanted - 1).bit_length(), rows, _GPU_BUNDLE)


@dataclass(frozen=True)
class _Folded:
    """A formula's folds along a line, and then `finish` of those and of the remaining inputs."""

    formula: Formula
    inputs: int
    folds: tuple[str, ...]
    finish: Formula = unchanged
    terms: int | None = None
    """0 or 1 where there is no line, but so many terms."""

    def __call__(self, *inputs: Value) -> Any:
        totals = values_of(self.formula, *inputs[: self.inputs])
        if self.terms != 1:
            totals = tuple(map(line_fold, self.folds, totals))
        if self.terms == 0:
            totals = tuple(map(_of_nothing, totals))
        return self.finish(*totals, *inputs[self.inputs :])


def _of_nothing(fold: Value) -> Value:
    is_sum = fold.node.op == "block_sum"
    return typed(0, fold.dtype) if is_sum else Value(fold_identity(fold.node))


class _Operand(NamedTuple):
    source: int
    """Its position among the caller's operands, which the scratch arrays follow."""
    kind: Any


def _dense(dtype: DType, shape: _Shape) -> Layout:
    strides = [dtype.itemsize * math.prod(shape[at + 1 :]) for at in range(len(shape))]
    return dtype, shape, tuple(strides)


def _resized(shape: _Shape, axes: Sequence[int], size: int = 1) -> _Shape:
    return tuple(size if at in axes else old for at, old in enumerate(shape))


def _runs(shape: _Shape, axes: Sequence[int]) -> list[list[int]]:
    """Return the runs of reduced axes that no other axis parts. Axes of size 1 do not count."""
    sized = [at for at, size in enumerate(shape) if size != 1]
    return [list(run) for is_reduced, run in groupby(sized, axes.__contains__) if is_reduced]


class _Recipe:
    """The stages of a reduction, and the scratch arrays between them, for operands of some form."""

    def __init__(self, operands: int) -> None:
        self.operands = operands
        self.stages: list[tuple[Stage, list[int]]] = []
        self.scratch: list[tuple[_Shape, DType]] = []

    def new(self, dtype: DType, shape: _Shape) -> _Operand:
        self.scratch.append((shape, dtype))
        return _Operand(self.operands + len(self.scratch) - 1, _dense(dtype, shape))

    def add(
        self,
        formula: Formula,
        outs: Sequence[_Operand],
        inputs: Sequence[_Operand],
        along: int | None = None,
        grouping: Grouping | None = None,
    ) -> None:
        sources, kinds = zip(*outs, *inputs, strict=True)
        self.stages.append((Stage(formula, len(outs), along, grouping, kinds), list(sources)))

    def merged(self, x: _Operand, shape: _Shape, run: list[int]) -> _Operand:
        """Return an operand with a run of axes as one, the last. It is copied if need be."""
        if type(x.kind) is not tuple:
            return x
        dtype, sizes, strides = x.kind
        sizes = (1,) * (len(shape) - len(sizes)) + sizes
        strides = (0,) * (len(shape) - len(strides)) + strides
        steps = [0 if sizes[at] == 1 else strides[at] for at in run]
        if any(steps[k - 1] != steps[k] * shape[run[k]] for k in range(1, len(run))):
            full = tuple(shape[at] if at in run else size for at, size in enumerate(sizes))
            self.add(unchanged, [copy := self.new(dtype, full)], [x])
            return self.merged(copy, shape, run)
        sizes = _resized(_resized(sizes, run), run[-1:], math.prod(shape[at] for at in run))
        return _Operand(x.source, (dtype, sizes, _resized(strides, run[-1:], steps[-1])))

    def grouped(
        self,
        formula: Formula,
        inputs: Sequence[_Operand],
        partials: Sequence[_Operand],
        shape: _Shape,
        grouping: Grouping,
        along: int | None,
        beside: Sequence[_Operand] = (),
    ) -> None:
        outs = [
            _Operand(source, (dtype, shape, strides)) for source, (dtype, _, strides) in partials
        ]
        self.add(formula, [*beside, *outs], inputs, along, grouping)


def _dtypes(formula: Formula, inputs: Sequence[_Operand]) -> list[DType]:
    dtypes = [x.kind[0] if type(x.kind) is tuple else np.dtype(x.kind) for x in inputs]
    terms = [node("term", compute_dtype(dtype), level=Level.ELEMENT) for dtype in dtypes]
    return [value.dtype for value in values_of(formula, *map(Value, terms))]


class _Form(NamedTuple):
    """A reduction's arguments, but for the operands."""

    formula: Formula
    axes: tuple[int, ...]
    fold: str | tuple[str, ...]
    finish: Formula | None
    along: int | None
    counts: tuple[int, int, int]
    """How many operands are results, are filled beside those, and are the formula's inputs."""


def _recipe(on_host: bool, form: _Form, *kinds: Any) -> _Recipe:
    formula, axes, fold, finish, along, counts = form
    given = [_Operand(at, kind) for at, kind in enumerate(kinds)]
    outs, beside, inputs, late = (
        given[sum(counts[:k]) : sum(counts[: k + 1]) if k < 3 else None] for k in range(4)
    )
    shape = np.broadcast_shapes(*(k[1] for _, k in (*beside, *inputs) if type(k) is tuple))
    if beside and not axes:  # a single line
        shape, axes, along = (1, *shape), (0,), None if along is None else along + 1
    dtypes, kept = _dtypes(formula, inputs)[len(beside) :], _resized(shape, axes)
    if any(math.prod(kind[1]) != math.prod(kept) for _, kind in outs):
        raise ValueError(f"reducing shape {shape} along {axes} does not fit the results' shapes")
    outs = [_Operand(source, _dense(kind[0], kept)) for source, kind in outs]
    folds = (fold,) * len(dtypes) if isinstance(fold, str) else fold
    recipe, runs = _Recipe(len(kinds)), _runs(shape, axes)
    if 0 in shape:
        zeros = _Folded(_Zeros(tuple(dtypes)), 0, folds, finish or unchanged, terms=0)
        recipe.add(zeros, outs, late)
        return recipe
    is_plain = finish is None and dtypes == [kind[0] for _, kind in outs]
    runs = runs or ([[axes[-1]]] if beside else [])
    while runs:
        run = runs.pop()
        inputs, beside = ([recipe.merged(x, shape, run) for x in xs] for xs in (inputs, beside))
        axis, rows = run[-1], math.prod(shape[at] for at in run)
        shape = _resized(_resized(shape, run), [axis], rows)
        is_inner = math.prod(shape[axis + 1 :]) == 1 and not beside
        depth = 1 if is_inner else _bundle(on_host, rows, math.prod(shape))
        in_bundles = depth > 1 or bool(beside)
        size = depth if in_bundles else rows if rows <= _LONGEST else _PIECE
        after = _resized(shape, [axis], -(-rows // size))
        if after == kept and not in_bundles:
            last = _Folded(formula, len(inputs), folds, finish or unchanged)
            recipe.add(last, outs, [*inputs, *late], axis)
            return recipe
        is_done = after == kept and is_plain
        partials = outs if is_done else [recipe.new(dtype, after) for dtype in dtypes]
        grouping = Grouping(axis, size, folds)
        if in_bundles:
            recipe.grouped(formula, inputs, partials, shape, grouping, along, beside)
        elif size < rows:
            recipe.grouped(
                _Folded(formula, len(inputs), folds), inputs, partials, shape, grouping, axis
            )
        else:
            recipe.add(_Folded(formula, len(inputs), folds), partials, inputs, axis)
        if is_done:
            return recipe
        formula, inputs, beside, along, shape = unchanged, partials, [], None, after
        runs = _runs(shape, axes)
    recipe.add(_Folded(formula, len(inputs), folds, finish or unchanged, 1), outs, [*inputs, *late])
    return recipe


@dataclass(frozen=True)
class _Zeros:
    dtypes: tuple[DType, ...]

    def __call__(self) -> tuple[Value, ...]:
        return tuple(typed(0, dtype) for dtype in self.dtypes)


@lru_cache(maxsize=1024)
def _binder(device: Device, form: tuple[Any, ...], *kinds: Any) -> Callable[[list[Any]], Call]:
    """Return what binds a reduction to operands of these kinds."""
    recipe = _recipe(device.is_host, _Form(*form), *kinds)
    stages = [stage.binder(device, sources) for stage, sources in recipe.stages]
    if len(stages) == 1 and not recipe.scratch:
        return stages[0]

    def bind(given: list[Any]) -> Call:
        operands = [*given, *starmap(device.scratch, recipe.scratch)]
        return in_turn(*[stage(operands) for stage in stages])

    return bind


def bind_reduction(
    device: Device,
    formula: Formula,
    out: Array | tuple[Array, ...],
    *inputs: Any,
    axes: Sequence[int],
    fold: str | tuple[str, ...] = "sum",
    finish: Formula | None = None,
    finish_inputs: Sequence[Any] = (),
    beside: Sequence[Array] = (),
    along: int | None = None,
) -> Call:
    """Return the call that fills `out` with the sums of `formula(*inputs)` over some axes.

    Inputs broadcast against each other, as for `bind_pointwise`. Each of the formula's values is
    summed in its own type, so half precision in float32. The formula must not use `index`.

    Args:
        out: One C-contiguous array or a tuple of them, with or without the reduced axes.
        fold: "sum", "min" or "max", for all the values or for each. See `line_fold`.
        finish: A formula from the totals and `finish_inputs` to the results. Arrays among those
            inputs broadcast to the totals, which have size 1 on the reduced axes.
        beside: C-contiguous arrays that the formula's first values fill, unreduced, in the same
            pass. `axes` must then be all but the last.
        along: With `beside`, the last axis, if the formula folds along it or uses `index`.
    """
    outs = out if type(out) is tuple else (out,)
    operands = [*outs, *beside, *inputs, *finish_inputs]
    form = formula, tuple(axes), fold, finish, along, (len(outs), len(beside), len(inputs))
    return _binder(device, form, *kinds_of(operands))(operands)
