"""A traced formula over arrays of any layouts, with broadcasting, as one generated kernel.

Axes that all operands walk alike are merged. The last one that is left is cut into lines, or,
for a formula that folds along an axis, that axis is the line. Sizes and strides are run-time
words, so a formula compiles once for each pattern of layouts, not for each shape.
"""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from itertools import compress
from operator import attrgetter, call
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dualopt.kernels.calls import Call, holding
from dualopt.kernels.codecs.plain import Plain
from dualopt.kernels.device import Device, LineLauncher
from dualopt.kernels.dtypes import FLOAT64, FLOATS, INT64, DType, compute_dtype
from dualopt.kernels.ir.access import index, word
from dualopt.kernels.ir.lines import LineKernel
from dualopt.kernels.ir.native import for_gpu
from dualopt.kernels.ir.nodes import Level, Node, Slot, node
from dualopt.kernels.ir.reductions import combined
from dualopt.kernels.ir.trace import Value, minimum, quotient, typed, where
from dualopt.kernels.launch import Array
from dualopt.kernels.settings import Scope
from dualopt.kernels.tables import Table, TableForm, Whole

Formula: TypeAlias = Callable[..., Any]
"""From traced values to a traced value, or to a tuple of them."""
Layout: TypeAlias = tuple[DType, tuple[int, ...], tuple[int, ...]]
"""An array's dtype, shape and strides in bytes."""

_NUMBERS, _WHOLE_NUMBERS = (np.generic, float, int), (int, np.integer, np.bool_)
layout_of, _form_of = attrgetter("dtype", "shape", "strides"), attrgetter("form")
_AS_FLOAT, _AS_WORD = struct.Struct("d"), struct.Struct("q")


class _Walk(Enum):
    """How an operand changes along a line."""

    NUMBER = "it is a word of the launch"
    WHOLE = "the formula says where it is read"
    FIXED = "one item serves the line"
    DENSE = "items lie side by side"
    STRIDED = "items lie a stride apart"


@dataclass(frozen=True)
class _Walked(Plain):
    """An array's items along a line."""

    place: Node | None = None

    def stored(self) -> Value:
        assert self.place is not None
        return Value(self.place)


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    whole = quotient(a, b)
    return whole, a - whole * b


class Grouping(NamedTuple):
    """Has a formula's last values folded over each `size` neighbours on an axis.

    Their results have one item there for each group, but a layout of the full size. If the axis
    is the line's, the formula does the folding.
    """

    axis: int
    size: int
    folds: tuple[str, ...]


class _Pattern(NamedTuple):
    """All that a kernel depends on besides its formula."""

    operands: tuple[tuple[Any, _Walk], ...]
    results: int
    outer: int
    """The number of axes around the line's, not counting one that is bundled."""
    cut: bool
    """Whether the line's axis is cut into several lines."""
    folds: tuple[str, ...]
    bundled: bool
    crosswise: bool
    on_gpu: bool


def unchanged(*values: Value) -> tuple[Value, ...]:
    """The formula that returns its inputs, as for a copy."""
    return values


def values_of(formula: Formula, *inputs: Value) -> tuple[Any, ...]:
    """Return a formula's values, be they one or several."""
    found = formula(*inputs)
    return found if isinstance(found, tuple) else (found,)


