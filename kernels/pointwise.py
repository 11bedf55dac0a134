"""A traced formula over arrays of any layouts, with broadcasting, as one generated kernel.

Axes that all operands walk alike are merged. The last one that is left is cut into lines, or,
for a formula that folds along an axis, that axis is the line. Sizes and strides are run-time
words, so a formula compiles once for each pattern of layouts, not for each shape.
"""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dualopt.kernels.calls import Call, holding
from dualopt.kernels.codecs.plain import Plain
from dualopt.kernels.device import Device, LineLauncher
from dualopt.kernels.dtypes import FLOAT64, FLOATS, INT64, DType, compute_dtype
from dualopt.kernels.ir.lines import LineKernel
from dualopt.kernels.ir.nodes import Level, Node, Slot, node
from dualopt.kernels.ir.trace import Value, index, minimum, typed, word
from dualopt.kernels.launch import Array
from dualopt.kernels.tables import Table, TableForm, Whole

Formula: TypeAlias = Callable[..., Value]

_NUMBERS = (np.generic, float, int)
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
    quotient = Value(node("div", INT64, a.node, b.node))
    return quotient, a - quotient * b


@lru_cache(maxsize=4096)
def pointwise_kernel(
    formula: Formula, operands: tuple[tuple[Any, _Walk], ...], outer: int, cut: bool
) -> LineKernel:
    """Trace `formula` for a result and its inputs, with `outer` axes around the line's.

    With `cut`, the last axis is cut into several lines.
    """
    geometry: list[Slot] = []

    def next_word(name: str) -> Value:
        geometry.append(Slot(f"{name} {len(geometry)}", INT64))
        return word(geometry[-1])

    rest, length, first = Value(node("line", INT64, level=Level.BLOCK)), next_word("width"), None
    if cut:
        span, pieces = next_word("span"), next_word("pieces")
        rest, piece = _divmod(rest, pieces) if outer else (rest, rest)
        first = piece * span
        length = minimum(length - first, span)
    positions = []
    for axis in range(outer):
        size = next_word("size")
        rest, position = _divmod(rest, size) if axis < outer - 1 else (rest, rest)
        positions.append(position)

    arrays: dict[int, _Walked] = {}
    numbers: dict[int, Value | Table] = {}
    given: list[Slot] = []

    def given_word(name: str) -> Value:
        given.append(Slot(f"{name} {len(given)}", INT64))
        return word(given[-1])

    for k, (dtype, walk) in enumerate(operands):
        if walk is _Walk.WHOLE:
            numbers[k] = Table("table", dtype, given_word)
            continue
        if walk is _Walk.NUMBER:
            bits = given_word("number")
            numbers[k] = typed(
                bits.view(FLOAT64) if dtype in FLOATS else bits, compute_dtype(dtype)
            )
            continue
        terms = [position * next_word("stride") for position in positions]
        stride = [next_word("step")] if walk is _Walk.STRIDED else []
        if first is not None and walk is not _Walk.FIXED:
            terms.append(first * stride[0] if stride else first)
        offset = sum(terms[1:], terms[0]) if terms else typed(0, INT64)
        slot = Plain(f"operand {k}", dtype).slot
        level = Level.BLOCK if walk is _Walk.FIXED else Level.ELEMENT
        place = node("at", slot.dtype, *(v.node for v in (offset, *stride)), attr=slot, level=level)
        arrays[k] = _Walked(slot.name, dtype, offset, place)

    inputs = [numbers[k] if k in numbers else arrays[k].read() for k in range(1, len(operands))]
    kernel = LineKernel(
        "pointwise",
        tuple(arrays[0].write(formula(*inputs))),
        length=length.node,
        words=(*(array.slot for array in arrays.values()), *given, *geometry),
    )
    # Where lines are mere pieces, a formula's `index` is the position in the whole result.
    return kernel.substituted({index().node: (index() + arrays[0].offset).node}) if cut else kernel


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """Each array's stride, in items."""


_Layout: TypeAlias = tuple[DType, tuple[int, ...], tuple[int, ...]]


