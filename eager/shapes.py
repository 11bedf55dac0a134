"""Shapes, whose dimensions may be free while a program is recorded, and their arithmetic."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from operator import countOf
from typing import Any, NamedTuple, NoReturn, TypeAlias

from dualopt.kernels.dtypes import DType
from dualopt.kernels.settings import Setting

Dim: TypeAlias = Any
"""An int or a `FreeDim`. An op's inference may also give None, for a size that it cannot know."""

Shape: TypeAlias = tuple[Dim, ...]
Axes: TypeAlias = int | Sequence[int] | None


on_guess: Setting[Callable[[int | None], None] | None] = Setting("on_guess", None)
"""Is called when a free size is compared or hashed, with an answer that a run's real size may not
give. An op whose result depends on that answer passes the size for which it is wrong."""


class Spec(NamedTuple):
    """What inference needs to know of a tensor. An array serves as one too."""

    shape: Shape
    dtype: DType


COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def _lifted(op: str, *, reflected: bool = False) -> Callable[[FreeDim, Any], Any]:
    def method(self: FreeDim, other: Any) -> Any:
        if not isinstance(other, FreeDim | numbers.Real):
            return NotImplemented
        return FreeDim(op, other, self) if reflected else FreeDim(op, self, other)

    return method


class FreeDim:
    """A size that is known only when a program runs: an axis of a variable, or arithmetic on such.

    It can stand in shapes, in arithmetic with tensors, and in comparisons. It equals None and -1,
    as which it is declared.
    """

    __slots__ = ("args", "op")

    def __init__(self, op: str, *args: Any) -> None:
        self.op, self.args = op, args

    __add__, __radd__ = _lifted("add"), _lifted("add", reflected=True)
    __sub__, __rsub__ = _lifted("sub"), _lifted("sub", reflected=True)
    __mul__, __rmul__ = _lifted("mul"), _lifted("mul", reflected=True)
    __truediv__, __rtruediv__ = _lifted("truediv"), _lifted("truediv", reflected=True)
    __floordiv__, __rfloordiv__ = _lifted("floordiv"), _lifted("floordiv", reflected=True)
    __mod__, __rmod__ = _lifted("mod"), _lifted("mod", reflected=True)
    __pow__ = _lifted("pow")
    __lt__, __le__, __gt__, __ge__ = map(_lifted, COMPARISONS[:4])

    def __neg__(self) -> FreeDim:
        return FreeDim("neg", self)

    def __eq__(self, other: object) -> Any:
        if other is not self and (notify := on_guess.get()) is not None:
            notify(None)
        if other is self or other is None or (isinstance(other, int) and other == -1):
            return True
        is_size = isinstance(other, FreeDim | numbers.Real)
        return Guess(FreeDim("eq", self, other)) if is_size else NotImplemented

    def __ne__(self, other: object) -> Any:
        if other is not self and (notify := on_guess.get()) is not None:
            notify(None)
        if isinstance(equal := self.__eq__(other), Guess):
            return Guess(FreeDim("ne", self, other))
        return False if equal is True else equal

    def __hash__(self) -> int:
        if (notify := on_guess.get()) is not None:
            notify(None)
        return id(self)

    def __repr__(self) -> str:
        return "None"

    def __index__(self, *other: object) -> NoReturn:
        raise TypeError(
            "this size is declared None, and is known only when the program runs. It can stand in "
            "a shape, in arithmetic with tensors, and in the condition of "
            "static.nn.cond or while_loop. For Python's own if and for, declare a fixed size."
        )

    __bool__ = __float__ = __index__


class Guess(int):
    """What `==` and `!=` give for a free size. To Python it says that the two differ, as code that
    compares shapes expects. Ops and predicates use its `comparison`, which each run works out."""

    comparison: FreeDim

    def __new__(cls, comparison: FreeDim) -> Guess:
        guess = super().__new__(cls, comparison.op == "ne")
        guess.comparison = comparison
        return guess


def resolved(item: Any, shape_of: Callable[[Any], Shape]) -> Any:
    """Return an attribute with its free sizes worked out from the shapes of their variables."""
    if isinstance(item, FreeDim):
        if item.op == "axis":
            return shape_of(item.args[0])[item.args[1]]
        args = resolved(item.args, shape_of)
        size = sum(args) if item.op == "sum" else getattr(operator, item.op)(*args)
        if type(size) is int and size.bit_length() > 64:  # powers of powers would fill the memory
            raise ValueError("arithmetic on sizes gave a number of more than 64 bits")
        return size.comparison if type(size) is Guess else size  # the sizes may be free again
    return tuple(resolved(part, shape_of) for part in item) if type(item) is tuple else item


