"""Our own Python state that follows each path through recorded branches, such as a scaler's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from dualopt.eager.capturing import Watched, attributes_of
from dualopt.kernels.settings import Scope, Setting

_Value = TypeVar("_Value")

_UNDECIDED: Any = object()


class PerPath(Watched[_Value]):
    """An attribute that each branch finds as it was before the first.

    Args:
        merge: Gives the value after branches that leave different ones.
        undecided: Without `merge`, the error for reading it then, before it is set again.
    """

    def __init__(self, merge: Callable[..., _Value] | None = None, undecided: str = "") -> None:
        self.merge, self._undecided = merge, undecided

    def __get__(self, owner: object, kind: type | None = None) -> _Value:
        if (value := super().__get__(owner, kind)) is _UNDECIDED:
            raise RuntimeError(self._undecided)
        return value

    def __set__(self, owner: object, value: _Value) -> None:
        if (before := _before.get()) is not None and self._name in attributes_of(owner):
            before.setdefault(place := Place(self, id(owner), owner), place.value)
        super().__set__(owner, value)


@dataclass(frozen=True)
class Place:
    """One object's `PerPath` attribute."""

    attribute: PerPath[Any]
    identity: int
    owner: object = field(compare=False)

    @property
    def value(self) -> Any:
        """What it holds now."""
        return attributes_of(self.owner)[self.attribute._name]


Changes: TypeAlias = Mapping[Place, Any]

_before: Setting[dict[Place, Any] | None] = Setting("before the block", None)


@contextmanager
def apart() -> Iterator[Changes]:
    """Undo the body's changes, and put them in the dict that this gives."""
    before, changes = dict[Place, Any](), dict[Place, Any]()
    with Scope((_before, before)):
        try:
            yield changes
        finally:
            for place, old in before.items():
                if place.value != old:
                    changes[place] = place.value
                place.attribute.__set__(place.owner, old)


def join(branches: Sequence[Changes]) -> None:
    """Make the changes of several branches, of which one will have run."""
    for place in dict.fromkeys(place for changes in branches for place in changes):
        value, *others = {changes.get(place, place.value) for changes in branches}
        if others:
            merge = place.attribute.merge
            value = _UNDECIDED if merge is None else merge(value, *others)
        place.attribute.__set__(place.owner, value)
