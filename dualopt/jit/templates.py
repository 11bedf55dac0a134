"""Templates: a saved call's arguments or results as plain data, with a number for each tensor.

A template is `("tensor", number)`, `("constant", value)`, or `(kind, keys, templates)` for a
"tuple", a "list", a "dict" or a "record". A named tuple or a dataclass is a record.
"""

from collections import namedtuple
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from dualopt.eager.tensor import Tensor

Template: TypeAlias = tuple[Any, ...]

_CONSTANTS = (type(None), bool, int, float, str)


def _members(nest: Any) -> tuple[str, dict[Any, Any]] | None:
    """Return a container's kind, and its items by key or position."""
    if isinstance(nest, dict):
        return "dict", nest
    if hasattr(type(nest), "__dataclass_fields__"):
        return "record", {field.name: getattr(nest, field.name) for field in fields(nest)}
    if isinstance(nest, tuple) and hasattr(nest, "_fields"):
        return "record", dict(zip(nest._fields, nest, strict=True))
    if isinstance(nest, tuple | list):
        return "tuple" if isinstance(nest, tuple) else "list", dict(enumerate(nest))
    return None


def template_of(nest: Any, number: Callable[[Tensor], int], where: str) -> Template:
    """Return a nest's template. `where` is what an error calls the nest."""
    if isinstance(nest, Tensor):
        return "tensor", number(nest)
    if (container := _members(nest)) is not None:
        kind, items = container
        parts = [template_of(item, number, f"{where}[{key!r}]") for key, item in items.items()]
        return kind, list(items), parts
    value = nest.item() if isinstance(nest, np.generic) else nest
    if type(value) not in _CONSTANTS:
        raise TypeError(
            f"{where} is a {type(value).__name__}, which a file cannot hold. Use tensors, numbers, "
            "strings and None, in tuples, lists, dicts and dataclasses."
        )
    return "constant", value


@lru_cache(maxsize=256)
def _record(names: tuple[str, ...]) -> Any:
    return namedtuple("Record", names)


def filled(template: Template, values: Sequence[Any]) -> Any:
    """Return the nest with `values` for its tensors. Raise a ValueError if it is no template."""
    match template:
        case ("tensor", int(number)) if 0 <= number < len(values):
            return values[number]
        case ("constant", value) if type(value) in _CONSTANTS:
            return value
        case (str(kind), list(keys), list(parts)) if len(set(keys)) == len(parts) == len(keys):
            items = [filled(part, values) for part in parts]
            if kind == "dict":
                return dict(zip(keys, items, strict=True))
            if kind == "record":
                return _record(tuple(keys))(*items)
            if kind in ("tuple", "list"):
                return items if kind == "list" else tuple(items)
    raise ValueError(f"unknown description of arguments or results: {template!r:.80}")


def numbers_in(template: Template) -> Iterator[int]:
    """Yield the numbers of a template's tensors."""
    if template[0] == "tensor":
        yield template[1]
    elif template[0] != "constant":
        for part in template[2]:
            yield from numbers_in(part)


def matched(template: Template, nest: Any, where: str) -> Iterator[tuple[int, Any]]:
    """Yield each tensor's number, with what a nest of the template's form has in its place."""
    if template[0] == "tensor":
        yield template[1], nest
    elif template[0] == "constant":
        value = nest.item() if isinstance(nest, np.generic) else nest
        if repr(value) != repr(template[1]):  # which tells 1 from True, and 0.0 from -0.0
            raise ValueError(
                f"the layer was saved with {template[1]!r} as {where}, got {value!r:.80}. "
                "Save it with that value, or with a tensor there."
            )
    else:
        kind, keys, parts = template
        if (container := _members(nest)) is None or set(container[1]) != set(keys):
            wanted = f"{len(keys)} items" if kind in ("tuple", "list") else f"the keys {keys}"
            got = type(nest).__name__ if container is None else list(container[1])
            raise TypeError(f"the layer was saved with a {kind} of {wanted} as {where}, got {got}")
        for key, part in zip(keys, parts, strict=True):
            yield from matched(part, container[1][key], f"{where}[{key!r}]")
