"""The attributes that a function reads and sets while it is recorded.

What it reads becomes a guard. What it sets is undone after the recording, and done by each run.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, repeat
from typing import Any, NamedTuple

import numpy as np

from dualopt.eager.capturing import attributes_of
from dualopt.eager.tensor import Tensor
from dualopt.jit.containers import MISSING, contents_of, has_slots, held_tensors, is_record, refill
from dualopt.jit.guards import Guard, same


class Attribute(NamedTuple):
    """An entry of an object's `__dict__`."""

    owner: object
    name: str

    def get(self) -> Any:
        """Return the value, or `MISSING`."""
        return attributes_of(self.owner).get(self.name, MISSING)

    def __str__(self) -> str:
        return f"{type(self.owner).__name__}.{self.name}"


class Change(NamedTuple):
    """What a call leaves behind: `apply(*values)` does it."""

    apply: Callable[..., None]
    values: tuple[Any, ...]


@dataclass
class _Owner:
    """An object whose attributes the function has touched."""

    itself: object
    before: dict[str, Any]
    """Empty for an object that the function made."""
    read: set[str] = field(default_factory=set)
    written: dict[str, bool] = field(default_factory=dict)
    """For each name, whether it was ever deleted, which moves it to the end."""
    listed: set[type] = field(default_factory=set)
    exposed: bool = False
    """Whether the function has had the `__dict__` itself, and may have written to it."""


def _put(attributes: dict[str, Any], name: str, deleted: bool, value: Any) -> None:
    if deleted or value is MISSING:
        attributes.pop(name, None)
    if value is not MISSING:
        attributes[name] = value


def _names(attributes: dict[str, Any], kind: type) -> tuple[str, ...]:
    return tuple(compress(attributes, map(isinstance, attributes.values(), repeat(kind))))


