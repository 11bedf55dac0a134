"""Ops that return a tensor with new values at some positions. Gradients flow through them.

Values that meet at one position are combined in a fixed order, on every device.
"""

from collections.abc import Callable, Sequence
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.autocast import without_casts
from dualopt.eager.dispatch import apply
from dualopt.eager.ops.arithmetic import maximum, minimum, where
from dualopt.eager.ops.creation import cast, checked_cast, constant, ones_like, place_of
from dualopt.eager.ops.indexing import (
    TAKE,
    UNTAKE,
    along_axis,
    as_index,
    as_rows,
    by_last_axis,
    positions_along,
)
from dualopt.eager.ops.layout import EXPAND, flatten, held_to, move_axis, reshape_to
from dualopt.eager.ops.operands import Operand
from dualopt.eager.ops.slicing import concat
from dualopt.eager.ops.sorting import argsort
from dualopt.eager.shapes import Dim, as_axis, count, is_known
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import FLOAT64, FLOATS, INT64

_Combine = Callable[[Tensor, Tensor, Tensor], Tensor]
_COMBINE: dict[str, _Combine] = {
    "add": lambda x, y, counts: x + where(counts, y, False),
    "mul": lambda x, y, counts: x * where(counts, y, True),
    "amax": lambda x, y, counts: where(counts & ((y > x) | (y != y)), y, x),
    "amin": lambda x, y, counts: where(counts & ((y < x) | (y != y)), y, x),
}
"""`x` combined with `y` where that counts."""


def _by_row(column: Tensor, like: Tensor) -> Tensor:
    return reshape_to(column, column._shape + (1,) * (like.ndim - 1))


def _hits(x: Tensor, rows: Tensor) -> Tensor:
    """Return how often each row of `x` is named, in a shape that broadcasts to that of `x`."""
    return _by_row(apply(UNTAKE, ones_like(rows, FLOAT64), rows, to=x._shape[:1]), x)


def _running(values: Tensor, rows: Tensor, combine: _Combine, longest: Dim) -> Tensor:
    """Combine each value with the earlier ones of its row. `rows` is sorted."""
    at = positions_along(rows._shape[0], rows)
    for level in range((longest - 1).bit_length() if is_known(longest) else 32):
        earlier = maximum(at - (1 << level), 0)
        counts = (at >= 1 << level) & (apply(TAKE, rows, earlier) == rows)
        values = combine(values, apply(TAKE, values, earlier), _by_row(counts, values))
    return values


def _replaced(
    x: Tensor, rows: Tensor, values: Tensor, combine: _Combine | None, longest: Dim
) -> Tensor:
    """Return `x` with each named row replaced by the last of its values, or by all combined."""
    order = argsort(rows)
    rows, size = apply(TAKE, rows, order), x._shape[0]
    at = positions_along(rows._shape[0], rows)
    if combine is not None:
        values, order = _running(apply(TAKE, values, order), rows, combine, longest), at
    following = minimum(at + 1, rows._shape[0] - 1)
    is_last = (following == at) | (apply(TAKE, rows, following) != rows)
    # Only one term of each sum is not 0: the winner's number, counted from 1.
    winners = apply(UNTAKE, cast(where(is_last, order + 1, 0), FLOAT64), rows, to=(size,))
    source = where(winners > 0, cast(winners, INT64) + (size - 1), positions_along(size, x))
    return apply(TAKE, concat([x, values]), source)


def _reduced(
    x: Tensor, rows: Tensor, values: Tensor, reduce: str, include_self: bool, longest: Dim
) -> Tensor:
    if reduce == "assign":
        return _replaced(x, rows, values, None, longest)
    if reduce == "mean":
        wide = FLOAT64 if x._dtype in FLOATS else INT64
        total = _reduced(cast(x, wide), rows, cast(values, wide), "add", include_self, longest)
        terms = cast(maximum(_hits(x, rows) + int(include_self), 1), wide)
        mean = total / terms if wide == FLOAT64 else total // terms
        return cast(mean, x._dtype)
    if reduce == "add" and x._dtype in FLOATS:
        sums = apply(UNTAKE, values, rows, to=x._shape)
        return x + sums if include_self else where(_hits(x, rows) > 0, sums, x)
    found = _replaced(x, rows, values, _COMBINE[reduce], longest)
    return _COMBINE[reduce](x, found, _hits(x, rows) > 0) if include_self else found


def _scattered(
    x: Tensor,
    indices: Sequence[Tensor],
    values: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
    longest: Dim = None,
) -> Tensor:
    """Return `x` with `values` at `x[indices]`. At most `longest` of them meet at one position."""
    leading, rest = x._shape[: len(indices)], x._shape[len(indices) :]
    size = count(leading)
    numbers = apply(TAKE, reshape_to(positions_along(size, x), leading), *indices)
    rows = flatten(numbers)
    with without_casts():
        values = reshape_to(apply(EXPAND, values, to=numbers._shape + rest), rows._shape + rest)
        longest = rows._shape[0] if longest is None else longest
        found = _reduced(reshape_to(x, (size, *rest)), rows, values, reduce, include_self, longest)
    return reshape_to(found, x._shape)


