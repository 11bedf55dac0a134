"""Ops whose result's size depends on values. Only eager mode can run them."""

from itertools import compress
from typing import Any

import numpy as np

from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import apply
from dualopt.eager.ops.creation import constant
from dualopt.eager.ops.layout import EXPAND, flatten
from dualopt.eager.ops.operands import as_tensor
from dualopt.eager.shapes import as_axis, broadcast
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import BOOL, INTEGERS, DTypeLike, as_dtype, compute_dtype


@checked
def nonzero(x: Tensor, as_tuple: bool = False) -> Any:
    """Return the int64 positions of the elements that are not zero, in eager mode.

    Args:
        as_tuple: Whether to return a vector for each axis, or else a row for each element.

    >>> dualopt.nonzero(dualopt.to_tensor([[0, 3], [4, 0]])).tolist()
    [[0, 1], [1, 0]]
    """
    found = np.argwhere(x.numpy() != 0).astype(np.int64)
    return tuple(as_tensor(axis, x) for axis in found.T) if as_tuple else as_tensor(found, x)


@checked
def masked_select(x: Tensor, mask: Tensor, name: str | None = None) -> Tensor:
    """Return a vector of the elements where a bool mask holds, in eager mode. The two broadcast.

    >>> x = dualopt.to_tensor([1, 5, 7])
    >>> x.masked_select(x > 2).tolist()
    [5, 7]
    """
    if (mask := as_tensor(mask, x))._dtype != BOOL:
        raise TypeError(f"masked_select: the mask must be bool, got {mask.dtype.name}")
    shape = broadcast(x._shape, mask._shape)
    return flatten(apply(EXPAND, x, to=shape))[np.broadcast_to(mask.numpy(), shape).ravel()]


@checked
def unique(
    x: Tensor,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    dtype: DTypeLike = "int64",
    sorted: bool = True,
    name: str | None = None,
) -> Any:
    """Return the distinct elements of `x`, or its distinct slices along an axis, in eager mode.

    They always come in order, so `sorted` is met either way. No gradient flows through them.

    Args:
        return_index, return_inverse, return_counts: Whether to return in a tuple, after the values,
            where each first occurs, which of them each element is, and how often each occurs.
        dtype: The integer type of those.

    >>> [part.tolist() for part in dualopt.to_tensor([5, 2, 5]).unique(return_counts=True)]
    [[2, 5], [1, 2]]
    """
    if as_dtype(dtype) not in INTEGERS:
        raise TypeError(f"unique's dtype must be an integer type, got {as_dtype(dtype).name}")
    wide = x.numpy().astype(compute_dtype(x._dtype))
    along = None if axis is None else as_axis(axis, x.ndim)
    found, *rest = np.unique(wide, True, True, True, along, equal_nan=False)
    values = constant(found, x._dtype, x.place)
    wanted = compress(rest, (return_index, return_inverse, return_counts))
    extras = [constant(part.ravel(), dtype, x.place) for part in wanted]
    return (values, *extras) if extras else values
