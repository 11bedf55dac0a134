"""Settings that belong to one thread, and the scopes that change them for a `with` body."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeAlias, TypeVar, cast

_Value = TypeVar("_Value")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Setting(threading.local, Generic[_Value]):
    """A context variable that no other thread inherits, even one that starts in a copied context.

    Python runs `__init__` anew in each thread, so each has a variable of its own. The `asyncio`
    tasks of a thread keep their values apart, as with any context variable.
    """

    def __init__(self, name: str, default: _Value) -> None:
        variable = ContextVar(name, default=default)
        self.get: Callable[[], _Value] = variable.get
        self.set: Callable[[_Value], object] = variable.set


class Settable(Protocol):
    """What a scope can change, such as a `Setting`."""

    def get(self) -> Any: ...

    def set(self, value: Any, /) -> object: ...


Change: TypeAlias = tuple[Settable, Any]


class Scope:
    """Gives settings other values for a body or, as a decorator, for each call of a function.

    Ctrl-C can arrive at the end of `__enter__` or before the first line of `__exit__`, where no
    `finally` helps. But a `with` statement looks `__exit__` up before it enters, and drops it as it
    unwinds. So each look-up gives a new object, which restores the settings if it is dropped before
    it has finished. Wrapping a scope in `contextmanager` would lose that.
    """

    def __init__(self, *changes: Change) -> None:
        self._changes = changes
        self._lookups: dict[int, object] = {}
        """Each thread's latest look-up. Several threads may be inside one scope."""
        self._entries: dict[int, list[tuple[object, list[Change]]]] = {}
        """Each thread's open bodies: the look-up before each, and the values to go back to."""

    def __call__(self, function: _Function) -> _Function:
        @wraps(function)
        def scoped(*args: Any, **kwargs: Any) -> Any:
            with Scope(*self.changes()):  # calls may overlap in threads
                return function(*args, **kwargs)

        return cast(_Function, scoped)

    def changes(self) -> tuple[Change, ...]:
        """Return the settings, with their values for a body that begins now."""
        return self._changes

    def __enter__(self) -> None:
        changes, earlier = self.changes(), []
        for setting, _ in changes:
            earlier.append((setting, setting.get()))
        thread = threading.get_ident()
        self._entries.setdefault(thread, []).append((self._lookups.get(thread), earlier))
        for setting, value in changes:
            setting.set(value)

    def _leave(self, watch: list[object], *error: object) -> None:
        # A generator may be closed by another thread, whose settings this scope never changed.
        if not (entries := self._entries.get(threading.get_ident())):
            return
        for setting, value in entries[-1][1]:
            setting.set(value)
        entries.pop()
        watch.clear()

    def _abandon(self, lookup: object, dropped: object) -> None:
        if (entries := self._entries.get(threading.get_ident())) and entries[-1][0] is lookup:
            self._leave([])

    def _new_exit(self) -> Callable[..., None]:
        lookup = self._lookups[threading.get_ident()] = object()
        watch: list[object] = []
        leave = partial(self._leave, watch)
        watch.append(weakref.ref(leave, partial(self._abandon, lookup)))
        return leave

    class _Exit:
        def __get__(self, scope: Scope | None, kind: type) -> Callable[..., None]:
            if scope is None:  # as `ExitStack` looks it up
                return lambda scope, *error: scope._leave([])
            return scope._new_exit()

    if TYPE_CHECKING:

        def __exit__(self, *error: object) -> None: ...
    else:
        __exit__ = _Exit()
