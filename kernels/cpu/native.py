"""Native calls: work in stages, which one call into machine code runs from first to last.

A stage is a function over a range, cut into tasks for `threads.py` to share out. Calls are joined
by putting their stages end to end. Python sees a signal only between calls, so an interrupt finds
the stages all done or not begun.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from dualopt.kernels.calls import Joinable
from dualopt.kernels.cpu import threads
from dualopt.kernels.cpu.compiler import Code, compile_function
from dualopt.kernels.cpu.driver import LEADER, for_processor
from dualopt.kernels.cpu.target import host

CHECK = 0
"""The `tasks` of a stage whose function returns whether to stop the call."""

_pack = struct.Struct("5q").pack
_WORD, _TEXT = ctypes.c_int64, ctypes.c_char_p
_OVER_RANGE = ctypes.CFUNCTYPE(None, _TEXT, _WORD, _WORD)


class Check(NamedTuple):
    """What to raise when a stage has stopped the call."""

    error: Callable[[], Exception]
    blame: Callable[[Exception], None]
    """Names the op and the user's line, which the caller of a joined call cannot know."""

    def blamed_error(self) -> Exception:
        """Return the error, with its origin."""
        self.blame(error := self.error())
        return error


class Stage(NamedTuple):
    """`code(entry, first, end)` over `range(length)`, after all earlier stages have finished."""

    code: Code | None
    """None if `entry` is a table of pieces, as `driver.py` describes."""
    entry: bytes | int
    """The function's words, or the address of words that may change."""
    length: int
    tasks: int = 1
    helpers: int = 0
    """How many workers the work is long enough for."""
    check: Check | None = None

    def words(self) -> bytes:
        """Return it as the driver reads it."""
        code, entry, *sizes, _ = self
        if isinstance(entry, bytes):
            entry = _WORD.from_buffer(_TEXT(entry)).value
        return _pack(0 if code is None else code.address, entry, *sizes)


class Native(Joinable):
    """A call on the CPU that can be a part of a longer native call."""

    stages: Sequence[Stage]


class _Direct(Native):
    """A function that is called as it is, which spares eager mode the driver."""

    @property
    def stages(self) -> Sequence[Stage]:  # type: ignore[override]
        entry, _, length = self.args
        return [Stage(self.func.code, entry, length)]  # type: ignore[attr-defined]


@cache
def _leader() -> Callable[[bytes, int, int, int], int]:
    prototype = ctypes.CFUNCTYPE(_WORD, _TEXT, _WORD, ctypes.c_void_p, _WORD)
    return compile_function(for_processor(LEADER, host().triple), "lead", host()).function(
        prototype
    )


def _run(words: bytes, stages: Sequence[Stage], helpers: int, is_joined: bool) -> None:
    board, helpers = threads.enlist(helpers) if helpers else (0, 0)
    if (done := _leader()(words, len(stages), board, helpers)) < len(stages):
        check = stages[done].check
        assert check is not None
        raise check.blamed_error() if is_joined else check.error()


def staged(stages: Sequence[Stage], held: Any = None, *, is_joined: bool = False) -> Native:
    """Return the call that runs some stages. It keeps alive `held`, which they point into."""
    words = b"".join([stage.words() for stage in stages])
    helpers = max([stage.helpers for stage in stages], default=0)
    if helpers or any(stage.check for stage in stages):
        call = Native(_run, words, stages, helpers, is_joined)
    else:
        call = Native(_leader(), words, len(stages), 0, 0)
    call.stages, call.held = stages, held
    return call


def over_range(code: Code, length: int, tasks: int, helpers: int) -> Callable[[bytes], Native]:
    """Return what makes, from a function's words, the call of a single stage."""
    if tasks > 1 and helpers > 0:
        return lambda entry: staged([Stage(code, entry, length, tasks, min(helpers, tasks - 1))])
    function = code.function(_OVER_RANGE)
    return lambda entry: _Direct(function, entry, 0, length)


def joined(calls: Sequence[Native]) -> Native:
    """Return one call that does the work of these."""
    return staged([stage for call in calls for stage in call.stages], tuple(calls), is_joined=True)
