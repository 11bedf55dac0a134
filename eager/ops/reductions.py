"""Ops that reduce axes."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dualopt.eager import shapes
from dualopt.eager.arguments import checked, published
from dualopt.eager.dispatch import apply
from dualopt.eager.op import Bind, Inferred, Op, each
from dualopt.eager.ops.arithmetic import divide, equal, where
from dualopt.eager.ops.creation import cast, float_dtype
from dualopt.eager.ops.layout import EXPAND, flatten, reshape_to
from dualopt.eager.ops.operands import as_float
from dualopt.eager.ops.pointwise import exp, isfinite, log, sqrt
from dualopt.eager.ops.ranges import check_number
from dualopt.eager.shapes import Axes, Spec, as_axes, as_axis, reduced_shape
from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    UINT8,
    UINT64,
    DTypeLike,
    as_dtype,
)
from dualopt.kernels.ir import trace
from dualopt.kernels.ir.access import index
from dualopt.kernels.ir.reductions import line_fold
from dualopt.kernels.ir.trace import Value
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import bind_pointwise, unchanged
from dualopt.kernels.reducing import bind_reduction

_Axes = tuple[int, ...]


def _infer(x: Spec, *, axes: _Axes, keepdim: bool) -> Inferred:
    return reduced_shape(x.shape, axes, keepdim), x.dtype


def _infer_extreme(x: Spec, *, axes: _Axes, keepdim: bool) -> Inferred:
    if 0 in [x.shape[axis] for axis in axes]:
        raise ValueError(f"an empty axis has no maximum or minimum, got shape {x.shape}")
    return _infer(x, axes=axes, keepdim=keepdim)


def _summand(x: Value) -> Value:
    """Integers add up as unsigned ones, which wrap around on every device."""
    return x if x.dtype.kind == "f" else x.astype(UINT64)


def _bind_sum(device: Device, out: Array, x: Array, *, axes: _Axes, keepdim: bool) -> Call:
    return bind_reduction(device, _summand, out, x, axes=axes)


def _bind_mean(device: Device, out: Array, x: Array, *, axes: _Axes, keepdim: bool) -> Call:
    count = math.prod([x.shape[axis] for axis in axes])
    return bind_reduction(
        device, unchanged, out, x, axes=axes, finish=operator.truediv, finish_inputs=[count]
    )


def _mirrored(bits: Value) -> Value:
    """Turn a float's bits, as a signed integer, into one that sorts as the float does, or back."""
    return trace.where(bits < 0, np.iinfo(bits.dtype).max - bits, bits)


def as_rank(fold: str, x: Value) -> Value:
    """Return an integer that sorts as `x` does, in which NaN is the most extreme value."""
    if x.dtype.kind != "f":
        return x.astype(UINT8) if x.dtype == BOOL else x
    rank = _mirrored(x.view(INT32 if x.dtype == FLOAT32 else INT64))
    return trace.where(trace.isnan(x), getattr(np.iinfo(rank.dtype), fold), rank)


def _ranked(rank: Value) -> Value:
    value = _mirrored(rank).view(FLOAT32 if rank.dtype == INT32 else FLOAT64)
    return trace.where(trace.isnan(value), math.nan, value)


def _bind_extreme(fold: str) -> Bind:
    formula = partial(as_rank, fold)

    def bind(device: Device, out: Array, x: Array, *, axes: _Axes, keepdim: bool) -> Call:
        finish = _ranked if x.dtype in FLOATS else None
        return bind_reduction(device, formula, out, x, axes=axes, fold=fold, finish=finish)

    return bind


def _with_axes(reduced: Tensor, x: Tensor, axes: _Axes) -> Tensor:
    return reshape_to(reduced, reduced_shape(x._shape, axes))


def _spread(g: Tensor, out: Tensor, x: Tensor, *, axes: _Axes, keepdim: bool) -> Tensor:
    return apply(EXPAND, _with_axes(g, x, axes), to=x._shape)


def _share_among_ties(g: Tensor, out: Tensor, x: Tensor, *, axes: _Axes, keepdim: bool) -> Tensor:
    hits = equal(x, _with_axes(out, x, axes))
    return where(hits, _with_axes(g, x, axes) / sum(hits, axes, keepdim=True), 0)


def _count(x: Tensor, axes: _Axes) -> Any:
    return shapes.count([x._shape[axis] for axis in axes])


SUM = Op("sum", _infer, gradient=each(_spread), bind=_bind_sum)
MEAN = Op(
    "mean",
    _infer,
    gradient=each(lambda g, out, x, **at: _spread(g / _count(x, at["axes"]), out, x, **at)),
    bind=_bind_mean,
)