def size_sources(item: Any) -> Iterator[Any]:
    """Yield the variables on whose shapes an attribute depends."""
    if isinstance(item, FreeDim):
        yield from item.args[:1] if item.op == "axis" else size_sources(item.args)
    elif type(item) is tuple:
        for part in item:
            yield from size_sources(part)


def is_known(*dims: Dim) -> bool:
    """Return whether all of these sizes are numbers."""
    return countOf(map(type, dims), int) == len(dims)


def differ(a: Dim, b: Dim) -> bool:
    """Return whether two sizes are known to be different."""
    return type(a) is int and type(b) is int and a != b


def shapes_differ(a: Shape, b: Shape) -> bool:
    """Return whether two shapes are known to be different."""
    return len(a) != len(b) or any(map(differ, a, b))


def is_wildcard(dim: Dim) -> bool:
    """Return whether a size is the user's -1. A free size equals -1 too, but is not that."""
    return type(dim) is int and dim == -1


def count(shape: Sequence[Dim]) -> Dim:
    """Return the number of elements of a shape."""
    return shape[0] if len(shape) == 1 else math.prod(shape)


def total(sizes: Sequence[Dim]) -> Dim:
    """Return the sum of sizes. Free ones give one flat term, which resolves without recursion."""
    return sum(sizes) if is_known(*sizes) else FreeDim("sum", *sizes)


def as_int(value: Any, what: str) -> Dim:
    """Return an integer, or a free size, that the user gave as `what`."""
    if isinstance(value, FreeDim):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, got {value!r}") from None


def as_shape(shape: Any, *, lowest: int = 0) -> Shape:
    """Return a shape that the user gave as a list or as one size."""
    sizes = shape if hasattr(shape, "__iter__") and getattr(shape, "ndim", 1) > 0 else [shape]
    dims = tuple(as_int(size, "each size in a shape") for size in sizes)
    if any(type(dim) is int and dim < lowest for dim in dims):
        raise ValueError(f"sizes in a shape must be at least {lowest}, got {list(dims)}")
    return dims


def as_axis(axis: int, ndim: int) -> int:
    """Return an axis counted from the front."""
    if not -ndim <= as_int(axis, "an axis") < ndim:
        raise ValueError(f"axis must be in [{-ndim}, {ndim}), got {axis}")
    return operator.index(axis) % ndim


def listed(given: Any) -> list[Any]:
    """Return as a list what the user gave as one item, a sequence, an array or a tensor."""
    is_several = isinstance(given, Sequence) or getattr(given, "ndim", 0) > 0
    return list(given) if is_several else [given]


def as_axes(axes: Axes, ndim: int) -> tuple[int, ...]:
    """Return distinct axes in rising order. None and an empty list mean all of them."""
    given = [] if axes is None else listed(axes)
    if not given or (ndim == 0 and given in ([0], [-1])):
        return tuple(range(ndim))
    found = sorted(as_axis(axis, ndim) for axis in given)
    if len(set(found)) < len(found):
        raise ValueError(f"axes must be distinct, got {given}")
    return tuple(found)


def broadcast(*shapes: Shape) -> Shape:
    """Return the shape to which all of these broadcast."""
    result = shapes[0]
    for shape in shapes[1:]:
        if not shape or shape == result:
            continue
        rank = max(len(result), len(shape))
        merged = []
        for a, b in zip(padded(result, rank), padded(shape, rank), strict=True):
            if a is b or b == 1 or a == 1:
                merged.append(b if a == 1 else a)
            elif differ(a, b):
                raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
            else:
                merged.append(a if type(a) is int else b if type(b) is int else None)
        result = tuple(merged)
    return result


def padded(shape: Shape, rank: int) -> Shape:
    """Return a shape with ones in front, up to `rank`."""
    return (1,) * (rank - len(shape)) + shape


def reduced_shape(shape: Shape, axes: Sequence[int], keepdim: bool = True) -> Shape:
    """Return a shape with size 1 on some axes, or without those axes."""
    return tuple(
        [1 if at in axes else d for at, d in enumerate(shape) if keepdim or at not in axes]
    )
