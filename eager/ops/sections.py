"""Cutting a tensor into views: equal ones along an axis, or one between bounds."""

from collections.abc import Sequence
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import apply
from dualopt.eager.ops.layout import reshape_to
from dualopt.eager.ops.slicing import SLICE, WHOLE, split
from dualopt.eager.shapes import as_axis, as_int, differ, is_known, listed
from dualopt.eager.tensor import Tensor


@checked
def chunk(x: Tensor, chunks: int, axis: int = 0, name: str | None = None) -> list[Tensor]:
    """Cut `x` into `chunks` views of equal size. That number must divide the size of the axis.

    >>> [part.tolist() for part in dualopt.arange(4).chunk(2)]
    [[0, 1], [2, 3]]
    """
    return split(x, as_int(chunks, "chunks"), axis)


@checked
def unbind(input: Tensor, axis: int = 0) -> list[Tensor]:
    """Return a view for each position along an axis, without that axis.

    >>> [column.tolist() for column in dualopt.arange(4).reshape(2, 2).unbind(1)]
    [[0, 2], [1, 3]]
    """
    return unstack(input, axis)


@checked
def unstack(x: Tensor, axis: int = 0, num: int | None = None) -> list[Tensor]:
    """Do `unbind`. `num` is the size of the axis, for a program that declares it None."""
    axis = as_axis(axis, x.ndim)
    count = x._shape[axis] if num is None else as_int(num, "num")
    if not is_known(count):
        raise ValueError(
            f"axis {axis} of shape {x._shape} has a size that is known only when the program runs, "
            "so the number of results is unknown. Declare a fixed size, or call unstack(num=...)."
        )
    if differ(count, x._shape[axis]):
        raise ValueError(f"num is {count}, but axis {axis} has size {x._shape[axis]}")
    rest = x._shape[:axis] + x._shape[axis + 1 :]
    return [reshape_to(part, rest) for part in split(x, [1] * count, axis)] if count else []


@checked
def slice(input: Tensor, axes: Sequence[int], starts: Any, ends: Any) -> Tensor:
    """Return the view that runs from `starts[i]` up to `ends[i]` along each of `axes[i]`.

    >>> dualopt.slice(dualopt.arange(6).reshape(2, 3), [1], [-2], [9]).tolist()
    [[1, 2], [4, 5]]
    """
    chosen = [as_axis(axis, input.ndim) for axis in listed(axes)]
    firsts, lasts = ([as_int(x, "a slice's bound") for x in listed(b)] for b in (starts, ends))
    if not len(chosen) == len(set(chosen)) == len(firsts) == len(lasts):
        raise ValueError(
            f"slice needs distinct axes with a start and an end for each, got axes {chosen}, "
            f"starts {firsts} and ends {lasts}"
        )
    cuts = {axis: (a, b, None) for axis, a, b in zip(chosen, firsts, lasts, strict=True)}
    return apply(SLICE, input, key=tuple(cuts.get(axis, WHOLE) for axis in range(input.ndim)))
