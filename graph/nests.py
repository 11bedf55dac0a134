"""Nests: tuples, lists, dicts and dataclasses, taken apart into leaves and put together again."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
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


def leaves_like(outline: Outline, nest: Any) -> list[Any] | None:
    """Return a nest's leaves in the order of an outline, or None if it does not have that one.

    A list passes for a tuple, and a dict's keys may come in any order.
    """
    found = flatten(nest, leaves := list[Any]())
    return leaves if found == outline else _reordered(outline, found, iter(leaves))


def _reordered(wanted: Outline, found: Outline, leaves: Iterator[Any]) -> list[Any] | None:
    if wanted is None or found is None:
        return [next(leaves)] if wanted is found else None
    (kind, keys, parts), (found_kind, found_keys, found_parts) = wanted, found
    inner = dict(zip(keys or range(len(parts)), parts, strict=True))
    names = found_keys or range(len(found_parts))
    if set(names) != set(inner) or not (kind is found_kind or {kind, found_kind} == {list, tuple}):
        return None
    items = {}
    for name, part in zip(names, found_parts, strict=True):
        if (item := _reordered(inner[name], part, leaves)) is None:
            return None
        items[name] = item
    return [leaf for name in inner for leaf in items[name]]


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


def leaves_of(nest: Any) -> list[Any]:
    """Return a nest's leaves."""
    flatten(nest, leaves := list[Any]())
    return leaves


def tensors_in(nest: Any) -> list[Tensor]:
    """Return the tensors among a nest's leaves."""
    return [leaf for leaf in leaves_of(nest) if isinstance(leaf, Tensor)]


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    """Return a nest with a function's result in the place of each leaf."""
    leaves: list[Any] = []
    outline = flatten(nest, leaves)
    return rebuild(outline, map(function, leaves))
