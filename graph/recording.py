"""The calls that turn recording on and off, and that declare a program's feeds."""

from collections.abc import Sequence
from typing import Any

from dualopt.eager import dispatch
from dualopt.eager.dispatch import EAGER, in_mode
from dualopt.eager.ops.creation import float_dtype
from dualopt.eager.shapes import as_shape
from dualopt.graph.program import Program
from dualopt.graph.recorder import Recorder
from dualopt.graph.variable import Variable
from dualopt.kernels.dtypes import DTypeLike, as_dtype
from dualopt.kernels.places import PlaceLike, set_device
from dualopt.kernels.settings import Change, Scope

_default = Recorder(Program(), Program())


def _recorder() -> Recorder:
    current = dispatch.mode.get()
    return current if isinstance(current, Recorder) else _default


def default_main_program() -> Program:
    """Return the program that ops are recorded into: the guard's, or else the process's own."""
    return _recorder().main


def default_startup_program() -> Program:
    """Return the program that initializes the parameters made while recording."""
    return _recorder().startup


def enable_static() -> None:
    """From now on, record this thread's ops into the default program instead of running them."""
    dispatch.mode.set(_recorder())


def disable_static(place: PlaceLike | None = None) -> None:
    """From now on, run this thread's ops at once. A `place` goes to `set_device` first."""
    if place is not None:
        set_device(place)
    dispatch.mode.set(EAGER)


def in_dynamic_mode() -> bool:
    """Return whether ops run at once."""
    return dispatch.mode.get() is EAGER


class _Guard(Scope):
    """A scope that records. Without a startup program, it keeps the one it is entered under."""

    def __init__(self, main: Program, startup: Program | None) -> None:
        super().__init__()
        self._main, self._startup = main, startup

    def changes(self) -> tuple[Change, ...]:
        startup = default_startup_program() if self._startup is None else self._startup
        return in_mode(Recorder(self._main, startup)).changes()


def program_guard(main_program: Program, startup_program: Program | None = None) -> Scope:
    """Record the body's ops into `main_program`, with or without `enable_static()`.

    Parameters made in the body have their values at once. Running `startup_program` gives them
    those values again, and resets their optimizer state.
    """
    startup = default_startup_program() if startup_program is None else startup_program
    for program in (main_program, startup):
        if not isinstance(program, Program):
            raise TypeError(f"program_guard takes Programs, got {type(program).__name__}")
    return _Guard(main_program, startup_program)


def data(
    name: str, shape: Sequence[Any], dtype: DTypeLike | None = None, lod_level: int = 0
) -> Variable:
    """Declare an input of the program. A size of None or -1 may differ from run to run."""
    if in_dynamic_mode():
        raise RuntimeError(
            "static.data declares an input of a program, but none is being recorded. "
            "Call it under static.program_guard(...), or after dualopt.enable_static()."
        )
    program = default_main_program()
    if not isinstance(name, str) or not name:
        raise TypeError(f"a feed's name must be a non-empty string, got {name!r}")
    if name in program._feeds:
        raise ValueError(f"the program already has a feed named {name!r}")
    if lod_level != 0:
        raise ValueError(f"lod_level must be 0, got {lod_level}: pad sequences to one length")
    sizes = as_shape([-1 if size == None else size for size in shape], lowest=-1)  # noqa: E711
    chosen = float_dtype(None) if dtype is None else as_dtype(dtype)
    feed = Variable(name, tuple(None if size == -1 else size for size in sizes), chosen)
    program._feeds[name] = feed
    program._variables.add(feed)
    return feed
