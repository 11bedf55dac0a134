"""Sorting and searching. Values become integer keys first, so every device gives one order."""

from functools import cache
from typing import NamedTuple

import numpy as np

from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import apply
from dualopt.eager.op import Inferred, Op
from dualopt.eager.ops.creation import cast
from dualopt.eager.ops.indexing import positions_on_axis, take_along_axis
from dualopt.eager.ops.layout import contiguous, flatten, move_axis, reshape_to
from dualopt.eager.ops.operands import Operand, as_tensor, promoted
from dualopt.eager.ops.reductions import argmax, argmin, as_rank
from dualopt.eager.shapes import Dim, Spec, as_int, differ, is_known
from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call
from dualopt.kernels.copies import bind_fill
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOATS, INT32, INT64
from dualopt.kernels.ir.trace import Value, typed, where
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import Formula, bind_pointwise
from dualopt.kernels.tables import Table, Whole


def _rising(x: Value) -> Value:
    rank = as_rank("max", x + 0.0 if x.dtype.kind == "f" else x)  # the zeros tie
    return rank if rank.dtype == INT64 else rank.astype(INT32)


def _falling(x: Value) -> Value:
    return -1 - _rising(x)  # negation would overflow at the lowest integer


def _infer_keys(x: Spec, *, descending: bool) -> Inferred:
    return x.shape, INT64 if x.dtype.itemsize == 8 else INT32


def _bind_keys(device: Device, out: Array, x: Array, *, descending: bool) -> Call:
    return bind_pointwise(device, _falling if descending else _rising, out, x)


def _order(device: Device, out: Array, keys: Array) -> None:
    if out.size:
        out[...] = device.xp.argsort(keys, kind="stable")


_KEYS = Op("sort_keys", _infer_keys, bind=_bind_keys)
ARGSORT = Op("argsort", lambda keys: (keys.shape, INT64), _order)
"""The stable order of the last axis."""


@checked
def argsort(
    x: Tensor,
    axis: int = -1,
    descending: bool = False,
    stable: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return the int64 positions that sort `x` along an axis. NaN counts as the largest value.

    Equal values always keep their order, so `stable` is met either way.

    >>> dualopt.argsort(dualopt.to_tensor([2.0, 5.0, 2.0]), descending=True).tolist()
    [1, 0, 2]
    """
    if not x.ndim:
        return reshape_to(argsort(flatten(x), axis), ())
    keys = apply(_KEYS, move_axis(x, axis, -1), descending=bool(descending))
    return contiguous(move_axis(apply(ARGSORT, keys), -1, axis))


@checked
def sort(
    x: Tensor,
    axis: int = -1,
    descending: bool = False,
    stable: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return the values of `x` in the order of `argsort`."""
    if not x.ndim:
        return reshape_to(sort(flatten(x), axis), ())
    return take_along_axis(x, argsort(x, axis, descending), axis)


def _infer_lowest(keys: Spec, *, k: Dim) -> Inferred:
    size = keys.shape[-1]
    if is_known(k) and (k < 0 or (is_known(size) and k > size)):
        raise ValueError(f"k must be from 0 to the size of the axis, {size}, got {k}")
    return (*keys.shape[:-1], k), INT64


def _lowest(device: Device, out: Array, keys: Array, *, k: int) -> None:
    if not out.size:
        return
    if not device.is_host or keys.dtype != INT32 or keys.shape[-1] >= 2**32:
        out[...] = device.xp.argsort(keys, kind="stable")[..., :k]
        return
    # With its position in the low half no key has a tie, so an unstable selection will do.
    tagged = keys.astype(INT64) << 32 | np.arange(keys.shape[-1])
    tagged.partition(k - 1)
    out[...] = np.sort(tagged[..., :k]) & 0xFFFFFFFF


_LOWEST = Op("topk", _infer_lowest, _lowest)


def top_positions(x: Tensor, k: Dim, *, largest: bool) -> Tensor:
    """Return the first `k` positions that `argsort` gives for the last axis."""
    if k == 1 and x._shape[-1] != 0 and (largest or x._dtype not in FLOATS):  # argmin picks a NaN
        return (argmax if largest else argmin)(x, -1, keepdim=True)
    return apply(_LOWEST, apply(_KEYS, x, descending=largest), k=k)


class Selected(NamedTuple):
    """Some values of a tensor, and their positions along an axis."""

    values: Tensor
    indices: Tensor


@checked
def topk(
    x: Tensor,
    k: int,
    axis: int | None = None,
    largest: bool = True,
    sorted: bool = True,
    name: str | None = None,
) -> Selected:
    """Return the `k` largest or smallest values along an axis, or the last, and their indices.

    They always come in order, so `sorted` is met either way. Of equal values the earlier comes
    first, and NaN counts as the largest value.

    >>> values, indices = dualopt.topk(dualopt.to_tensor([1.0, 7.0, 4.0]), 2)
    >>> values.tolist(), indices.tolist()
    ([7.0, 4.0], [1, 2])
    """
    axis = -1 if axis is None else axis
    if not x.ndim:
        return Selected(*(reshape_to(part, ()) for part in topk(flatten(x), k, axis)))
    found = top_positions(move_axis(x, axis, -1), as_int(k, "k"), largest=bool(largest))
    indices = contiguous(move_axis(found, -1, axis))
    return Selected(take_along_axis(x, indices, axis), indices)


@cache
def _bisection(steps: int, right: bool) -> Formula:
    def formula(table: Table, key: Value, *row: Value) -> Value:
        count = typed(0, INT64)
        for step in reversed(range(steps)):
            further = count + (1 << step)
            last = table[(*row, further - 1)]
            is_past = (last <= key if right else last < key) & (further <= table.shape[-1])
            count = where(is_past, further, count)
        return count

    return formula


def _infer_search(table: Spec, keys: Spec, *rows: Spec, right: bool) -> Inferred:
    pairs = zip(table.shape[:-1], keys.shape, strict=False)
    if rows and (len(keys.shape) != len(table.shape) or any(differ(*pair) for pair in pairs)):
        raise ValueError(f"shapes {table.shape} and {keys.shape} may differ only in the last axis")
    return keys.shape, INT64


def _bind_search(
    device: Device, out: Array, table: Array, keys: Array, *rows: Array, right: bool
) -> Call:
    if not table.size or not out.size:
        return bind_fill(device, out, 0)
    steps = -(-table.shape[-1].bit_length() // 8) * 8  # so that most lengths share a kernel
    return bind_pointwise(device, _bisection(steps, right), out, Whole(table), keys, *rows)


_SEARCH = Op("searchsorted", _infer_search, bind=_bind_search)


@checked
def searchsorted(
    sorted_sequence: Tensor,
    values: Operand,
    out_int32: bool = False,
    right: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return how many elements of a rising sequence are below each value.

    Args:
        sorted_sequence: One sequence for all values, or one for each row of `values`.
        out_int32: Whether the result is int32 rather than int64.
        right: Whether equal elements count too.

    >>> dualopt.searchsorted(dualopt.to_tensor([1, 3, 5]), dualopt.to_tensor([3, 6])).tolist()
    [1, 3]
    """
    if not sorted_sequence.ndim:
        raise ValueError("searchsorted needs a sequence, got a 0-d tensor")
    both = promoted(sorted_sequence, as_tensor(values, sorted_sequence))
    table, keys = (apply(_KEYS, part, descending=False) for part in both)
    rows = [positions_on_axis(table, axis) for axis in range(table.ndim - 1)]
    found = apply(_SEARCH, table, keys, *rows, right=bool(right))
    return cast(found, INT32) if out_int32 else found
