"""Checking what a run is fed against what its program declares."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dualopt.eager.shapes import shapes_differ
from dualopt.eager.tensor import Tensor
from dualopt.graph.variable import Variable
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, INT64, INTEGERS
from dualopt.kernels.launch import Array

_CONVERTED = {(FLOAT64, FLOAT32), (INT32, INT64)}


def _from_python(name: str, value: Any, declared: Variable) -> Array:
    """Convert lists and numbers, which have no dtype of their own, where nothing is lost."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"feed {name!r} is not an array: {error}") from None
    kinds = "biuf" if declared.dtype in FLOATS else "biu" if declared.dtype in INTEGERS else "b"
    if array.dtype.kind not in kinds and array.size:
        return array
    converted = array.astype(declared.dtype)
    if declared.dtype in INTEGERS and not np.array_equal(converted, array):
        raise ValueError(f"feed {name!r} has values that do not fit {declared.dtype.name}")
    return converted


def _checked(name: str, value: Any, declared: Variable, device: Device) -> Array:
    if isinstance(value, Tensor):
        array = value._data if value._device is device else value.numpy()
    elif hasattr(value, "dtype"):
        array = np.asarray(value)
    else:
        array = _from_python(name, value, declared)
    if array.dtype != declared._dtype:
        if (array.dtype, declared._dtype) not in _CONVERTED:
            raise TypeError(
                f"feed {name!r} has dtype {array.dtype}, but the program expects {declared.dtype}"
            )
        with device.active():
            array = array.astype(declared._dtype)
    if shapes_differ(array.shape, declared._shape):
        raise ValueError(
            f"feed {name!r} has shape {array.shape}, but the program expects {declared._shape}"
        )
    return array


def checked_feeds(feed: Any, declared: Mapping[str, Variable], device: Device) -> dict[str, Array]:
    """Return each feed as an array of its declared dtype, on the host or on `device`."""
    if isinstance(feed, list) and len(feed) == 1 and isinstance(feed[0], Mapping):
        feed = feed[0]  # a DataLoader's batch, which in Paddle has a dict for each device
    if not isinstance(feed, Mapping):
        raise TypeError(f"feed must be a dict from names to arrays, got {type(feed).__name__}")
    for name in feed:
        if not isinstance(name, str) or name not in declared:
            raise ValueError(f"the program has no feed named {name!r}; it has {list(declared)}")
    return {n: _checked(n, feed[n], v, device) for n, v in declared.items() if n in feed}
