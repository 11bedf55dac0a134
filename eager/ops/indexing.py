"""Indexing as in NumPy, and the ops that look rows up by integer tensors."""

from typing import Any

import numpy as np

from dualopt.eager import shapes
from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import apply
from dualopt.eager.op import Inferred, Op
from dualopt.eager.ops.creation import ARANGE, cast
from dualopt.eager.ops.layout import held_to, reshape_to, transpose
from dualopt.eager.ops.lookups import bind_index_checks, bind_row_sums, bind_rows
from dualopt.eager.ops.operands import as_tensor
from dualopt.eager.ops.slicing import SLICE, WHOLE
from dualopt.eager.shapes import FreeDim, Shape, Spec, as_axis, as_int, shapes_differ
from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import BOOL, FLOATS, INT64, INTEGERS
from dualopt.kernels.launch import Array


def _infer_take(x: Spec, *indices: Spec) -> Inferred:
    return (*shapes.broadcast(*(i.shape for i in indices)), *x.shape[len(indices) :]), x.dtype


def _bind_take(device: Device, out: Array, x: Array, *indices: Array) -> Call:
    return in_turn(bind_index_checks(device, x.shape, indices), bind_rows(device, out, x, *indices))


def _infer_untake(g: Spec, *indices: Spec, to: Shape) -> Inferred:
    wanted, _ = _infer_take(Spec(to, g.dtype), *indices)
    if len(to) < len(indices) or shapes_differ(wanted, g.shape):
        raise ValueError(f"values of shape {g.shape} do not fit {wanted}, the named rows of {to}")
    if g.dtype not in FLOATS or any(index.dtype != INT64 for index in indices):
        raise ValueError("it adds up floats, at positions that are int64")
    return to, g.dtype


UNTAKE: Op = Op(
    "untake",
    _infer_untake,
    bind=bind_row_sums,
    gradient=lambda k, g, out, rows, *indices, to: apply(TAKE, g, *indices),
)
TAKE: Op = Op(
    "take",
    _infer_take,
    bind=_bind_take,
    gradient=lambda k, g, out, x, *indices: apply(UNTAKE, g, *indices, to=x._shape),
)


def as_index(index: Any, beside: Tensor) -> Tensor:
    """Return integers that the user gave as an int64 tensor."""
    tensor = as_tensor(index, beside)
    if tensor._dtype not in INTEGERS and tensor.size != 0:
        raise TypeError(f"an index must hold integers, got {tensor.dtype.name}")
    return cast(tensor, INT64)


def as_rows(index: Any, beside: Tensor, user: str) -> Tensor:
    """Return an index that is one number or a vector, which may come as a column."""
    rows = as_index(index, beside)
    if rows.ndim > 2 or (rows.ndim == 2 and shapes.differ(rows._shape[1], 1)):
        raise ValueError(f"{user} takes a vector as its index, got shape {rows.shape}")
    return reshape_to(rows, rows._shape[:1]) if rows.ndim == 2 else rows


def _items(x: Tensor, key: Any) -> list[Any]:
    """Return a key's items, with arrays as index tensors and masks as the positions they mark."""
    items: list[Any] = []
    masked: dict[int, int] = {}
    for item in key if isinstance(key, tuple) else (key,):
        if isinstance(item, bool | np.bool_):
            raise TypeError("a bool is not an index; use None to add an axis")
        if not isinstance(item, Tensor | list | tuple | np.ndarray | range):
            items.append(item)
        elif (tensor := as_tensor(item, x))._dtype != BOOL:
            items.append(as_index(tensor, x))
        elif not tensor._shape:
            raise TypeError("a 0-d bool tensor is not an index; use None to add an axis")
        else:
            masked.update(enumerate(tensor._shape, len(items)))
            items.extend(as_tensor(found, x) for found in np.nonzero(tensor.numpy()))
    spare = x.ndim - sum(item is not None and item is not ... for item in items)
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise IndexError(f"too many indices for a tensor of shape {x._shape}")
    axis = 0
    for at, item in enumerate(items):
        if at in masked and shapes.differ(masked[at], x._shape[axis]):
            raise IndexError(f"a mask of size {masked[at]} does not fit axis {axis} of {x._shape}")
        axis += spare if item is ... else item is not None
    return items


def _bounds(item: slice) -> tuple[Any, ...]:
    bounds = (item.start, item.stop, item.step)
    return tuple(None if bound is None else as_int(bound, "a slice's bound") for bound in bounds)


