"""Ops that reorder the axes of a tensor, or its elements along them."""

from collections.abc import Sequence

from dualopt.eager.arguments import Sizes, checked
from dualopt.eager.dispatch import apply
from dualopt.eager.ops.arithmetic import maximum
from dualopt.eager.ops.creation import clone, full_beside
from dualopt.eager.ops.indexing import gather, positions_along
from dualopt.eager.ops.layout import flatten, reshape_to, transpose
from dualopt.eager.ops.slicing import SLICE, WHOLE, concat
from dualopt.eager.shapes import Dim, as_axes, as_axis, as_int, is_known, listed
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import INT64


@checked
def permute(input: Tensor, dims: Sizes) -> Tensor:
    """Return `transpose(input, dims)`, with all the axes as a list or one by one."""
    return transpose(input, listed(dims))


@checked
def moveaxis(
    x: Tensor,
    source: int | Sequence[int],
    destination: int | Sequence[int],
    name: str | None = None,
) -> Tensor:
    """Return a view of `x` with some axes at new positions, and the others in their order.

    >>> dualopt.moveaxis(dualopt.ones([2, 3, 4]), 0, -1).shape
    [3, 4, 2]
    """
    old, new = ([as_axis(at, x.ndim) for at in listed(axes)] for axes in (source, destination))
    if not len(old) == len(set(old)) == len(new) == len(set(new)):
        raise ValueError(
            f"source and destination must list as many distinct axes, got {old} and {new}"
        )
    perm = [at for at in range(x.ndim) if at not in old]
    for position, axis in sorted(zip(new, old, strict=True)):
        perm.insert(position, axis)
    return transpose(x, perm)


@checked
def flip(x: Tensor, axis: int | Sequence[int], name: str | None = None) -> Tensor:
    """Return a copy of `x` with the elements in reverse order along the given axes.

    >>> dualopt.arange(3).flip(0).tolist()
    [2, 1, 0]
    """
    axes = as_axes(axis, x.ndim) if listed(axis) else ()
    key = tuple((None, None, -1) if at in axes else WHOLE for at in range(x.ndim))
    return clone(apply(SLICE, x, key=key))


def _rolled(x: Tensor, shift: Dim, axis: int) -> Tensor:
    size = x._shape[axis]
    if not is_known(size, shift):
        length = maximum(full_beside(x, (), size, INT64), 1)
        return reshape_to(gather(x, (positions_along(size, x) - shift) % length, axis), x._shape)
    before, cut = (slice(None),) * axis, -shift % max(size, 1)
    return concat([x[(*before, slice(cut, None))], x[(*before, slice(cut))]], axis)


@checked
def roll(
    x: Tensor,
    shifts: int | Sequence[int],
    axis: int | Sequence[int] | None = None,
    name: str | None = None,
) -> Tensor:
    """Return `x` shifted along axes, or flattened. What leaves at the end enters at the start.

    >>> dualopt.arange(4).roll(1).tolist()
    [3, 0, 1, 2]
    """
    if axis is None:
        return reshape_to(roll(flatten(x), shifts, 0), x._shape)
    if not len(listed(shifts)) == len(listed(axis)) > 0:
        raise ValueError(f"roll needs one shift for each axis, got {shifts!r} and {axis!r}")
    for shift, at in zip(listed(shifts), listed(axis), strict=True):
        x = _rolled(x, as_int(shift, "a shift"), as_axis(at, x.ndim))
    return x