def _as_values(values: Operand, x: Tensor) -> Tensor:
    if isinstance(values, Tensor):
        return checked_cast(values, x._dtype)
    return constant(values, x._dtype, place_of(x))


@checked
def put_along_axis(
    arr: Tensor,
    indices: Any,
    values: Operand,
    axis: int,
    reduce: str = "assign",
    include_self: bool = True,
    broadcast: bool = True,
) -> Tensor:
    """Return `arr` with `values` at the positions that `take_along_axis` would read.

    Args:
        values: A number, or a tensor that broadcasts to the shape of those positions.
        reduce: What becomes of values at one position: "assign" keeps the last, and "add", "mul",
            "mean", "amax" and "amin" combine them. Of equal extremes, one gets the gradient.
            A mean of integers is rounded down.
        include_self: Whether the element of `arr` is one of the values that are combined.
        broadcast: If False, `indices` names positions only in a corner of `arr`, of its own shape,
            and takes its values from that corner of `values`.

    >>> dualopt.zeros([2, 3]).put_along_axis(dualopt.to_tensor([[2], [0]]), 1.0, 1).tolist()
    [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    reduce = "mul" if reduce == "multiply" else reduce
    if reduce not in (known := ("assign", "mean", *_COMBINE)):
        raise ValueError(f"reduce must be one of {known}, got {reduce!r}")
    lookup, axis = along_axis(arr, indices, axis, broadcast=broadcast), as_axis(axis, arr.ndim)
    given, shape = _as_values(values, arr), lookup[axis]._shape
    if broadcast:  # to `arr`, but not `arr` to the indices, which could not be written
        to = (*arr._shape[:axis], shape[axis], *arr._shape[axis + 1 :])
        lookup[axis] = apply(EXPAND, lookup[axis], to=to)
    elif given.ndim == arr.ndim and given.size != 1:
        given = held_to(given[tuple(map(slice, shape))], shape, "put_along_axis")
    return _scattered(arr, lookup, given, reduce, include_self=include_self, longest=shape[axis])


@checked
def scatter(
    x: Tensor, index: Any, updates: Tensor, overwrite: bool = True, name: str | None = None
) -> Tensor:
    """Return `x` with row `index[i]` replaced by `updates[i]`.

    Args:
        overwrite: Whether a row that is named more than once gets its last update, or their sum.

    >>> dualopt.scatter(dualopt.ones([3]), [2, 2], dualopt.to_tensor([4.0, 5.0]), False).tolist()
    [1.0, 1.0, 9.0]
    """
    if not x.ndim:
        raise ValueError("scatter needs rows to replace, got a 0-d tensor")
    rows, values = as_rows(index, x, "scatter"), _as_values(updates, x)
    if rows.ndim and values.ndim:  # as in Paddle, there may be updates to spare
        values = values[: rows._shape[0]]
    values = held_to(values, rows._shape + x._shape[1:], "scatter")
    return _scattered(x, [rows], values, "assign" if overwrite else "add", include_self=False)


@checked
def scatter_nd_add(x: Tensor, index: Any, updates: Tensor, name: str | None = None) -> Tensor:
    """Return `x` with `updates` added at the positions that `gather_nd` would read.

    >>> dualopt.scatter_nd_add(dualopt.zeros([2]), [[1], [1]], dualopt.ones([2])).tolist()
    [0.0, 2.0]
    """
    indices = by_last_axis(x, index)
    shape = indices[0]._shape + x._shape[len(indices) :]
    return _scattered(x, indices, held_to(_as_values(updates, x), shape, "scatter_nd_add"), "add")


@checked
def index_add(
    x: Tensor, index: Any, axis: int, value: Tensor, alpha: float = 1, name: str | None = None
) -> Tensor:
    """Return `x` with `alpha` times slice `i` of `value` added to slice `index[i]`, along an axis.

    >>> dualopt.index_add(dualopt.zeros([3]), [0, 2, 2], 0, dualopt.ones([3])).tolist()
    [1.0, 0.0, 2.0]
    """
    if (rows := as_index(index, x)).ndim != 1:
        raise ValueError(f"index must have one axis, got shape {rows.shape}")
    axis = as_axis(axis, x.ndim)
    shape = x._shape[:axis] + rows._shape + x._shape[axis + 1 :]
    values = held_to(_as_values(value if alpha == 1 else value * alpha, x), shape, "index_add")
    found = _scattered(move_axis(x, axis, 0), [rows], move_axis(values, axis, 0), "add")
    return move_axis(found, 0, axis)
