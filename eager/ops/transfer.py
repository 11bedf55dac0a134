"""Moving tensors to another device or dtype: as an op, or in place."""

from typing import Any

import numpy as np

from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import EAGER, apply
from dualopt.eager.op import Op, each, like_input
from dualopt.eager.ops.creation import cast, place_of
from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Device, Place
from dualopt.kernels.dtypes import FLOATS, DType, DTypeLike
from dualopt.kernels.interrupts import to_the_end
from dualopt.kernels.launch import Array
from dualopt.kernels.places import PlaceLike, device_at


def _transfer(device: Device, out: Array, x: Array, *, source: str) -> None:
    device.write(out, device_at(source).download(x))


TRANSFER = Op("transfer", like_input, _transfer, each(lambda g, out, x, source: to(g, source)))


def _names_a_device(target: Any) -> bool:
    return isinstance(target, Place) or (
        isinstance(target, str) and target[:3] in ("cpu", "gpu", "cud")
    )


@checked
def to(
    x: Tensor, device: Any = None, dtype: DTypeLike | None = None, blocking: bool | None = None
) -> Tensor:
    """Return `x` on a device or in a dtype; `x` itself if it is so already. Gradients flow back.

    The first argument may also be a dtype, or a tensor whose place and dtype to take. A move is
    always done when the call returns, whatever `blocking` allows.
    """
    target: PlaceLike | None = device
    if isinstance(device, Tensor):
        target, dtype = place_of(device), device.dtype if dtype is None else dtype
    elif device is not None and dtype is None and not _names_a_device(device):
        target, dtype = None, device
    moved = x if dtype is None else cast(x, dtype)
    if target is None or (destination := device_at(target)) is moved._device:
        return moved
    return apply(TRANSFER, moved, on=destination, source=moved.place.name)


@np.errstate(over="ignore")
def _converted(tensor: Tensor, device: Device, dtype: DType) -> Array:
    own, source = tensor._device, tensor._data
    if own is not device:  # not numpy(), whose values a captured function would depend on
        source = device.upload(own.download(source))
    array = device.zeros(tensor._shape, dtype)
    with device.active():
        array[...] = source
    return array


def convert(tensor: Tensor, device: Device | None, dtype: DType | None) -> None:
    """Move a tensor and its gradient to a device and, if it holds floats, to a dtype."""
    device = device or tensor._device
    if dtype is None or tensor._dtype not in FLOATS:
        dtype = tensor._dtype
    if device is tensor._device and dtype == tensor._dtype:
        return
    (old,) = EAGER.gradients([tensor])
    array = _converted(tensor, device, dtype)
    gradient = None if old is None else Tensor(_converted(old, device, dtype), device)

    def replace() -> None:
        tensor._rebind(array, device)
        if gradient is None:  # drops the zeros of the old dtype that a cleared `.grad` has read as
            EAGER.clear_gradients([tensor], set_to_zero=tensor._cleared is not False)
        else:
            EAGER.set_gradient(tensor, gradient)

    to_the_end(replace)
