"""Segments: the runs of a plan's calls that one CUDA graph, or one native call, can hold.

A call that needs the host, such as a scheduler's step or an exchange among ranks, ends a segment.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import is_
from typing import NamedTuple

import numpy as np

from dualopt.graph.instruction import Instruction
from dualopt.kernels.calls import NOTHING, Call, Joinable, Prepared, parts
from dualopt.kernels.device import Device


class Piece(NamedTuple):
    """A call, and the step to blame for its errors. A joined call's errors name their own."""

    call: Call
    step: Instruction | None


@np.errstate(all="ignore")
def run_pieces(pieces: Sequence[Piece]) -> None:
    """Make calls in order."""
    for call, step in pieces:
        try:
            call()
        except Exception as error:
            if step is not None:
                step.blame(error)
            raise


def as_call(pieces: Sequence[Piece]) -> Call:
    """Return the call that makes these. One without a step sees to its errors itself."""
    if len(pieces) == 1 and pieces[0].step is None:
        return pieces[0].call
    return partial(run_pieces, pieces)


def _flattened(pieces: Iterable[Piece]) -> Iterator[Piece]:
    return (Piece(part, step) for call, step in pieces for part in parts(call))


def _is_joinable(piece: Piece) -> bool:
    return isinstance(piece.call, Joinable)


class Segment:
    """Joinable calls, and updates whose host part is done before any of them.

    The calls are made one by one until the updates launch the same twice in a row. That compiles
    all that they need. From then on they are joined, until an update has another plan.
    """

    def __init__(self, device: Device, pieces: Sequence[Piece]) -> None:
        self._device, self.pieces = device, pieces
        self._prepared = [call for call, _ in pieces if isinstance(call, Prepared)]
        self._locks = sorted((call.lock for call in self._prepared), key=id)
        self._launches: list[Call] | None = None
        self.joined: list[Piece] | None = None
        self._run_joined: Call = NOTHING

    def __call__(self, held: int = 0) -> None:
        if held < len(self._locks):
            with self._locks[held]:
                return self(held + 1)
        launches = [call.prepare() for call in self._prepared]
        if self._launches is None or not all(map(is_, launches, self._launches)):
            self.joined, self._launches, self._run_joined = None, None, NOTHING
            run_pieces(self._with(launches))
            self._launches = launches
            return None
        if self.joined is None:
            joined = list(self._join(self._with(launches)))
            self._run_joined, self.joined = as_call(joined), joined
        self._run_joined()
        return None

    def _with(self, launches: list[Call]) -> list[Piece]:
        """Return the pieces with each update's launches in its place."""
        found = iter(launches)
        placed = (
            Piece(next(found), step) if isinstance(call, Prepared) else Piece(call, step)
            for call, step in self.pieces
        )
        return list(_flattened(placed))

    def _join(self, pieces: list[Piece]) -> Iterator[Piece]:
        for joinable, group in groupby(pieces, _is_joinable):
            run = list(group)
            calls = [call for call, _ in run if isinstance(call, Joinable)]
            joined = self._device.join(calls) if joinable else None
            yield from run if joined is None else [Piece(joined, None)]


def calls_of(segments: Iterable[Piece]) -> Iterator[Piece]:
    """Yield the calls that a run now makes. One that has joined others has no step."""
    for piece in segments:
        if isinstance(piece.call, Segment):
            yield from piece.call.joined or piece.call.pieces
        else:
            yield piece


def segmented(device: Device, pieces: Iterable[Piece]) -> list[Piece]:
    """Return the same work with a `Segment` in the place of each run that needs no host."""
    result: list[Piece] = []
    run: list[Piece] = []
    locks: set[int] = set()

    def close() -> None:
        if run:
            result.append(Piece(Segment(device, run.copy()), None))
        run.clear()
        locks.clear()

    for piece in _flattened(pieces):
        if isinstance(piece.call, Prepared):
            if id(piece.call.lock) in locks:  # an optimizer has one table, for one step at a time
                close()
            locks.add(id(piece.call.lock))
        elif not _is_joinable(piece):
            close()
            result.append(piece)
            continue
        run.append(piece)
    close()
    return result
