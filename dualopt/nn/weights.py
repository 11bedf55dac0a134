"""Loading values into a model's tensors, all or none."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dualopt.eager.autocast import casting
from dualopt.eager.capturing import watcher
from dualopt.eager.dispatch import EAGER, in_mode, mark_written
from dualopt.eager.ops.creation import cast, clone, host_array
from dualopt.eager.ops.writes import check_value
from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Memory, Tensor
from dualopt.kernels.dtypes import FLOATS
from dualopt.kernels.interrupts import uninterrupted
from dualopt.kernels.launch import Array


def _refuse_raw_bits(target: Tensor, value: Any) -> None:
    """Raise for the integers in which files keep floats that NumPy lacks, and quantized weights."""
    dtype = value.dtype if isinstance(value, Tensor) else np.asarray(value).dtype
    if target._dtype not in FLOATS or dtype.kind not in "iu":
        return
    if dtype.itemsize == 2:
        likely, cure = "the raw bits of bfloat16 values", "view(ml_dtypes.bfloat16)"
    elif dtype.itemsize == 1 and isinstance(target, Parameter):  # a buffer may be a mask
        likely, cure = "quantized weights", "their scales"
    else:
        return
    raise TypeError(
        f"the value has dtype {dtype}, but the tensor has {target.dtype}. If these are {likely}, "
        f"decode them first, with {cure}. If they are numbers, convert them with astype()."
    )


def _ready(target: Tensor, value: Any, overwritten: set[Memory]) -> Array:
    """Return an array that takes no more memory to write into `target`, and no write changes."""
    device = target._device
    if isinstance(value, Tensor) and value._device is device:
        with in_mode(EAGER), casting(None):
            source = cast(value.detach(), target._dtype)
        return device.copy(source._data) if source._memory in overwritten else source._data
    array = host_array(value, target._dtype)
    direct = device.is_host or (array.flags.c_contiguous and target._data.flags.c_contiguous)
    return array if direct else device.upload(array)


def _write_all(writes: list[tuple[Tensor, Any]]) -> None:
    overwritten = {target._memory for target, _ in writes}
    if watcher.get() is not None:  # each run of the captured function does it
        copies = [(t, clone(x.detach()) if isinstance(x, Tensor) else x) for t, x in writes]
        for target, value in copies:
            target.set_value(value)
        return
    arrays = [_ready(target, value, overwritten) for target, value in writes]
    with uninterrupted():
        mark_written(list(overwritten))
        for (target, _), array in zip(writes, arrays, strict=True):
            target._device.write(target._data, array)


def load(
    targets: Mapping[str, Tensor], values: Mapping[str, Any], *, strict: bool
) -> tuple[list[str], list[str]]:
    """Copy values into the targets of the same key, all or none. Return the unmatched keys.

    Unless `strict`, a value of the wrong shape or kind is left out, and its key is in both lists:
    the target was not loaded, and the value was not used.
    """
    if not isinstance(values, Mapping):
        raise TypeError(f"a state dict maps names to tensors, got {type(values).__name__}")
    missing = [key for key in targets if key not in values]
    unexpected = [key for key in values if key not in targets]
    if strict and (missing or unexpected):
        raise ValueError(
            f"the state dict does not fit the layer: missing keys {missing}, unexpected keys "
            f"{unexpected}. Pass strict=False to load the keys that match."
        )
    writes = []
    for key, target in targets.items():
        if key not in values or (value := values[key]) is target:
            continue
        try:
            check_value(target, value)
            _refuse_raw_bits(target, value)
        except (TypeError, ValueError) as error:
            if strict:
                raise type(error)(f"cannot load {key!r}: {error}") from None
            missing.append(key)
            unexpected.append(key)
            continue
        writes.append((target, value))
    _write_all(writes)
    return missing, unexpected
