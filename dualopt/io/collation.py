"""Collation: from a list of samples to a batch, and from that to tensors on a device."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dualopt.eager.ops.creation import clone, constant
from dualopt.eager.ops.slicing import stack
from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import TENSOR_DTYPES

_KINDS = (str | bytes, Tensor | np.ndarray | np.generic | numbers.Number, Mapping, Sequence)


def _require_same(where: str, what: str, found: Sequence[Any]) -> None:
    if (other := next((at for at, own in enumerate(found) if own != found[0]), None)) is not None:
        raise ValueError(
            f"in a batch, {where} has {what} {found[0]} at position 0, but {found[other]} at "
            f"position {other}. Make them alike in the dataset, or pass a collate_fn."
        )


def _stacked(items: Sequence[Any], where: str) -> Any:
    _require_same(where, "shape", [list(getattr(item, "shape", ())) for item in items])
    if not all(isinstance(item, Tensor) for item in items):
        return np.array(items)
    _require_same(where, "dtype", [item.dtype for item in items])
    if not all(item._device.is_host for item in items):
        return stack([item.detach() for item in items])
    return Tensor(np.array([item._exported() for item in items]), items[0]._device)


def _like(nest: Any, items: list[Any]) -> Any:
    return type(nest)(*items) if isinstance(nest, tuple) and hasattr(nest, "_fields") else items


def _collated(items: Sequence[Any], where: str) -> Any:
    kinds = set()
    for own in dict.fromkeys(map(type, items)):
        if (kind := next((kind for kind in _KINDS if issubclass(own, kind)), None)) is None:
            raise TypeError(
                f"{where} is a {own.__name__}, but a batch is made of tensors, arrays, numbers and "
                "strings, in lists, tuples and dicts. Convert it, or pass a collate_fn."
            )
        kinds.add(kind)
    if len(kinds) > 1:
        _require_same(where, "type", [type(item).__name__ for item in items])
    first = items[0]
    if isinstance(first, str | bytes):
        return list(items)
    if isinstance(first, Mapping):
        _require_same(where, "the keys", [set(item) for item in items])
        return {key: _collated([x[key] for x in items], f"{where}[{key!r}]") for key in first}
    if isinstance(first, Sequence):
        _require_same(where, "length", [len(item) for item in items])
        fields = enumerate(zip(*items, strict=True))
        return _like(first, [_collated(field, f"{where}[{at}]") for at, field in fields])
    return _stacked(items, where)


def default_collate_fn(batch: Sequence[Any]) -> Any:
    """Return a list of samples as one batch, field by field. A `collate_fn` can end with this.

    Tensors, arrays and numbers are stacked along a new first axis, and strings are listed. Dicts
    and named tuples stay, and other tuples become lists.

    >>> dualopt.io.default_collate_fn([{"id": 1, "text": "a"}, {"id": 2, "text": "b"}])
    {'id': array([1, 2]), 'text': ['a', 'b']}
    """
    if not isinstance(batch, list | tuple) or not batch:
        raise TypeError(f"batch must be a list of at least one sample, got {batch!r:.80}")
    return _collated(batch, "sample")


def with_leaves(batch: Any, convert: Callable[[Any], Any]) -> Any:
    """Return a batch in which all that is no dict, list or tuple is converted."""
    if isinstance(batch, Mapping):
        return {key: with_leaves(item, convert) for key, item in batch.items()}
    if isinstance(batch, list | tuple):
        return _like(batch, [with_leaves(item, convert) for item in batch])
    return convert(batch)


def on_device(leaf: Any, device: Device) -> Any:
    """Return a new tensor for a tensor, or for an array of a tensor's dtype."""
    if isinstance(leaf, Tensor) and leaf._device is device:
        return clone(leaf.detach())
    if isinstance(leaf, Tensor | np.ndarray) and leaf.dtype in TENSOR_DTYPES:
        return constant(leaf, None, device.place)
    return leaf
