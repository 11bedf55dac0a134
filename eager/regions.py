"""Regions: runs of ops that the reverse walk takes as one, such as a branch or a loop's iteration.

A region adds up its shares of each outside tensor's gradient before it hands them over. A program
has to, since it learns only when it runs which ops there were. Eager mode does the same, so that
both add in one order.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from dualopt.eager.autodiff import propagate
from dualopt.eager.dispatch import Mode
from dualopt.eager.leaves import add_share
from dualopt.eager.ops.layout import contiguous
from dualopt.eager.ops.training import ALIAS
from dualopt.eager.origins import Origin
from dualopt.eager.sparse import rows_of
from dualopt.eager.tensor import Tensor, tick
from dualopt.eager.tracking import is_grad_enabled
from dualopt.kernels.dtypes import FLOATS

Shares = Iterable[tuple[Tensor, Tensor]]


class Region(ABC):
    """What computed several results, and gives the gradients for all of them at once."""

    def __init__(self) -> None:
        self._origins: dict[int, weakref.ref[Origin]] = {}

    def adopt(self, position: int, result: Tensor) -> None:
        """Make a tensor this region's result at a position."""
        result._origin, result.stop_gradient = _Result(self), False
        self._origins[position] = weakref.ref(result._origin)

    def take_seeds(self, pending: dict[Origin, Tensor]) -> dict[int, Tensor]:
        """Take the results' gradients, which are whole: all their readers came after the region."""
        living = ((at, reference()) for at, reference in self._origins.items())
        return {at: pending.pop(origin) for at, origin in living if origin in pending}

    @abstractmethod
    def shares(self, seeds: Mapping[int, Tensor], current: Mode) -> Shares:
        """Return outside tensors with their shares, given the gradients of some results."""

    @abstractmethod
    def sources(self) -> list[Tensor]:
        """Return the tensors to which `shares` may give a share."""

    def uses(self) -> Sequence[Tensor]:
        """Return those, and the other tensors that `shares` may read."""
        return self.sources()

    def check_whole(self, position: int, asker: str) -> None:  # noqa: B027 - most results are copies
        """Raise if a result has a share of its gradient inside the region, hidden from `asker`."""

    def free(self) -> None:  # noqa: B027 - most hold nothing but what their results keep alive
        """Let go of what the last `shares` needed."""


class _Result(Origin):
    """The origin of one of a region's results. The first that the walk visits speaks for all."""

    __slots__ = ("__weakref__", "_region")

    def __init__(self, region: Region | None) -> None:
        super().__init__(ALIAS, (), {}, [], None, tick())
        self._region = region

    def contributions(
        self, pending: dict[Origin, Tensor], current: Mode
    ) -> Iterator[tuple[Tensor, Tensor]]:
        if (region := self._region) is None:
            return super().contributions(pending, current)  # says that it has been freed
        return iter(region.shares(region.take_seeds(pending), current) if self in pending else ())

    def sources(self) -> list[Tensor]:
        return [] if self._region is None else self._region.sources()

    def uses(self) -> Sequence[Tensor]:
        return [] if self._region is None else self._region.uses()

    def check_whole(self, asker: str) -> None:
        if self._region is not None:
            for at, reference in self._region._origins.items():
                if reference() is self:
                    self._region.check_whole(at, asker)

    def free(self) -> None:
        if self._region is not None:
            self._region.free()
        self._region = None


def used_up() -> Origin:
    """Return the origin of a result whose gradient has been taken already."""
    return _Result(None)


def has_gradient(tensor: Tensor) -> bool:
    """Return whether a gradient would now flow back through a tensor."""
    return not tensor.stop_gradient and tensor._dtype in FLOATS and is_grad_enabled()


class Inside(NamedTuple):
    """The ops after a time that some results come from."""

    results: Mapping[int, Tensor]
    """Those that have gradients, by position."""
    since: int

    @classmethod
    def of(cls, results: Sequence[Tensor], since: int) -> "Inside":
        """Return the inside of a region that began at `since`, and has just ended."""
        return cls({at: x for at, x in enumerate(results) if has_gradient(x)}, since)

    def gradients(self, seeds: Mapping[int, Tensor]) -> tuple[dict[Tensor, Tensor], list[Origin]]:
        """Return each outside tensor's gradient, and the ops visited.

        Gradients enter and leave C-contiguous, as they do between a program's blocks.
        """
        found: dict[Tensor, Tensor] = {}
        given = ((x, contiguous(seeds[at])) for at, x in self.results.items() if at in seeds)
        visited = propagate(given, partial(add_share, found), self.since)
        return {
            x: g if rows_of(g) else contiguous(g) for x, g in found.items() if not x.stop_gradient
        }, visited


class _Enclosed(Region):
    """Ops that have run, or were recorded in line."""

    def __init__(self, inside: Inside) -> None:
        super().__init__()
        self._inside, self._visited = inside, list[Origin]()

    def shares(self, seeds: Mapping[int, Tensor], current: Mode) -> Shares:
        found, self._visited = self._inside.gradients(seeds)
        return found.items()

    def sources(self) -> list[Tensor]:
        return list(self._inside.results.values())  # so that `grad` can aim at a tensor inside

    def free(self) -> None:
        while self._visited:
            self._visited.pop().free()


def enclose(results: Sequence[Tensor], since: int, stand_ins: list[Tensor]) -> list[Tensor]:
    """Make a region of the ops after `since`, whose results `stand_ins` are from now on."""
    region = _Enclosed(inside := Inside.of(results, since))
    for at in inside.results:
        region.adopt(at, stand_ins[at])
    return stand_ins