def _axes(layouts: Sequence[_Layout], along: int | None) -> list[_Axis]:
    """Return the axes to walk: the line's, then the others from the inside out."""
    shape = np.broadcast_shapes(*(shape for _, shape, _ in layouts))
    result = layouts[0][1]
    if len(result) != len(shape) or any(
        result[at] != size and at != along for at, size in enumerate(shape)
    ):
        raise ValueError(f"operands of shape {shape} do not fit a result of shape {result}")

    def axis(at: int) -> _Axis:
        strides = [
            0 if -at > len(sizes) or sizes[at] == 1 else strides[at] // dtype.itemsize
            for dtype, sizes, strides in layouts
        ]
        return _Axis(shape[at], tuple(strides))

    merged: list[_Axis] = []
    for at in reversed(range(len(shape))):
        if at != along and shape[at] != 1:
            new = axis(at - len(shape))
            if merged and new.strides == tuple(merged[-1].size * s for s in merged[-1].strides):
                merged[-1] = _Axis(merged[-1].size * new.size, merged[-1].strides)
            else:
                merged.append(new)
    if along is not None and shape[along] != 1:
        return [axis(along - len(shape)), *merged]
    return merged if merged and along is None else [_Axis(1, (1,) * len(layouts)), *merged]


@lru_cache(maxsize=1024)
def _launcher(
    device: Device, formula: Formula, along: int | None, *operands: Any
) -> tuple[LineLauncher, list[int]]:
    """Return the launcher for arrays' layouts and numbers' types, and the words that it keeps."""
    line, *outer = _axes([given for given in operands if type(given) is tuple], along)
    lines, width = math.prod(axis.size for axis in outer), line.size
    words = [width]
    if along is None:
        pieces, width = -(-width // device.span), min(width, device.span)
        words += [device.span, pieces]
        lines *= pieces
    words += [axis.size for axis in outer]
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
            walk, lines = _Walk.DENSE, lines if at else 0
        words += [axis.strides[at] for axis in outer]
        words += [line.strides[at]] if walk is _Walk.STRIDED else []
        walks.append((given[0], walk))
        at += 1
    kernel = pointwise_kernel(formula, tuple(walks), len(outer), along is None)
    return device.line_launcher(kernel, lines, width), words


def _as_word(number: Any) -> int:
    if isinstance(number, int | np.integer | np.bool_):
        return (int(number) + 2**63) % 2**64 - 2**63
    return _AS_WORD.unpack(_AS_FLOAT.pack(number))[0]  # type: ignore[no-any-return]


def bind_pointwise(
    device: Device, formula: Formula, out: Array, *inputs: Any, along: int | None = None
) -> Call:
    """Return the call that fills `out` with `formula(*inputs)`. It keeps the arrays alive.

    An input is an array that broadcasts to the shape of `out`, a `Whole` array, or a number.
    Changing a number compiles nothing. Half precision reaches the formula as float32.

    Args:
        along: An axis, counted from the front, along which the formula may fold and over which
            `index` counts. If its value is the same all along it, `out` may have size 1 there.
    """
    arrays, numbers, kinds = [], [], list[Any]()
    for x in (out, *inputs):
        if isinstance(x, _NUMBERS):
            numbers.append(_as_word(x))
            kinds.append(type(x))
        elif type(x) is Whole:
            numbers += x.words(*device.starts([x.array]))
            kinds.append(x.form)
        else:
            arrays.append(x)
            kinds.append((x.dtype, x.shape, x.strides))
    launcher, geometry = _launcher(device, formula, along, *kinds)
    return holding(launcher(*device.starts(arrays), *numbers, *geometry), (out, inputs))


def run_pointwise(
    device: Device, formula: Formula, out: Array, *inputs: Any, numbers: Sequence[float] = ()
) -> None:
    """Fill `out` with `formula(*inputs, *numbers)`, as `bind_pointwise` describes."""
    bind_pointwise(device, formula, out, *inputs, *numbers)()
