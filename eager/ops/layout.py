"""Ops that rearrange elements, as views wherever the layout allows."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from dualopt.eager import shapes
from dualopt.eager.arguments import Separate, Sizes, checked
from dualopt.eager.dispatch import apply
from dualopt.eager.lines import LineForm
from dualopt.eager.op import Inferred, Op, each, in_shape_to, like_input
from dualopt.eager.shapes import (
    Axes,
    Shape,
    Spec,
    as_axes,
    as_axis,
    as_shape,
    differ,
    is_known,
    is_wildcard,
    listed,
    on_guess,
    shapes_differ,
)
from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call
from dualopt.kernels.copies import bind_copy
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import unchanged
from dualopt.kernels.reducing import bind_reduction


def _infer_reshape(x: Spec, *, to: Shape) -> Inferred:
    if is_known(*x.shape, *to) and -1 not in to and math.prod(to) == math.prod(x.shape):
        return tuple(to), x.dtype
    inferred = [at for at, dim in enumerate(to) if is_wildcard(dim)]
    if len(inferred) > 1:
        raise ValueError(f"only one size can be -1, got {list(to)}")
    rest = [dim for at, dim in enumerate(to) if at not in inferred]
    have = list(x.shape)
    for dim in list(rest):
        if not is_known(dim) and dim in have:  # a free size on both sides cancels out
            have.remove(dim)
            rest.remove(dim)
    missing = None
    if is_known(*have, *rest):
        total, given = math.prod(have), math.prod(rest)
        if (given == 0 or total % given) if inferred else total != given:
            raise ValueError(f"shape {x.shape} cannot become {list(to)}")
        missing = total // max(given, 1)
    return tuple(missing if at in inferred else dim for at, dim in enumerate(to)), x.dtype


def _reshape_view(device: Device, shape: Shape, x: Array, *, to: Shape) -> Array | None:
    if x.flags.c_contiguous or [d for d in x.shape if d != 1] == [d for d in shape if d != 1]:
        return x.reshape(shape)
    return None


def _bind_reshape(device: Device, out: Array, x: Array, *, to: Shape) -> Call:
    return bind_copy(device, out.reshape(x.shape), x)


RESHAPE = Op(
    "reshape",
    _infer_reshape,
    bind=_bind_reshape,
    gradient=each(lambda g, out, x, to: reshape_to(g, x._shape)),
    view=_reshape_view,
)


def reshape_to(x: Tensor, shape: Shape) -> Tensor:
    """Reshape, where a size of 0 means 0."""
    return apply(RESHAPE, x, to=shape)


def held_to(x: Tensor, shape: Shape, user: str) -> Tensor:
    """Return `x`, which must have this shape. Free sizes are checked when the program runs."""
    if shapes_differ(x._shape, shape):
        raise ValueError(f"{user} needs an operand of shape {list(shape)} here, got {x.shape}")
    for at, size in enumerate(shape):  # one at a time, or [2, 3] would pass for [3, 2]
        if size is not x._shape[at] and not is_known(size, x._shape[at]):
            x = reshape_to(x, (*x._shape[:at], size, *x._shape[at + 1 :]))
    return x


@checked
def reshape(x: Tensor, shape: Sizes, name: str | None = None) -> Tensor:
    """Return `x` in another shape. A size of -1 is worked out, and 0 keeps that axis's size.

    >>> dualopt.ones([4, 6]).reshape([-1, 3]).shape, dualopt.ones(4, 6).reshape(-1, 3).shape
    ([8, 3], [8, 3])
    """
    dims = as_shape(shape, lowest=-1)
    keeps = [at < x.ndim and dim == 0 and x.size != 0 for at, dim in enumerate(dims)]
    return reshape_to(x, tuple(x._shape[at] if keeps[at] else dim for at, dim in enumerate(dims)))


@checked
def view(x: Tensor, shape_or_dtype: Sizes, name: str | None = None) -> Tensor:
    """Return `x` in another shape, on the same memory where its layout allows. -1 is worked out."""
    if isinstance(shape_or_dtype, str | np.dtype):
        raise TypeError("view cannot read a tensor's bits as another dtype. Convert with astype().")
    return reshape_to(x, as_shape(shape_or_dtype, lowest=-1))


@checked
def flatten(x: Tensor, start_axis: int = 0, stop_axis: int = -1, name: str | None = None) -> Tensor:
    """Return `x` with the axes from `start_axis` to `stop_axis`, both included, made one."""
    shape = x._shape or (1,)
    start, stop = as_axis(start_axis, len(shape)), as_axis(stop_axis, len(shape)) + 1
    if start >= stop:
        raise ValueError(f"start_axis {start_axis} comes after stop_axis {stop_axis}")
    return reshape_to(x, (*shape[:start], shapes.count(shape[start:stop]), *shape[stop:]))


@checked
def squeeze(x: Tensor, axis: Axes = None, name: str | None = None) -> Tensor:
    """Return `x` without its axes of size 1, or without those of them that `axis` lists."""
    axes = as_axes(axis, x.ndim)
    if (notify := on_guess.get()) is not None and not is_known(*(x._shape[at] for at in axes)):
        notify(1)  # a free axis stays
    return reshape_to(x, tuple(d for at, d in enumerate(x._shape) if not (at in axes and d == 1)))


@checked
def unsqueeze(x: Tensor, axis: int | Sequence[int], name: str | None = None) -> Tensor:
    """Return `x` with a new axis of size 1 at each given position, inserted in turn."""
    shape = x.shape
    for position in listed(axis):
        shape.insert(as_axis(position, len(shape) + 1), 1)
    return reshape_to(x, tuple(shape))


def _inverse(perm: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


TRANSPOSE: Op = Op(
    "transpose",
    lambda x, perm: (tuple([x.shape[axis] for axis in perm]), x.dtype),
    gradient=each(lambda g, out, x, perm: apply(TRANSPOSE, g, perm=_inverse(perm))),
    view=lambda device, shape, x, perm: x.transpose(perm),
)


@checked
def transpose(x: Tensor, perm: Sizes, name: str | None = None) -> Tensor:
    """Return a view of `x` whose axis `i` is axis `perm[i]` of `x`.

    Two axes as separate arguments are swapped.

    >>> x = dualopt.ones([2, 3, 4])
    >>> x.transpose([2, 0, 1]).shape, x.transpose(0, -1).shape
    ([4, 2, 3], [4, 3, 2])
    """
    if isinstance(perm, Separate):
        if len(perm) > 2:
            raise TypeError(f"transpose takes a list of all axes, or two axes to swap, got {perm}")
        first, second = (as_axis(axis, x.ndim) for axis in perm)
        perm = [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)]
    axes = tuple(as_axis(axis, x.ndim) for axis in perm)
    if sorted(axes) != list(range(x.ndim)):
        raise ValueError(f"perm must list each of the {x.ndim} axes once, got {list(perm)}")
    return apply(TRANSPOSE, x, perm=axes)


def reverse_axes(x: Tensor) -> Tensor:
    """A view with the axes in reverse order."""
    return apply(TRANSPOSE, x, perm=tuple(range(x.ndim))[::-1])


@checked
def t(input: Tensor, name: str | None = None) -> Tensor:
    """Return a matrix transposed, and a vector as it is."""
    if input.ndim > 2:
        raise ValueError(f"t() takes at most 2 axes, got shape {input.shape}. Use transpose().")
    return reverse_axes(input)


def swap_last_axes(x: Tensor) -> Tensor:
    """A view with the last two axes swapped."""
    ndim = len(x._shape)
    return x if ndim < 2 else apply(TRANSPOSE, x, perm=(*range(ndim - 2), ndim - 1, ndim - 2))


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    """Return a view of `x` with one axis moved to another position."""
    perm = list(range(x.ndim))
    perm.insert(as_axis(destination, x.ndim), perm.pop(as_axis(source, x.ndim)))
    return x if perm == sorted(perm) else apply(TRANSPOSE, x, perm=tuple(perm))


def merged_last(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Return `x` with some of its axes merged into one, which comes last."""
    others = [at for at in range(x.ndim) if at not in axes]
    merged = shapes.count([x._shape[at] for at in axes])
    moved = apply(TRANSPOSE, x, perm=(*others, *axes))
    return reshape_to(moved, (*(x._shape[at] for at in others), merged))


