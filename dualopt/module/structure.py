"""The Python objects that a network and its loss are made of: copying them, and seeing changes."""

from collections import deque
from collections.abc import Collection, Iterator
from copy import deepcopy
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from inspect import isclass, ismodule, isroutine
from io import IOBase
from itertools import chain
from operator import is_
from types import MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Tensor
from dualopt.jit.function import StaticFunction
from dualopt.nn.layer import Layer

_Item = TypeVar("_Item")
_PLAIN = (bool, int, float, str, bytes, type(None))
_SMALL_ARRAY = 1 << 16  # bytes; a larger one is too slow to compare before each batch
_SEQUENCES = (list, tuple, set, deque)
_ON_EACH_BATCH = "training"  # a module sets it itself, and a program is kept for either value


class _Slots(Collection[Any]):
    """A live view of the values in an object's `__slots__`."""

    def __init__(self, owner: object) -> None:
        kinds = (kind for kind in type(owner).__mro__ if "__slots__" in vars(kind))
        members = chain.from_iterable(vars(kind).items() for kind in kinds)
        self._owner = owner
        self._names = [name for name, x in members if isinstance(x, MemberDescriptorType)]

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self._owner, name, None) for name in self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, item: object) -> bool:
        return any(item is held for held in self)


class _Bytes(Collection[bytes]):
    """A live view of a NumPy array's values, as one item that is new only when they are."""

    def __init__(self, array: Any) -> None:
        self._array, self._last = array, b""

    def __iter__(self) -> Iterator[bytes]:
        if (now := self._array.tobytes()) != self._last:
            self._last = now
        yield self._last

    def __len__(self) -> int:
        return 1

    def __contains__(self, item: object) -> bool:
        return item == next(iter(self))


def _is_small_array(item: Any) -> bool:
    return type(item) is np.ndarray and item.nbytes <= _SMALL_ARRAY and not item.dtype.hasobject


def _is_data(item: Any) -> bool:
    """Return whether an object holds only numbers, text and small arrays, as a counter does."""
    held = _contents(item)
    return bool(held) and all(type(x) in _PLAIN or _is_small_array(x) for x in held)


def _is_opaque(item: Any) -> bool:
    """Return whether replicas share an object whatever it holds: code, or an optimizer, say."""
    if isinstance(item, Layer | StaticFunction | MethodType):
        return False
    ours = type(item).__module__.startswith("dualopt.")
    return (
        ours
        or isinstance(item, Enum | IOBase)
        or isclass(item)
        or ismodule(item)
        or isroutine(item)
    )


def _reaches_weights(root: Any) -> bool:
    """Return whether an object holds a layer or a parameter, at any depth."""
    pending, seen = [root], set[int]()
    while pending:
        if isinstance(item := pending.pop(), Layer | Parameter):
            return True
        if type(item) not in _PLAIN and id(item) not in seen and not _is_opaque(item):
            seen.add(id(item))
            pending.extend(_contents(item))
    return False


def _is_part(item: Any) -> bool:
    """Return whether each replica needs an object of its own. Any other object they share."""
    if isinstance(item, (Layer, StaticFunction, partial, dict, *_SEQUENCES)):
        return True
    if isinstance(item, MethodType):
        return _reaches_weights(item)
    if _is_opaque(item):
        return False
    if is_dataclass(item) or isinstance(item, SimpleNamespace) or _is_data(item):
        return True
    if callable(item) and hasattr(item, "__dict__"):
        return True
    return any(isinstance(held, Tensor) for held in _contents(item)) or _reaches_weights(item)


def _views(part: Any) -> tuple[Collection[Any], ...]:
    """Return live views of what a part holds, and of the names or keys that it holds them under."""
    if isinstance(part, _SEQUENCES):
        return (part,)
    if _is_small_array(part):
        return (_Bytes(part),)
    if isinstance(part, StaticFunction):
        return ([part.dygraph_function],)
    if isinstance(part, MethodType):
        return ([part.__self__],)
    if isinstance(part, partial):
        return ([part.func, part.args, part.keywords],)
    named = part if isinstance(part, dict) else getattr(part, "__dict__", {})
    views = named.keys(), named.values()
    return (*views, slots) if not isinstance(part, Layer) and (slots := _Slots(part)) else views


def _contents(part: Any) -> list[Any]:
    if isinstance(part, Layer):
        part = {**vars(part), _ON_EACH_BATCH: None}
    return list(chain.from_iterable(_views(part)))


def _alike(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and type(a) in _PLAIN and repr(a) == repr(b))


class Structure:
    """What some objects hold now, at any depth: their layers, tensors and settings."""

    def __init__(self, *roots: Any) -> None:
        self.tensors: list[Tensor] = []
        self._parts: list[tuple[Any, list[Any]]] = []
        self._shared: dict[int, Any] = {}
        pending, seen = list(roots), set[int]()
        while pending:
            if type(item := pending.pop()) in _PLAIN or id(item) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, Tensor) and item._device is not None and item.is_leaf:
                self.tensors.append(item)
            elif not isinstance(item, Tensor) and _is_part(item):
                self._parts.append((item, contents := _contents(item)))
                pending.extend(contents)
            else:
                self._shared[id(item)] = item
        self.layers = [part for part, _ in self._parts if isinstance(part, Layer)]
        self._views = [view for part, _ in self._parts for view in _views(part)]
        self._sizes, self._items = self._glance()

    def _glance(self) -> tuple[list[int], list[Any]]:
        return list(map(len, self._views)), list(chain.from_iterable(self._views))

    def changed(self) -> Any:
        """Return an object that holds something else by now, or None."""
        sizes, items = self._glance()
        if sizes == self._sizes and all(map(is_, items, self._items)):
            return None
        for part, before in self._parts:
            now = _contents(part)
            if len(now) != len(before) or not all(map(_alike, now, before)):
                return part
        self._sizes, self._items = sizes, items
        return None

    def copy(self, root: _Item, given: dict[Tensor, Tensor]) -> tuple[_Item, dict[int, Any]]:
        """Return a copy that has some tensors as given, and the twins by the originals' ids."""
        memo = self._shared | {id(tensor): twin for tensor, twin in given.items()}
        twin = deepcopy(root, memo)
        originals = chain(self.layers, self.tensors)
        return twin, {id(item): memo[id(item)] for item in originals if id(item) in memo}