class AttributeLog:
    """Is told of each attribute before it is read or written."""

    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self.tensors: dict[Tensor, None] = {}
        """The tensors that the function has found in attributes."""
        self.rebound: list[tuple[Attribute, Tensor]] = []
        """After `undo`, each attribute whose tensor it read and replaced, with that tensor."""
        self._owners: dict[int, _Owner] = {}
        self._containers: dict[int, tuple[Any, tuple[Any, ...]]] = {}

    def _owner(self, itself: object) -> _Owner:
        if id(itself) not in self._owners:
            self._owners[id(itself)] = _Owner(itself, dict(attributes_of(itself)))
        return self._owners[id(itself)]

    def reads(self, itself: object, name: str) -> None:
        """Guard an attribute, unless the function has set it."""
        owner = self._owner(itself)
        if not owner.before or name in owner.read or name in owner.written:
            return
        owner.read.add(name)
        value, what = owner.before.get(name, MISSING), str(Attribute(itself, name))
        if value is MISSING:
            shared = getattr(type(itself), name, MISSING)
            if not (callable(shared) or hasattr(shared, "__get__")):
                self.guards.append(
                    Guard(partial(getattr, type(itself), name, MISSING), shared, what)
                )
                self.watch(shared, what)
            elif name.startswith("_"):
                return  # a private method is not worth a check in each call
        self.guards.append(Guard(partial(attributes_of(itself).get, name, MISSING), value, what))
        self.watch(value, what)

    def watch(self, value: Any, what: str) -> None:
        """Guard what a value holds, at any depth."""
        if isinstance(value, Tensor):
            self.tensors[value] = None
        elif isinstance(value, tuple):
            for item in value:
                self.watch(item, what)
        elif is_record(value):
            self.watch(vars(value), what)
        elif id(value) not in self._containers and (
            isinstance(value, list | dict | set | deque | np.ndarray) or has_slots(value)
        ):
            contents = contents_of(value)
            self._containers[id(value)] = value, contents
            read = tuple if type(value) is list else contents_of
            self.guards.append(Guard(partial(read, value), contents, what))
            self.watch(contents, what)

    def lists(self, itself: object, kind: type) -> None:
        """Guard the attributes of a kind: which there are, their order and their values."""
        owner = self._owner(itself)
        if owner.before and kind not in owner.listed:
            owner.listed.add(kind)
            names, read = _names(owner.before, kind), partial(_names, attributes_of(itself), kind)
            self.guards.append(Guard(read, names, f"the members of {type(itself).__name__}"))
            for name in names:
                self.reads(itself, name)

    def exposes(self, itself: object) -> None:
        """Guard all of an object's attributes."""
        self.lists(itself, object)
        self._owner(itself).exposed = True

    def writes(self, itself: object, name: str, *, deletes: bool = False) -> None:
        """Note that an attribute is about to be set or deleted."""
        written = self._owner(itself).written
        if deletes or (written.get(name) and name not in attributes_of(itself)):
            written.pop(name, None)
            written[name] = True
        written.setdefault(name, False)

    def has_changed(self, item: object, names: Sequence[str]) -> bool:
        """Return whether one of an older object's attributes was set, or a container changed."""
        if (owner := self._owners.get(id(item))) is not None:
            return bool(owner.before) and not owner.written.keys().isdisjoint(names)
        _, first = self._containers.get(id(item), (None, None))
        return first is not None and not same(contents_of(item), first)

    def changes_from_now(self) -> Callable[[], list[str]]:
        """Return the call that names the attributes of older objects that have changed since."""
        owners = {key: dict(attributes_of(owner.itself)) for key, owner in self._owners.items()}
        contents = {key: contents_of(container) for key, (container, _) in self._containers.items()}

        def changed() -> list[str]:
            found = []
            for key, owner in self._owners.items():
                then, now = owners.get(key, owner.before), attributes_of(owner.itself)
                for name in ((then | now) if owner.exposed else owner.written) if then else ():
                    if not same(now.get(name, MISSING), then.get(name, MISSING)):
                        found.append(str(Attribute(owner.itself, name)))
            for key, (container, first) in self._containers.items():
                if not same(contents_of(container), contents.get(key, first)):
                    found.append(f"a {type(container).__name__} in an attribute")
            return found

        return changed

    def touched(self) -> list[Attribute]:
        """Return the attributes that were read or written."""
        owners = self._owners.values()
        return [Attribute(o.itself, name) for o in owners for name in {*o.read, *o.written}]

    def dropped(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each tensor that an attribute held, at any depth, when read and no longer holds."""
        for owner in self._owners.values():
            for name in owner.read & owner.before.keys():
                attribute = Attribute(owner.itself, name)
                kept = set(held_tensors(attribute.get(), {}))
                held = held_tensors(owner.before[name], self._containers)
                yield from ((str(attribute), tensor) for tensor in held if tensor not in kept)

    def undo(self) -> tuple[list[Change], list[Change]]:
        """Put all back. Return the changes to older objects, and what new objects were given."""
        changes, given = list[Change](), list[Change]()
        for owner in self._owners.values():
            attributes, before = attributes_of(owner.itself), owner.before
            for name in (before | attributes) if owner.exposed else ():
                if attributes.get(name, MISSING) is not before.get(name, MISSING):
                    owner.written.setdefault(name, False)
            for name, deleted in owner.written.items():
                held = before.get(name)
                if name in owner.read and type(held) is Tensor and attributes.get(name) is not held:
                    self.rebound.append((Attribute(owner.itself, name), held))
                put = partial(_put, attributes, name, deleted)
                (changes if before else given).append(Change(put, (attributes.get(name, MISSING),)))
                if before:
                    _put(attributes, name, False, before.get(name, MISSING))
            if any(owner.written.values()):
                for name, value in before.items():
                    _put(attributes, name, True, value)
        for container, contents in self._containers.values():
            if not same(now := contents_of(container), contents):
                changes.append(Change(partial(refill, container), now))
                refill(container, *contents)
        return changes, given
