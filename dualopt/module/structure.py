"""The Python objects that a network and its loss are made of: copying them, and seeing changes."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import is_dataclass
from functools import partial
from inspect import isclass, ismodule, isroutine
from itertools import chain
from operator import is_
from types import MethodType, SimpleNamespace
from typing import Any, TypeVar

from dualopt.eager.tensor import Tensor
from dualopt.jit.function import StaticFunction
from dualopt.nn.layer import Layer

_Item = TypeVar("_Item")
_PLAIN = (bool, int, float, str, type(None))
_ON_EACH_BATCH = "training"  # a module sets it itself, and a program is kept for either value


def _is_part(item: Any) -> bool:
    """Return whether each replica needs an object of its own. Any other object they share."""
    if isinstance(item, Layer | StaticFunction | partial | dict | list | tuple | set):
        return True
    if isinstance(item, MethodType):
        return isinstance(item.__self__, Layer)
    if isclass(item) or ismodule(item) or isroutine(item) or not hasattr(item, "__dict__"):
        return False
    if type(item).__module__.startswith("dualopt."):  # an optimizer, say
        return False
    settings = callable(item) or is_dataclass(item) or isinstance(item, SimpleNamespace)
    return settings or any(isinstance(held, Layer | Tensor) for held in vars(item).values())


def _views(part: Any) -> tuple[Collection[Any], ...]:
    """Return live views of what a part holds, and of the names or keys that it holds them under."""
    if isinstance(part, list | tuple | set):
        return (part,)
    if isinstance(part, StaticFunction):
        return ([part.dygraph_function],)
    if isinstance(part, MethodType):
        return ([part.__self__],)
    if isinstance(part, partial):
        return ([part.func, part.args, part.keywords],)
    named = part if isinstance(part, dict) else vars(part)
    return named.keys(), named.values()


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
