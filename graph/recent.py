"""The bounded cache in which plans and captured programs are kept."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import TypeVar

KEPT = 32

_Item = TypeVar("_Item")


class Recent(OrderedDict[Hashable, _Item]):
    """The `KEPT` items that were used last."""

    def find(self, key: Hashable) -> _Item | None:
        """Return an item, if it is there, and count it as used."""
        if (item := self.get(key)) is not None:
            self.move_to_end(key)
        return item

    def keep(self, key: Hashable, item: _Item) -> _Item:
        """Add an item, and return it."""
        self[key] = item
        if len(self) > KEPT:
            self.popitem(last=False)
        return item
