"""Ops whose result's size depends on values. Only eager mode can run them."""

from typing import Any

import numpy as np

from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import apply
from dualopt.eager.ops.layout import EXPAND, flatten
from dualopt.eager.ops.operands import as_tensor
from dualopt.eager.shapes import broadcast
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import BOOL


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
