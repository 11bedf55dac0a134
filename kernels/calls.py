"""Bound calls: work with all its arguments in place, and how a plan can join several into one.

Any function of no arguments is a call. A `Joinable` is one that needs the host for nothing: it
allocates nothing, reads nothing back and decides nothing. A device turns a run of those into one
CUDA graph, or one native call.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeAlias

Call: TypeAlias = Callable[[], object]


class Joinable(partial[object]):
    """A call that only launches kernels, or a library's, on memory that stays where it is.

    On a GPU, a capture must be able to hold it. On the CPU, a subclass has the native form.
    """

    held: Any = None
    """What the call has only the addresses of."""
    path: str | None = None
    """For profiles: the library or the method that does the work, where there is a choice."""


class Prepared(ABC):
    """A call whose host part, which may differ from run to run, can be done ahead of it."""

    lock: AbstractContextManager[Any]
    """To be held from `prepare` to the end of the launches."""

    @abstractmethod
    def prepare(self) -> Call:
        """Do the host's part, and return the rest: the same object, for as long as it can be."""

    @abstractmethod
    def __call__(self) -> None:
        """Do it all now."""


class InTurn(tuple[Call, ...]):
    """Calls that are made one after another. A plan looks inside, where a closure hides them."""

    def __call__(self) -> None:
        for call in self:
            call()


NOTHING = InTurn()


def in_turn(*calls: Call) -> Call:
    """Return the call that makes these in order."""
    return calls[0] if len(calls) == 1 else InTurn(calls)


def parts(call: Call) -> Iterator[Call]:
    """Yield the calls that a call consists of."""
    if isinstance(call, InTurn):
        for part in call:
            yield from parts(part)
    else:
        yield call


def holding(call: Call, arrays: Sequence[Any]) -> Call:
    """Return a call that keeps alive the arrays whose addresses it was given.

    It may be the call itself, which must be new.
    """
    if isinstance(call, Joinable):
        call.held = call.held, arrays
        return call
    if isinstance(call, InTurn):
        return InTurn([*(holding(part, arrays) for part in call[:1]), *call[1:]])
    kept: Any = partial(call)
    kept.held = (getattr(call, "held", None), arrays)
    return kept  # type: ignore[no-any-return]