def getitem(x: Tensor, key: Any) -> Tensor:
    """Index as NumPy does. Integers and slices give a view; tensors, lists and masks a copy."""
    items = _items(x, key)
    looks_up = any(isinstance(item, Tensor) for item in items)
    if looks_up:  # an integer beside an index array counts as one
        plain = (int, np.integer, FreeDim)
        items = [as_index(item, x) if isinstance(item, plain) else item for item in items]
    positions = [at for at, item in enumerate(items) if isinstance(item, Tensor)]
    adjacent = looks_up and positions[-1] - positions[0] == len(positions) - 1

    spare = x.ndim - sum(item is not None and item is not ... for item in items)
    dots = next((at for at, item in enumerate(items) if item is ...), len(items))
    items[dots : dots + 1] = [slice(None)] * spare
    cuts = tuple(
        _bounds(i)
        if isinstance(i, slice)
        else WHOLE
        if isinstance(i, Tensor)
        else as_int(i, "an index")
        for i in items
        if i is not None
    )
    view = apply(SLICE, x, key=cuts)
    kept: list[Any] = [item for item in items if item is None or isinstance(item, slice | Tensor)]
    if any(item is None for item in kept):
        sizes = iter(view._shape)
        view = reshape_to(view, tuple(1 if item is None else next(sizes) for item in kept))
    if not looks_up:
        return view

    axes = [at for at, item in enumerate(kept) if isinstance(item, Tensor)]
    others = [at for at in range(view.ndim) if at not in axes]
    taken = apply(TAKE, transpose(view, axes + others), *(kept[at] for at in axes))
    made, before = taken.ndim - len(others), axes[0] if adjacent else 0
    order = [*range(made, made + before), *range(made), *range(made + before, taken.ndim)]
    return transpose(taken, order) if before else taken


@checked
def gather(x: Tensor, index: Any, axis: int | None = None, name: str | None = None) -> Tensor:
    """Return the slices of `x` that a list of indices names, along the first axis by default."""
    if isinstance(index, int) and isinstance(axis, Tensor) and axis.ndim > 1:
        raise TypeError(
            "gather takes the index before the axis. For PyTorch's gather(axis, index), use "
            "take_along_axis(index, axis)."
        )
    indices = as_index(index, x)
    if indices.ndim == 2 and indices._shape[1] == 1:
        indices = reshape_to(indices, indices._shape[:1])
    return getitem(x, (slice(None),) * as_axis(axis or 0, x.ndim) + (indices,))


def positions_along(size: int | FreeDim, beside: Tensor) -> Tensor:
    """Return 0, 1, ... up to `size`, on the device of `beside`."""
    return apply(ARANGE, on=beside._device, start=0, end=size, step=1, dtype=INT64)


def positions_on_axis(x: Tensor, axis: int) -> Tensor:
    """Return each element's position along an axis, in a shape that broadcasts to that of `x`."""
    shape = tuple(size if at == axis else 1 for at, size in enumerate(x._shape))
    return reshape_to(positions_along(x._shape[axis], x), shape)


def along_axis(arr: Tensor, indices: Any, axis: int, *, broadcast: bool) -> list[Tensor]:
    """Return an index for each axis of `arr`: `indices` for one, and the positions of the rest."""
    index, axis = as_index(indices, arr), as_axis(axis, arr.ndim)
    if index.ndim != arr.ndim:
        raise ValueError(f"indices must have {arr.ndim} axes, as arr has, got shape {index._shape}")
    whole = arr if broadcast else index
    return [index if at == axis else positions_on_axis(whole, at) for at in range(arr.ndim)]


@checked
def take_along_axis(arr: Tensor, indices: Any, axis: int, broadcast: bool = True) -> Tensor:
    """Return, for each position in `indices`, the element of `arr` that it names along `axis`.

    Args:
        broadcast: Whether the other axes broadcast. If not, the result has the shape of `indices`.
    """
    return apply(TAKE, arr, *along_axis(arr, indices, axis, broadcast=broadcast))


@checked
def index_sample(x: Tensor, index: Any) -> Tensor:
    """Return `out[i, j] = x[i, index[i, j]]`."""
    index = as_index(index, x)
    if x.ndim != 2 or index.ndim != 2:
        raise ValueError(f"index_sample takes two matrices, got {x.shape} and {index.shape}")
    return take_along_axis(x, held_to(index, (x._shape[0], index._shape[1]), "index_sample"), 1)


@checked
def index_select(x: Tensor, index: Any, axis: int = 0, name: str | None = None) -> Tensor:
    """Return the slices of `x` along an axis that a vector of indices names.

    >>> dualopt.arange(6).reshape(2, 3).index_select([2, 0], axis=1).tolist()
    [[2, 0], [5, 3]]
    """
    if isinstance(index, int) and isinstance(axis, Tensor):
        raise TypeError(f"index_select takes the index before the axis. Pass axis={index}.")
    return gather(x, as_rows(index, x, "index_select"), axis)


def by_last_axis(x: Tensor, index: Any) -> list[Tensor]:
    """Return an index for each leading axis of `x`, given them side by side in a last axis."""
    index = as_index(index, x)
    if not (index.ndim and shapes.is_known(index._shape[-1]) and 0 < index._shape[-1] <= x.ndim):
        raise ValueError(
            f"the last axis of index must have a fixed size from 1 to {x.ndim}, the number of axes "
            f"of x, got shape {index.shape}"
        )
    return [getitem(index, (..., at)) for at in range(index._shape[-1])]


@checked
def gather_nd(x: Tensor, index: Any, name: str | None = None) -> Tensor:
    """Return `x[index[..., 0], index[..., 1], ...]`: the last axis of `index` holds coordinates.

    >>> dualopt.gather_nd(dualopt.to_tensor([[1, 2], [3, 4]]), [[1, 0], [0, 1]]).tolist()
    [3, 2]
    """
    return apply(TAKE, x, *by_last_axis(x, index))
