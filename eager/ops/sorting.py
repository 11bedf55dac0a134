"""Sorting along an axis. Values become integer keys first, so every device gives one order."""

from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import apply
from dualopt.eager.op import Inferred, Op
from dualopt.eager.ops.indexing import take_along_axis
from dualopt.eager.ops.layout import contiguous, flatten, move_axis, reshape_to
from dualopt.eager.ops.reductions import as_rank
from dualopt.eager.shapes import Spec
from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import INT32, INT64
from dualopt.kernels.ir.trace import Value
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import bind_pointwise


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
