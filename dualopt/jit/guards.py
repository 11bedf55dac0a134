"""Guards: what a recording assumed of the world outside it, checked before each run."""

from collections.abc import Callable, Iterable
from operator import call, is_
from typing import Any, NamedTuple

import numpy as np

_BY_VALUE = (int, str, bytes, frozenset, np.dtype)
_MADE_ANEW = (tuple, bytes, frozenset)
_BY_BITS = (float, complex, np.generic)


class Guard(NamedTuple):
    """The assumption that `read()` still gives `value`. `what` names it for the user."""

    read: Callable[[], Any]
    value: Any
    what: str


def same(a: Any, b: Any) -> bool:
    """Return whether two values are one object, or immutable and equal. 0.0 is not -0.0."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple):
        return len(a) == len(b) and (all(map(is_, a, b)) or all(map(same, a, b)))
    if isinstance(a, _BY_BITS):
        return np.asarray(a).tobytes() == np.asarray(b).tobytes()
    return isinstance(a, _BY_VALUE) and bool(a == b)


class Guards:
    """A recording's guards. Most read the very object that they saw, and cost no Python call."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._all = list(guards)
        self._computed = [g for g in self._all if isinstance(g.value, _MADE_ANEW)]
        stored = [g for g in self._all if not isinstance(g.value, _MADE_ANEW)]
        self._reads, self._values = [g.read for g in stored], [g.value for g in stored]

    def broken(self) -> Guard | None:
        """Return a guard that no longer holds, if there is one."""
        identical = all(map(is_, map(call, self._reads), self._values))
        for guard in self._computed if identical else self._all:
            if not same(guard.read(), guard.value):
                return guard
        return None
