"""Values that have another shape than their tensor's: one for each row, say, or a matrix's state.

They broadcast as NumPy's arrays do. A value's *extent* is its shape: `()` for one number, and None
for the tensor's own shape, whatever that is. No renderer sees any of this: `staging` turns it into
loads and stores at offsets.

| op | arguments | meaning |
|---|---|---|
| `axis_sum` | value | the sum along one of the last two axes; `attr` is the axis and the extent |
| `apply` | condition, values | if the condition holds, the function `attr()` runs on the values |
| `result` | an `apply` | one of its results; `attr` is which, and its extent |
"""

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from dualopt.kernels.dtypes import BOOL, FLOAT64, DType
from dualopt.kernels.ir.access import load
from dualopt.kernels.ir.nodes import FOLDS, Level, Node, Slot, node, ordered
from dualopt.kernels.ir.trace import Operand, TraceError, Value, typed

Shape: TypeAlias = tuple[int, ...]
Extent: TypeAlias = Shape | None


@dataclass(frozen=True)
class Shaped(Slot):
    """The slot of a C-contiguous array with some extent."""

    extent: Extent


def array(name: str, dtype: DType, extent: Extent) -> Value:
    """Return an item of the array in a slot."""
    if extent == ():
        return load(Slot(name, dtype), Level.TENSOR)
    return load(Slot(name, dtype) if extent is None else Shaped(name, dtype, extent), Level.ELEMENT)


def _broadcast(a: Shape, b: Shape) -> Shape:
    if a == b or not (a and b):
        return a or b
    if (
        a[:-2] != b[:-2]
        or len(a) != len(b)
        or not all(1 in pair or pair[0] == pair[1] for pair in zip(a, b, strict=True))
    ):
        raise TraceError(f"values of the shapes {list(a)} and {list(b)} cannot be combined")
    return np.broadcast_shapes(a, b)


def fits(extent: Extent, within: Extent, whole: Extent) -> bool:
    """Return whether a value can be stored in an array, for a tensor of the shape `whole`."""
    try:
        return _joined([extent, within], whole) == _joined([within], whole)
    except TraceError:
        return False


def _joined(parts: Iterable[Extent], whole: Extent) -> Extent:
    shapes = set(parts) - {()}
    if shapes <= {None}:
        return None if shapes else ()
    assert whole is not None
    shape: Shape = ()
    for part in shapes:
        shape = _broadcast(shape, whole if part is None else part)
    if None in shapes and shape != whole:
        raise TraceError(f"a parameter of shape {list(whole)} cannot take values of {list(shape)}")
    return None if shape == whole else shape


def extents(roots: Iterable[Node], whole: Extent) -> dict[Node, Extent]:
    """Return the extent of each node under the roots, for a tensor of the shape `whole`."""
    found: dict[Node, Extent] = {}
    for n in ordered(roots):
        if n.level is Level.TENSOR:
            found[n] = ()
        elif n.op in ("axis_sum", "result"):
            found[n] = _joined([n.attr[1]], whole)
        elif isinstance(n.attr, Shaped):
            found[n] = _joined([n.attr.extent], whole)
        elif n.op == "load" or n.op in FOLDS or not n.args:
            found[n] = None
        else:
            found[n] = _joined((found[arg] for arg in n.args), whole)
    return found


def extent_of(x: Operand, whole: Extent) -> Extent:
    """Return the extent of a traced value or a number."""
    return extents([x.node], whole)[x.node] if isinstance(x, Value) else ()


def size_of(extent: Extent) -> int | None:
    """Return how many items an extent has, unless it is the tensor's own."""
    return None if extent is None else math.prod(extent)


def axis_sum(x: Operand, axis: int, whole: Shape) -> Value:
    """Return the float64 sum along axis -1 or -2, which stays as an axis of size 1."""
    terms, shape = typed(x, FLOAT64), list(extent_of(x, whole) or whole)
    shape[axis] = 1
    attr = axis, tuple(shape)
    return Value(node("axis_sum", FLOAT64, terms.node, attr=attr, level=Level.ELEMENT))


def applied(
    function: object, when: Value, values: Sequence[Value], results: Sequence[tuple[DType, Extent]]
) -> list[Value]:
    """Return the results of a function that runs between kernels. They hold only `when`.

    The caller keeps the function alive. The table of all nodes would otherwise keep its owner.
    """
    arguments = (value.node for value in (when, *values))
    call = node("apply", BOOL, *arguments, attr=weakref.ref(function), level=Level.TENSOR)
    return [
        Value(node("result", dtype, call, attr=(k, extent), level=level))
        for k, (dtype, extent) in enumerate(results)
        for level in [Level.TENSOR if extent == () else Level.ELEMENT]
    ]
