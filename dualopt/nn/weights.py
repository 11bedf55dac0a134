"""Changing a model's tensors in place: loading values into them, and converting them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dualopt.eager.dispatch import EAGER
from dualopt.eager.ops.writes import check_value
from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOATS, DType
from dualopt.kernels.launch import Array


def load(
    targets: Mapping[str, Tensor], values: Mapping[str, Any], *, strict: bool
) -> tuple[list[str], list[str]]:
    """Copy values into the targets of the same key, all or none. Return the unmatched keys."""
    if not isinstance(values, Mapping):
        raise TypeError(f"a state dict maps names to tensors, got {type(values).__name__}")
    missing = [key for key in targets if key not in values]
    unexpected = [key for key in values if key not in targets]
    if strict and (missing or unexpected):
        raise ValueError(
            f"the state dict does not fit the layer: missing keys {missing}, unexpected keys "
            f"{unexpected}. Pass strict=False to load the keys that match."
        )
    overwritten = {target._memory for target in targets.values()}
    writes = []
    for key, target in targets.items():
        if key not in values or (value := values[key]) is target:
            continue
        try:
            check_value(target, value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot load {key!r}: {error}") from None
        # Read now what an earlier write would change, and a variable, which has no values to read.
        if isinstance(value, Tensor) and (value._memory in overwritten or value._device is None):
            value = value.numpy()
        writes.append((target, value))
    for target, value in writes:
        target.set_value(value)
    return missing, unexpected


@np.errstate(over="ignore")
def _converted(tensor: Tensor, device: Device, dtype: DType) -> Array:
    source = tensor._data if tensor._device is device else device.upload(tensor.numpy())
    array = device.zeros(tensor._shape, dtype)
    array[...] = source
    return array


def convert(tensor: Tensor, device: Device | None, dtype: DType | None) -> None:
    """Move a tensor and its gradient to a device and, if it holds floats, to a dtype."""
    device = device or tensor._device
    if dtype is None or tensor._dtype not in FLOATS:
        dtype = tensor._dtype
    if device is tensor._device and dtype == tensor._dtype:
        return
    (gradient,) = EAGER.gradients([tensor])
    tensor._rebind(_converted(tensor, device, dtype), device)
    if gradient is None:  # drops the zeros of the old dtype that a cleared `.grad` has read as
        EAGER.clear_gradients([tensor], set_to_zero=tensor._cleared is not False)
    else:
        EAGER.set_gradient(tensor, Tensor(_converted(gradient, device, dtype), device))
