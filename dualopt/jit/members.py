"""A layer's parameters and buffers as plain data, and a tree of layers that holds them again."""

from functools import reduce
from typing import Any

from dualopt.eager.hooks import hooks_of
from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Tensor
from dualopt.nn.layer import Layer
from dualopt.regularizer import L1Decay, L2Decay

_DECAYS = {"L1Decay": L1Decay, "L2Decay": L2Decay}


def described(key: str, tensor: Tensor) -> dict[str, Any]:
    """Return what a file keeps of a member beside its values. Only a parameter has a name."""
    entry: dict[str, Any] = {"key": key, "trainable": not tensor.stop_gradient}
    if hooks_of(tensor):
        raise ValueError(f"{key!r} has a gradient hook, and a file holds no code. Remove it first.")
    if not isinstance(tensor, Parameter):
        return entry
    decay = tensor.regularizer
    if decay is not None and type(decay) not in _DECAYS.values():
        raise ValueError(f"{key!r} has a regularizer of your own, and a file holds no code")
    return entry | {
        "name": tensor.name,
        "given_name": tensor._given_name,
        "learning_rate": tensor.optimize_attr["learning_rate"],
        "need_clip": tensor.need_clip,
        "regularizer": decay and (type(decay).__name__, float(decay.coeff)),
    }


def restored(entry: dict[str, Any], stored: Tensor) -> Tensor:
    """Return the member that `described` told of, on the memory of a program's tensor."""
    if "name" not in entry:
        buffer = stored.detach()
        buffer.stop_gradient = not entry["trainable"]
        return buffer
    parameter = Parameter(stored, entry["trainable"], name=entry.get("given_name"))
    parameter._take_name(str(entry["name"]))
    parameter.optimize_attr["learning_rate"] = entry.get("learning_rate", 1.0)
    parameter.need_clip = entry.get("need_clip", True)
    if entry.get("regularizer") is not None:
        kind, coeff = entry["regularizer"]
        parameter.regularizer = _DECAYS[kind](coeff)
    return parameter


def axis_order(tensor: Tensor) -> list[int] | None:
    """Return the axes from the outermost in memory, or None if the tensor is C-contiguous."""
    array = tensor._data
    if array.flags.c_contiguous:
        return None
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def in_order(tensor: Tensor, order: list[int] | None) -> Tensor:
    """Return a tensor with its axes in this order in memory, which decides a product's bits."""
    if order is None:
        return tensor
    with tensor._device.active():
        array = tensor._data.transpose(order).copy()
    return Tensor(array.transpose(sorted(range(array.ndim), key=order.__getitem__)), tensor._device)


def attach(root: Layer, key: str, tensor: Tensor, *, persistable: bool = True) -> None:
    """Give a layer a tensor under a dotted key, with a plain layer for each step of the path."""
    *path, last = key.split(".")
    layer = root
    for name in path:
        if not isinstance(vars(layer).get(name), Layer):
            layer.add_sublayer(_vacant(layer, name, key), Layer())
        layer = vars(layer)[name]
    if isinstance(tensor, Parameter):
        layer.add_parameter(_vacant(layer, last, key), tensor)
    else:
        layer.register_buffer(_vacant(layer, last, key), tensor, persistable)


def _vacant(layer: Layer, name: str, key: str) -> str:
    if hasattr(layer, name):
        raise ValueError(f"the key {key!r} would replace a loaded layer's attribute {name!r}")
    return name


def member(root: Layer, key: str) -> Any:
    """Return what a layer now has under a dotted key."""
    return reduce(getattr, key.split("."), root)
