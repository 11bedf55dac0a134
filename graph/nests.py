"""Nests: tuples, lists, dicts and dataclasses, taken apart into leaves and put together again."""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any, TypeAlias

import numpy as np

from dualopt.eager.tensor import Tensor

Outline: TypeAlias = tuple[type, tuple[Hashable, ...] | None, tuple[Any, ...]] | None
"""A container's type, its keys if it has any, and its items' outlines. A leaf's is None."""


def flatten(nest: Any, leaves: list[Any]) -> Outline:
    """Append a nest's leaves to a list, and return its outline."""
    kind = type(nest)
    if kind is Tensor or kind is np.ndarray:  # the usual leaves, spared the tests below
        leaves.append(nest)
        return None
    if kind is tuple or kind is list or (isinstance(nest, tuple) and hasattr(nest, "_fields")):
        return kind, None, tuple([flatten(item, leaves) for item in nest])
    if isinstance(nest, dict):
        return kind, tuple(nest), tuple([flatten(item, leaves) for item in nest.values()])
    if hasattr(kind, "__dataclass_fields__"):
        names = tuple(field.name for field in dataclasses.fields(nest))
        return kind, names, tuple([flatten(getattr(nest, name), leaves) for name in names])
    leaves.append(nest)
    return None


def rebuild(outline: Outline, leaves: Iterator[Any]) -> Any:
    """Return the nest with this outline and the next of these leaves."""
    if outline is None:
        return next(leaves)
    kind, keys, parts = outline
    items = [rebuild(part, leaves) for part in parts]
    if keys is None:
        return kind(items) if kind in (tuple, list) else kind(*items)
    nest: Any = kind.__new__(kind)  # type: ignore[call-overload]
    for key, item in zip(keys, items, strict=True):
        if isinstance(nest, dict):
            nest[key] = item
        else:
            object.__setattr__(nest, str(key), item)  # a dataclass may be frozen
    return nest