def _infer_expand(x: Spec, *, to: Shape) -> Inferred:
    pairs = zip(shapes.padded(x.shape, len(to)), to, strict=False)
    if len(x.shape) > len(to) or any(have != 1 and differ(have, want) for have, want in pairs):
        raise ValueError(f"shape {x.shape} does not broadcast to {to}")
    return to, x.dtype


def _expand(device: Device, shape: Shape, x: Array, *, to: Shape) -> Array:
    # Where nothing is repeated the view stays writable, on each device alike.
    return x.reshape(shape) if math.prod(shape) == x.size > 0 else device.xp.broadcast_to(x, shape)


EXPAND = Op(
    "expand",
    _infer_expand,
    gradient=each(lambda g, out, x, to: sum_to(g, x._shape)),
    view=_expand,
)


@checked
def expand(x: Tensor, shape: Sizes, name: str | None = None) -> Tensor:
    """Return a read-only view of `x`, broadcast to `shape`. A size of -1 keeps that axis's size."""
    dims = as_shape(shape, lowest=-1)
    pairs = zip(shapes.padded(x._shape, len(dims)), dims, strict=False)
    return apply(EXPAND, x, to=tuple(have if is_wildcard(d) else d for have, d in pairs))


@lru_cache(maxsize=1024)
def _stretched_axes(shape: Shape, to: Shape) -> tuple[int, ...]:
    return tuple(at for at, dim in enumerate(shapes.padded(to, len(shape))) if dim != shape[at])


def _bind_sum_to(device: Device, out: Array, x: Array, *, to: Shape) -> Call:
    return bind_reduction(device, unchanged, out, x, axes=_stretched_axes(x.shape, out.shape))


def _column_sums(x: Spec, *, to: Shape) -> LineForm | None:
    is_bias = len(x.shape) > 1 and x.shape != to and to[-1:] == x.shape[-1:]
    if not (is_bias and math.prod(to) == to[-1] > 1):
        return None
    return LineForm(unchanged, summed=(x.dtype,), whole_lines=False)


SUM_TO = Op(
    "sum_to",
    in_shape_to,
    gradient=each(lambda g, out, x, to: apply(EXPAND, g, to=x._shape)),
    view=lambda device, shape, x, to: x if x.shape == shape else None,
    bind=_bind_sum_to,
    lines=_column_sums,
)


def sum_to(gradient: Tensor, shape: Shape) -> Tensor:
    """Undo broadcasting: sum a gradient over the axes that `shape` was stretched along."""
    return gradient if gradient._shape == shape else apply(SUM_TO, gradient, to=shape)


CONTIGUOUS = Op(
    "contiguous",
    like_input,
    bind=bind_copy,
    gradient=each(lambda g, out, x: g),
    view=lambda device, shape, x: x if device.is_dense(x) else None,
)


def contiguous(x: Tensor) -> Tensor:
    """Return `x` on writable, C-contiguous memory: its own if that is so, and else a copy."""
    if x.stop_gradient and x._device is not None and x._device.is_dense(x._data):
        return x
    return apply(CONTIGUOUS, x)