def _reduce(op: Op, x: Tensor, axis: Axes, keepdim: bool) -> Tensor:
    return apply(op, x, axes=as_axes(axis, len(x._shape)), keepdim=bool(keepdim))


@checked
def sum(
    x: Tensor,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    keepdim: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return the sum over the given axes, or over all. Booleans and integers add up in int64."""
    if dtype is None:
        dtype = x._dtype if x._dtype in FLOATS else INT64
    return _reduce(SUM, cast(x, dtype), axis, keepdim)


@checked
def mean(
    x: Tensor,
    axis: Axes = None,
    keepdim: bool = False,
    name: str | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Return the mean over the given axes, or over all. `x` is first cast to a float `dtype`."""
    if dtype is not None:
        x = cast(x, float_dtype(dtype))
    return _reduce(MEAN, as_float(x), axis, keepdim)


def _reduction(op: Op, doc: str, dtype: DTypeLike | None = None) -> Callable[..., Tensor]:
    def function(
        x: Tensor, axis: Axes = None, keepdim: bool = False, name: str | None = None
    ) -> Tensor:
        return _reduce(op, x if dtype is None else cast(x, dtype), axis, keepdim)

    return published(function, op.name, doc)


MAX = Op("max", _infer_extreme, gradient=each(_share_among_ties), bind=_bind_extreme("max"))
max = _reduction(
    MAX,
    "Return the largest element over the given axes. Ties share the gradient.",
)
min = _reduction(
    Op("min", _infer_extreme, gradient=each(_share_among_ties), bind=_bind_extreme("min")),
    "Return the smallest element over the given axes. Ties share the gradient.",
)
amax, amin = max, min
all = _reduction(
    Op("all", _infer, bind=_bind_extreme("min")), "Return whether all are non-zero.", BOOL
)
any = _reduction(
    Op("any", _infer, bind=_bind_extreme("max")), "Return whether any is non-zero.", BOOL
)


def _position(which: str) -> Callable[..., Tensor]:
    fold = which.removeprefix("arg")

    def formula(x: Value) -> Value:
        rank = as_rank(fold, x + 0.0 if x.dtype.kind == "f" else x)  # the zeros tie
        hits = rank == line_fold(fold, rank)
        return line_fold("min", trace.where(hits, index(), np.iinfo(INT64).max))

    def bind(device: Device, out: Array, x: Array, *, axes: _Axes, keepdim: bool) -> Call:
        column = out.reshape(reduced_shape(x.shape, axes))
        return bind_pointwise(device, formula, column, x, along=axes[0])

    op = Op(which, lambda x, **attrs: (_infer_extreme(x, **attrs)[0], INT64), bind=bind)

    def function(
        x: Tensor,
        axis: int | None = None,
        keepdim: bool = False,
        dtype: DTypeLike = "int64",
        name: str | None = None,
    ) -> Tensor:
        length = x._shape[as_axis(axis, x.ndim)] if axis is not None and x.ndim else x.size
        if shapes.is_known(length) and length:
            check_number(length - 1, as_dtype(dtype), "the position")
        if axis is not None and x.ndim:
            return cast(_reduce(op, x, as_axis(axis, x.ndim), keepdim), dtype)
        found = cast(_reduce(op, flatten(x), 0, keepdim=False), dtype)
        return reshape_to(found, (1,) * x.ndim) if keepdim else found

    doc = f"Return the first position of the {which[3:]} along an axis, or of all."
    return published(function, which, doc)


argmax, argmin = _position("argmax"), _position("argmin")


@checked
def var(
    x: Tensor,
    axis: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return the variance, dividing by one less than the count if `unbiased`."""
    centered = x - mean(x, axis, keepdim=True)
    count = _count(x, as_axes(axis, x.ndim))
    return divide(sum(centered * centered, axis, keepdim=keepdim), count - int(unbiased))


@checked
def std(
    x: Tensor,
    axis: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return the square root of `var`."""
    return sqrt(var(x, axis, unbiased, keepdim))


@checked
def logsumexp(
    x: Tensor, axis: Axes = None, keepdim: bool = False, name: str | None = None
) -> Tensor:
    """Return `log(sum(exp(x)))` without overflow."""
    largest = max(x.detach(), axis, keepdim=True)
    shift = where(isfinite(largest), largest, 0)
    total = log(sum(exp(x - shift), axis, keepdim=True)) + shift
    return reshape_to(total, reduced_shape(x._shape, as_axes(axis, x.ndim), keepdim))