class _Tracing:
    """A kernel in the making. It asks for words in the order in which `_launcher` lists them."""

    def __init__(self, pattern: _Pattern) -> None:
        self.pattern, self.geometry = pattern, list[Slot]()
        rest, self.length = Value(node("line", INT64, level=Level.BLOCK)), self.word("width")
        self.row = Value(node("row", INT64, level=Level.BLOCK))
        self.bundle: tuple[Node, Node] | None = None
        if pattern.cut:
            span, pieces = self.word("span"), self.word("pieces")
            is_last = not (pattern.outer or pattern.bundled)
            rest, self.piece = (rest, rest) if is_last else _divmod(rest, pieces)
            self.first = self.piece * span
            self.length = minimum(self.length - self.first, span)
        self.positions = []
        for axis in range(pattern.outer):
            size, is_last = self.word("size"), axis == pattern.outer - 1 and not pattern.bundled
            rest, position = (rest, rest) if is_last else _divmod(rest, size)
            self.positions.append(position)
        if pattern.bundled:
            rows, depth = self.word("rows"), self.word("depth")
            self.group, self.top = rest, rest * depth
            self.bundle = (depth.node, minimum(rows - self.top, depth).node)

    def word(self, name: str) -> Value:
        self.geometry.append(Slot(f"{name} {len(self.geometry)}", INT64))
        return word(self.geometry[-1])

    def array(self, k: int) -> _Walked:
        pattern, (dtype, walk) = self.pattern, self.pattern.operands[k]
        is_grouped = pattern.results - len(pattern.folds) <= k < pattern.results
        terms = [position * self.word("stride") for position in self.positions]
        if pattern.bundled:
            terms.append((self.group if is_grouped else self.top + self.row) * self.word("stride"))
        stride = [self.word("step")] if walk is _Walk.STRIDED else []
        if is_grouped and not pattern.bundled:
            terms.append(self.piece * self.word("stride"))
        elif pattern.cut and walk is not _Walk.FIXED:
            terms.append(self.first * stride[0] if stride else self.first)
        offset = sum(terms[1:], terms[0]) if terms else typed(0, INT64)
        slot = Plain(f"operand {k}", dtype).slot
        level = Level.BLOCK if walk is _Walk.FIXED else Level.ELEMENT
        place = node("at", slot.dtype, *(v.node for v in (offset, *stride)), attr=slot, level=level)
        return _Walked(slot.name, dtype, offset, place)

    def kernel(self, formula: Formula) -> LineKernel:
        pattern, arrays, numbers, inputs = self.pattern, list[_Walked](), list[Slot](), list[Any]()

        def given_word(name: str) -> Value:
            numbers.append(Slot(f"given {name} {len(numbers)}", INT64))
            return word(numbers[-1])

        for k, (dtype, walk) in enumerate(pattern.operands):
            if walk is _Walk.WHOLE:
                inputs.append(Table("table", dtype, given_word))
            elif walk is _Walk.NUMBER:
                bits = given_word("number")
                number = bits.view(FLOAT64) if dtype in FLOATS else bits
                inputs.append(typed(number, compute_dtype(dtype)))
            else:
                arrays.append(self.array(k))
                inputs.append(arrays[-1].read())
        values = list(values_of(formula, *inputs[pattern.results :]))
        if pattern.bundled:
            for k, fold in enumerate(pattern.folds, pattern.results - len(pattern.folds)):
                values[k] = where(self.row == 0, values[k], combined(fold, inputs[k], values[k]))
        pairs = zip(arrays[: pattern.results], values, strict=True)
        kernel = LineKernel(
            "pointwise",
            tuple(store for array, value in pairs for store in array.write(value)),
            length=self.length.node,
            words=(*(array.slot for array in arrays), *numbers, *self.geometry),
            bundle=self.bundle,
            crosswise=pattern.crosswise,
        )
        if not pattern.cut:
            return kernel
        # Where lines are mere pieces, a formula's `index` is the position in the first result.
        return kernel.substituted({index().node: (index() + arrays[0].offset).node})


@lru_cache(maxsize=4096)
def pointwise_kernel(formula: Formula, pattern: _Pattern) -> LineKernel:
    """Trace `formula` for results and inputs that are walked in some pattern."""
    with Scope((for_gpu, pattern.on_gpu)):
        return _Tracing(pattern).kernel(formula)


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """Each array's stride, in items."""


def _axis(layouts: Sequence[Layout], shape: tuple[int, ...], axis: int) -> _Axis:
    at = axis - len(shape)
    strides = [
        0 if -at > len(sizes) or sizes[at] == 1 else strides[at] // dtype.itemsize
        for dtype, sizes, strides in layouts
    ]
    return _Axis(shape[at], tuple(strides))


def _axes(
    layouts: Sequence[Layout], shape: tuple[int, ...], along: int | None, apart: int | None
) -> list[_Axis]:
    """Return the axes to walk: the line's, then the others from the inside out, but for `apart`."""
    merged: list[_Axis] = []
    for at in reversed(range(len(shape))):
        if at not in (along, apart) and shape[at] != 1:
            new = _axis(layouts, shape, at)
            if merged and new.strides == tuple(merged[-1].size * s for s in merged[-1].strides):
                merged[-1] = _Axis(merged[-1].size * new.size, merged[-1].strides)
            else:
                merged.append(new)
    if along is not None and shape[along] != 1:
        return [_axis(layouts, shape, along), *merged]
    return merged if merged and along is None else [_Axis(1, (1,) * len(layouts)), *merged]


def _whole_shape(layouts: Sequence[Layout], results: int, along: int | None) -> tuple[int, ...]:
    shape = np.broadcast_shapes(*(shape for _, shape, _ in layouts))
    for _, result, _ in layouts[:results]:
        if len(result) != len(shape) or any(
            result[at] != size and at != along for at, size in enumerate(shape)
        ):
            raise ValueError(f"operands of shape {shape} do not fit a result of shape {result}")
    return shape


