"""Takers: who gets a leaf's gradient during the reverse walk, to change the leaf there and then."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from dualopt.eager.capturing import depend_on
from dualopt.eager.origins import graph_behind
from dualopt.eager.tensor import Memory, Tensor, tick

Take = Callable[[Tensor, Tensor], None]
"""Gets a leaf that the rest of the walk does not read, and its whole gradient."""


class Taker(Protocol):
    """Uses some leaves' gradients up, so that the walk keeps none of them."""

    def wants(self, leaf: Tensor) -> bool:
        """Return whether it takes a leaf's gradient."""

    def taking(self, leaves: Sequence[Tensor], *, scaled: bool) -> AbstractContextManager[Take]:
        """Return the block around a walk that reaches these leaves, or refuse that walk.

        Args:
            scaled: Whether a loss scaler has multiplied the loss.
        """


class _Takers:
    """The takers that are on. One that nothing else holds is off."""

    def __init__(self) -> None:
        self._living: weakref.WeakKeyDictionary[Taker, None] = weakref.WeakKeyDictionary()
        self.since = 0
        """When one was last turned on or off, or 0 once all are off."""

    def add(self, taker: Taker) -> None:
        """Turn a taker on."""
        self._living[taker], self.since = None, tick()

    def remove(self, taker: Taker) -> None:
        """Turn a taker off."""
        del self._living[taker]
        self.since = tick() if self._living else 0

    def current(self) -> list[Taker]:
        """Return those that are on. A captured function is recorded again when they change."""
        depend_on(self, "since")
        return list(self._living) if self.since else []


takers = _Takers()


class Ahead(NamedTuple):
    """What a reverse walk will come to."""

    leaves: dict[Tensor, int]
    """Each leaf, with the time of the earliest op that uses its memory, through any view."""
    scaled: bool


def look_ahead(losses: Sequence[Tensor]) -> Ahead:
    """Return when the walk from `losses`, which visits ops latest first, is done with each leaf."""
    earliest: dict[Memory, int] = {}
    leaves, origins = graph_behind(losses)
    for origin in origins:
        for memory in (used._memory for used in origin.uses()):
            earliest[memory] = min(origin.time, earliest.get(memory, origin.time))
    scaled = any(memory.holds_loss_scale for memory in earliest)
    return Ahead({leaf: earliest.get(leaf._memory, tick()) for leaf in leaves}, scaled)
