"""What containers, arrays and dataclasses hold, as a snapshot that can be compared and put back."""

from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from dataclasses import fields
from types import SimpleNamespace
from typing import Any

import numpy as np

from dualopt.eager.tensor import Tensor
from dualopt.nn.layer import Layer

MISSING: Any = object()
"""The value of an attribute that is not there."""


def has_slots(value: Any) -> bool:
    """Return whether a value is a dataclass that keeps its fields in slots."""
    return hasattr(type(value), "__dataclass_fields__") and not hasattr(value, "__dict__")


def is_record(value: Any) -> bool:
    """Return whether a value is a plain bundle of settings."""
    plain = isinstance(value, SimpleNamespace | Namespace) or hasattr(
        type(value), "__dataclass_fields__"
    )
    return plain and not isinstance(value, Layer) and hasattr(value, "__dict__")


def contents_of(container: Any) -> tuple[Any, ...]:
    """Return a snapshot of what a container holds. A dict gives its keys, then its values."""
    if isinstance(container, dict):
        return (*container, *container.values())
    if isinstance(container, np.ndarray):
        data = tuple(container.flat) if container.dtype == object else (container.tobytes(),)
        return container.shape, container.dtype, *data
    if has_slots(container):
        return tuple(getattr(container, f.name, MISSING) for f in fields(container))
    return tuple(container)


def refill(container: Any, *contents: Any) -> None:
    """Give a container the contents that `contents_of` returned."""
    if isinstance(container, np.ndarray):
        shape, dtype, *data = contents
        flat = np.fromiter(data, object) if dtype == np.object_ else np.frombuffer(data[0], dtype)
        container[...] = flat.reshape(shape)
    elif has_slots(container):
        for slot, value in zip(fields(container), contents, strict=True):
            if value is not MISSING:
                object.__setattr__(container, slot.name, value)  # it may be frozen
            elif hasattr(container, slot.name):
                object.__delattr__(container, slot.name)
    elif isinstance(container, deque):
        container.clear()
        container.extend(contents)
    elif isinstance(container, list):
        container[:] = contents
    else:
        container.clear()
        if isinstance(container, set):
            container.update(contents)
            return
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            container[key] = value


def held_tensors(value: Any, earlier: dict[int, tuple[Any, tuple[Any, ...]]]) -> Iterator[Tensor]:
    """Yield the tensors in a value, taking a container's contents from `earlier` if it is there."""
    pending, seen = [value], set()
    while pending:
        if isinstance(item := pending.pop(), Tensor):
            yield item
        elif is_record(item):
            pending.append(vars(item))
        elif id(item) not in seen and (
            isinstance(item, tuple | list | dict | set | deque) or has_slots(item)
        ):
            seen.add(id(item))
            pending += earlier[id(item)][1] if id(item) in earlier else contents_of(item)