def _even_span(width: int, most: int) -> int:
    """Return a length of at most `most` that cuts a line into nearly equal, aligned pieces."""
    pieces = max(-(-width // most), 1)
    return min(max(-(-width // (pieces * 256)), 1) * 256, most)


@lru_cache(maxsize=1024)
def _launcher(
    device: Device,
    formula: Formula,
    results: int,
    along: int | None,
    grouping: Grouping | None,
    *operands: Any,
) -> tuple[LineLauncher, list[int]]:
    """Return the launcher for arrays' layouts and numbers' types, and the words that it keeps."""
    layouts = [given for given in operands if type(given) is tuple]
    shape, folds = _whole_shape(layouts, results, along), grouping.folds if grouping else ()
    bundled = grouping if grouping and grouping.axis != along else None
    line, *outer = _axes(layouts, shape, along, bundled.axis if bundled else None)
    lines, width = math.prod(axis.size for axis in outer), line.size
    words, cut = [width], along is None or (grouping is not None and not bundled)
    if cut:
        span = grouping.size if grouping and not bundled else _even_span(width, device.span)
        words += [span, pieces := -(-width // span)]
        lines, width = lines * pieces, min(width, span)
    words += [axis.size for axis in outer]
    around = list(outer)
    if bundled:
        around.append(_axis(layouts, shape, bundled.axis))
        words += [around[-1].size, bundled.size]
        lines *= -(-around[-1].size // bundled.size)
        width *= bundled.size if device.is_host else 1  # a CPU only judges the work by it
    walks, at = list[tuple[Any, _Walk]](), 0
    for given in operands:
        if type(given) is TableForm:
            walks.append((given, _Walk.WHOLE))
            continue
        if type(given) is not tuple:
            walks.append((np.dtype(given), _Walk.NUMBER))
            continue
        walk = {0: _Walk.FIXED, 1: _Walk.DENSE}.get(line.strides[at], _Walk.STRIDED)
        if 0 in given[1]:  # an empty array's strides mean nothing, and it has no item to read
            walk = _Walk.DENSE
        has_pieces = not bundled and results - len(folds) <= at < results
        words += [axis.strides[at] for axis in around]
        words += [line.strides[at]] if walk is _Walk.STRIDED or has_pieces else []
        walks.append((given[0], _Walk.FIXED if has_pieces else walk))
        at += 1
    crosswise = along is not None and math.prod(shape[along + 1 :]) > 1
    pattern = _Pattern(
        tuple(walks), results, len(outer), cut, folds, bool(bundled), crosswise, not device.is_host
    )
    lines *= not all(0 in sizes for _, sizes, _ in layouts[:results])
    return device.line_launcher(pointwise_kernel(formula, pattern), lines, width), words


def _as_word(number: Any) -> int:
    if isinstance(number, _WHOLE_NUMBERS):
        return (int(number) + 2**63) % 2**64 - 2**63
    return _AS_WORD.unpack(_AS_FLOAT.pack(number))[0]  # type: ignore[no-any-return]


class _Roles(NamedTuple):
    """What operands of some types are. Eager mode binds for every op, so it must not ask each."""

    readers: tuple[Callable[[Any], Any], ...]
    """Each gives its operand's kind."""
    is_array: tuple[bool, ...]
    others: tuple[int, ...]
    """The positions of numbers and of `Whole` arrays."""


@lru_cache(maxsize=1024)
def _roles(*types: type) -> _Roles:
    readers = tuple(
        type if issubclass(kind, _NUMBERS) else _form_of if kind is Whole else layout_of
        for kind in types
    )
    is_array = tuple(reader is layout_of for reader in readers)
    return _Roles(readers, is_array, tuple(at for at, it in enumerate(is_array) if not it))


def kinds_of(operands: Sequence[Any]) -> Iterator[Any]:
    """Yield what a kernel depends on: each array's `Layout`, and each number's type."""
    return map(call, _roles(*map(type, operands)).readers, operands)


class Stage(NamedTuple):
    """One launch. Its operands, the results first, are seen as `kinds` says."""

    formula: Formula
    results: int
    along: int | None
    grouping: Grouping | None
    kinds: tuple[Any, ...]

    def binder(self, device: Device, sources: Sequence[int]) -> Callable[[Sequence[Any]], Call]:
        """Return what binds the launch to the items at `sources`. A call keeps its arrays alive."""
        launcher, geometry = _launcher(device, *self[:4], *self.kinds)
        pairs = list(zip(sources, self.kinds, strict=True))
        arrays_at = [at for at, kind in pairs if type(kind) is tuple]
        numbers_at = [at for at, kind in pairs if type(kind) is not tuple]

        def bind(operands: Sequence[Any]) -> Call:
            arrays = list(map(operands.__getitem__, arrays_at))
            words = device.starts(arrays)
            for at in numbers_at:
                words.append(_as_word(operands[at]))
            return holding(launcher(*words, *geometry), arrays)

        return bind


def bind_pointwise(
    device: Device,
    formula: Formula,
    out: Array | tuple[Array, ...],
    *inputs: Any,
    along: int | None = None,
) -> Call:
    """Return the call that fills `out` with `formula(*inputs)`. It keeps the arrays alive.

    An input is an array that broadcasts to the shape of `out`, a `Whole` array, or a number.
    Changing a number compiles nothing. Half precision reaches the formula as float32.

    Args:
        out: An array, or a tuple with one for each value that the formula returns.
        along: An axis, counted from the front, along which the formula may fold and over which
            `index` counts. If a value is the same all along it, its array may have size 1 there.
    """
    outs = out if type(out) is tuple else (out,)
    operands = outs + inputs
    readers, is_array, others = _roles(*map(type, operands))
    words = device.starts(list(compress(operands, is_array)))
    for at in others:
        if type(x := operands[at]) is Whole:
            words += x.words(*device.starts([x.array]))
        else:
            words.append(_as_word(x))
    kinds = map(call, readers, operands)
    launcher, geometry = _launcher(device, formula, len(outs), along, None, *kinds)
    return holding(launcher(*words, *geometry), operands)
