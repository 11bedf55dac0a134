"""Running sums and products along an axis. Floats accumulate in float64, and are rounded once."""

import operator
from collections.abc import Iterator
from functools import partial

import numpy as np

from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import apply
from dualopt.eager.op import Bind, Op, each, like_input
from dualopt.eager.ops.creation import cast, clone, full_beside, full_like
from dualopt.eager.ops.layout import flatten, merged_last, reshape_to
from dualopt.eager.ops.slicing import concat, sliced
from dualopt.eager.shapes import Axes, as_axes, as_axis, reduced_shape
from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import NOTHING, Call, in_turn
from dualopt.kernels.copies import bind_copy, bind_into
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import BOOL, FLOAT64, FLOATS, INT64, UINT64, DType, DTypeLike
from dualopt.kernels.ir.trace import Value
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import Formula, bind_pointwise


def _accumulator(x: Array) -> DType:
    """Integers accumulate as unsigned ones, which wrap around on every device."""
    return FLOAT64 if x.dtype in FLOATS else UINT64


def _rounds(axis: int, length: int) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Yield the rounds of a Brent-Kung scan: which elements take in which earlier ones."""
    distances = [1 << level for level in range(length.bit_length() - 1)]
    up = [(2 * d - 1, d) for d in distances]
    down = [(3 * d - 1, d) for d in reversed(distances) if 3 * d <= length]
    before = (slice(None),) * axis
    for first, d in up + down:
        yield (*before, slice(first, length, 2 * d)), (*before, slice(first - d, length - d, 2 * d))


def _bind_scan(ufunc: np.ufunc, formula: Formula) -> Bind:
    def bind(device: Device, out: Array, x: Array, *, axis: int) -> Call:
        def scan(wide: Array) -> Call:
            if device.is_host:
                return partial(ufunc.accumulate, x, axis, wide.dtype, wide)
            # CuPy's own scan adds floats in an order that depends on timing.
            rounds = _rounds(axis, x.shape[axis])
            steps = [bind_pointwise(device, formula, wide[b], wide[a], wide[b]) for b, a in rounds]
            return in_turn(bind_copy(device, wide, x), *steps)

        return bind_into(device, out, _accumulator(x), scan) if out.size else NOTHING

    return bind


def _composed(
    factor: Value, term: Value, own_factor: Value, own_term: Value
) -> tuple[Value, Value]:
    return own_factor * factor, own_factor * term + own_term


def _bind_recurrence(
    device: Device, out: Array, factors: Array, terms: Array, *, axis: int
) -> Call:
    def scan(h: Array) -> Call:
        f = device.scratch(h.shape, FLOAT64)
        steps = [
            bind_pointwise(device, _composed, (f[b], h[b]), f[a], h[a], f[b], h[b])
            for b, a in _rounds(axis, h.shape[axis])
        ]
        return in_turn(bind_copy(device, f, factors), bind_copy(device, h, terms), *steps)

    return bind_into(device, out, FLOAT64, scan) if out.size else NOTHING


def _reversed(x: Tensor, axis: int) -> Tensor:
    return sliced(x, axis, (None, None, -1))


def _delayed(x: Tensor, axis: int, first: int) -> Tensor:
    """Return `x` moved one place along an axis, with a number in the first place."""
    start = full_like(sliced(x, axis, (None, 1, None)), first)
    return reshape_to(concat([start, sliced(x, axis, (None, -1, None))], axis), x._shape)


def _carried_back(g: Tensor, factors: Tensor, axis: int) -> Tensor:
    """Return `r[i] = g[i] + factors[i + 1] * r[i + 1]`. With no division, zeros are safe."""
    later = _delayed(_reversed(factors, axis), axis, 0)
    return _reversed(apply(_RECURRENCE, later, _reversed(g, axis), axis=axis), axis)


def _sum_gradient(g: Tensor, out: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return _reversed(apply(_CUMSUM, _reversed(g, axis), axis=axis), axis)


def _product_gradient(g: Tensor, out: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return _carried_back(g, x, axis) * _delayed(out, axis, 1)


def _recurrence_gradient(
    k: int, g: Tensor, out: Tensor, factors: Tensor, terms: Tensor, *, axis: int
) -> Tensor:
    carried = _carried_back(g, factors, axis)
    return carried if k else carried * _delayed(out, axis, 0)


_CUMSUM: Op = Op(
    "cumsum", like_input, gradient=each(_sum_gradient), bind=_bind_scan(np.add, operator.add)
)
_CUMPROD = Op(
    "cumprod",
    like_input,
    gradient=each(_product_gradient),
    bind=_bind_scan(np.multiply, operator.mul),
)
_RECURRENCE: Op = Op("recurrence", like_input, gradient=_recurrence_gradient, bind=_bind_recurrence)
"""`h[i] = factors[i] * h[i - 1] + terms[i]`, from `h[0] = terms[0]`."""


def _scanned(op: Op, x: Tensor, axis: int | None, dtype: DTypeLike) -> Tensor:
    if (x := cast(x, dtype))._dtype == BOOL:
        raise TypeError(f"{op.name}: dtype must be a type of numbers, got bool")
    if axis is None:
        return apply(op, flatten(x), axis=0)
    if not x.ndim:
        return reshape_to(apply(op, flatten(x), axis=as_axis(axis, 1)), ())
    return apply(op, x, axis=as_axis(axis, x.ndim))


@checked
def cumsum(
    x: Tensor, axis: int | None = None, dtype: DTypeLike | None = None, name: str | None = None
) -> Tensor:
    """Return `out[i] = x[0] + ... + x[i]` along an axis, or along `x` flattened.

    Args:
        dtype: What `x` is cast to first. By default booleans and integers add up in int64.

    >>> dualopt.cumsum(dualopt.to_tensor([[1, 2], [3, 4]]), axis=0).tolist()
    [[1, 2], [4, 6]]
    """
    default = x._dtype if x._dtype in FLOATS else INT64
    return _scanned(_CUMSUM, x, axis, default if dtype is None else dtype)


@checked
def cumprod(
    x: Tensor, dim: int | None = None, dtype: DTypeLike | None = None, name: str | None = None
) -> Tensor:
    """Return `out[i] = x[0] * ... * x[i]` along axis `dim`, or along `x` flattened.

    Args:
        dtype: What `x` is cast to first. By default it keeps its own, and booleans become int64.

    >>> dualopt.cumprod(dualopt.to_tensor([2, 3, 4]), 0).tolist()
    [2, 6, 24]
    """
    default = INT64 if x._dtype == BOOL else x._dtype
    return _scanned(_CUMPROD, x, dim, default if dtype is None else dtype)


@checked
def prod(
    x: Tensor,
    axis: Axes = None,
    keepdim: bool = False,
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> Tensor:
    """Return the product over the given axes, or over all. `dtype` is as in `cumprod`.

    >>> dualopt.prod(dualopt.to_tensor([[1, 2], [3, 4]]), axis=1).tolist()
    [2, 12]
    """
    axes = as_axes(axis, x.ndim)
    rows = merged_last(x, axes)
    one = full_beside(x, (*rows._shape[:-1], 1), 1)
    product = clone(sliced(cumprod(concat([one, rows], -1), -1, dtype), rows.ndim - 1, -1))
    return reshape_to(product, reduced_shape(x._shape, axes)) if keepdim else product
