"""Ops that repeat a tensor, or each of its elements."""

from functools import partial
from typing import Any

from dualopt.eager import shapes
from dualopt.eager.arguments import Sizes, checked
from dualopt.eager.dispatch import apply
from dualopt.eager.op import Op, like_input
from dualopt.eager.ops import reductions
from dualopt.eager.ops.creation import clone
from dualopt.eager.ops.indexing import as_index, gather, positions_along
from dualopt.eager.ops.layout import EXPAND, expand, flatten, reshape_to
from dualopt.eager.ops.scans import cumsum
from dualopt.eager.ops.sorting import searchsorted
from dualopt.eager.shapes import Dim, Shape, as_axis, as_int, as_shape, is_known
from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.copies import bind_copy
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Array


def _repeated(x: Tensor, times: Shape, *, each_element: bool) -> Tensor:
    """Return a copy with each axis so many times as long."""
    source: list[Dim] = []
    target: list[Dim] = []
    for size, count in zip(x._shape, times, strict=True):
        if is_known(count) and count == 1:
            source.append(size)
            target.append(size)
        else:
            source += (size, 1) if each_element else (1, size)
            target += (size, count) if each_element else (count, size)
    spread = clone(apply(EXPAND, reshape_to(x, tuple(source)), to=tuple(target)))
    sizes = zip(x._shape, times, strict=True)
    return reshape_to(spread, tuple(size if count == 1 else size * count for size, count in sizes))


@checked
def tile(x: Tensor, repeat_times: Any, name: str | None = None) -> Tensor:
    """Return copies of `x` side by side, `repeat_times[i]` along each of its last axes.

    If there are more numbers than axes, `x` gets new axes in front.

    >>> dualopt.tile(dualopt.to_tensor([1, 2]), [2, 2]).tolist()
    [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    times = as_shape(repeat_times)
    rank = max(x.ndim, len(times))
    x = reshape_to(x, shapes.padded(x._shape, rank))
    return _repeated(x, shapes.padded(times, rank), each_element=False)


@checked
def repeat(input: Tensor, repeats: Sizes) -> Tensor:
    """Return `tile(input, repeats)`, with the numbers as a list or one by one."""
    return tile(input, repeats)


def _negative(found: int) -> Exception:
    return ValueError(f"repeats must be at least 0, got {found}")


def _other_total(size: int, found: int) -> Exception:
    return ValueError(f"output_size is {size}, but the repeats add up to {found}")


def _bind_counts(device: Device, out: Array, counts: Array, total: Array, *, size: int) -> Call:
    return in_turn(
        device.range_check(counts, 0, 2**63 - 1, _negative),
        device.range_check(total, size, size + 1, partial(_other_total, size)),
        bind_copy(device, out, counts),
    )


_COUNTS = Op("checked_repeats", like_input, bind=_bind_counts)


def _by_counts(x: Tensor, counts: Tensor, axis: int, size: Dim | None) -> Tensor:
    length = x._shape[axis]
    if counts.ndim > 1 or (counts.size != 1 and shapes.differ(counts.size, length)):
        raise ValueError(
            f"repeats must be one number, or one for each of the {length} elements along the axis, "
            f"got shape {counts._shape}"
        )
    counts = apply(EXPAND, counts, to=(length,))
    total = reductions.sum(counts)
    if size is None:
        if total._device is None:
            raise ValueError(
                "repeat_interleave cannot know its result's size while a program is recorded. "
                "Pass output_size=, the sum of the repeats."
            )
        size = max(int(total), 0)
    ends = cumsum(apply(_COUNTS, counts, total, size=size))
    return gather(x, searchsorted(ends[:-1], positions_along(size, x), right=True), axis)


@checked
def repeat_interleave(
    x: Tensor,
    repeats: Any,
    axis: int | None = None,
    name: str | None = None,
    *,
    output_size: int | None = None,
) -> Tensor:
    """Return `x` with each element repeated in its place, along an axis or along `x` flattened.

    Args:
        repeats: A number, or a tensor with one for each element along the axis.
        output_size: The result's size along the axis. A program needs it for a tensor of repeats.

    >>> x = dualopt.to_tensor([7, 8])
    >>> x.repeat_interleave(2).tolist(), x.repeat_interleave(dualopt.to_tensor([1, 3])).tolist()
    ([7, 7, 8, 8], [7, 8, 8, 8])
    """
    x, axis = (flatten(x), 0) if axis is None else (x, as_axis(axis, x.ndim))
    size = None if output_size is None else as_shape([output_size])[0]
    if isinstance(repeats, Tensor | list | tuple) or getattr(repeats, "ndim", 0) > 0:
        return _by_counts(x, as_index(repeats, x), axis, size)
    count = as_int(repeats, "repeats")
    if is_known(count) and count < 0:
        raise _negative(count)
    times = tuple(count if at == axis else 1 for at in range(x.ndim))
    result = _repeated(x, times, each_element=True)
    if size is None:
        return result
    if shapes.differ(size, result._shape[axis]):
        raise _other_total(size, result._shape[axis])
    return reshape_to(result, (*x._shape[:axis], size, *x._shape[axis + 1 :]))


@checked
def broadcast_to(x: Tensor, shape: Any, name: str | None = None) -> Tensor:
    """Return `expand(x, shape)`."""
    return expand(x, shape)


@checked
def expand_as(x: Tensor, y: Tensor, name: str | None = None) -> Tensor:
    """Return a read-only view of `x`, broadcast to the shape of `y`."""
    return apply(EXPAND, x, to=y._shape)


@checked
def meshgrid(*args: Any, indexing: str | None = "ij", name: str | None = None) -> list[Tensor]:
    """Return each of some vectors, or of a list of them, repeated over the grid of them all.

    Args:
        indexing: With "ij" the vectors lie along the axes in order; "xy" swaps the first two.

    >>> [grid.tolist() for grid in dualopt.meshgrid(dualopt.arange(2), dualopt.arange(3))]
    [[[0, 0, 0], [1, 1, 1]], [[0, 1, 2], [0, 1, 2]]]
    """
    vectors = list(args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args)
    if not vectors or any(x.ndim > 1 for x in vectors):
        raise ValueError(f"meshgrid takes vectors, got shapes {[x.shape for x in vectors]}")
    if indexing not in ("ij", "xy", None):
        raise ValueError(f"indexing must be 'ij' or 'xy', got {indexing!r}")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    grid = tuple(vectors[axis].size for axis in axes)
    lines = (
        reshape_to(x, tuple(x.size if at == axis else 1 for at in range(len(grid))))
        for x, axis in zip(vectors, axes, strict=True)
    )
    return [clone(apply(EXPAND, line, to=grid)) for line in lines]
