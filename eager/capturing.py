"""The hooks through which Python state stays live in a function that `jit.to_static` captures."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Generic, Protocol, TypeVar, cast

from dualopt.kernels.settings import Setting

_Value = TypeVar("_Value")
_Method = TypeVar("_Method", bound=Callable[..., None])


class Watcher(Protocol):
    """What is told of Python state while a function is captured."""

    def depends(self, owner: object, counter: str) -> None:
        """Note that the program holds until an attribute of `owner` counts another change."""

    def reads(self, owner: object, name: str) -> None:
        """Note that the program holds only for calls that begin with this attribute as it is."""

    def sets(self, owner: object, name: str, value: Any) -> None:
        """Note that each call leaves an attribute with this value."""

    def defers(self, function: Callable[..., None], args: Any, kwargs: Any) -> None:
        """Have each run call a function at this point."""


watcher: Setting[Watcher | None] = Setting("watcher", None)


def depend_on(owner: object, counter: str) -> None:
    """Have a function that is being captured be recorded again once a count of changes moves."""
    if (current := watcher.get()) is not None:
        current.depends(owner, counter)


def refuse_in_capture(what: str, instead: str) -> None:
    """Raise if a function is being captured."""
    if watcher.get() is not None:
        raise RuntimeError(
            f"{what} inside a to_static function would happen only once, when it is recorded. "
            f"{instead}"
        )


def deferred(method: _Method) -> _Method:
    """Make a method that changes Python state happen in each run of a captured function."""

    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> None:
        if (current := watcher.get()) is None:
            method(*args, **kwargs)
        else:
            current.defers(method, args, kwargs)

    return cast(_Method, call)


class _Attribute(Generic[_Value]):
    """An attribute that lies in its owner's `__dict__`, under its own name."""

    def __set_name__(self, kind: type, name: str) -> None:
        self._name = name

    def __get__(self, owner: object, kind: type | None = None) -> _Value:
        if owner is None:
            return self  # type: ignore[return-value]
        if (current := watcher.get()) is not None:
            self._on_read(current, owner)
        try:
            return owner.__dict__[self._name]  # type: ignore[no-any-return]
        except KeyError:
            raise AttributeError(f"{type(owner).__name__} has no {self._name!r} yet") from None

    def __set__(self, owner: object, value: _Value) -> None:
        if (current := watcher.get()) is not None:
            self._on_write(current, owner, value)
        owner.__dict__[self._name] = value

    def _on_read(self, current: Watcher, owner: object) -> None:
        raise NotImplementedError

    def _on_write(self, current: Watcher, owner: object, value: _Value) -> None:
        raise NotImplementedError


class Watched(_Attribute[_Value]):
    """An attribute with few values, for each of which a captured function keeps a program."""

    def _on_read(self, current: Watcher, owner: object) -> None:
        current.reads(owner, self._name)

    def _on_write(self, current: Watcher, owner: object, value: _Value) -> None:
        current.sets(owner, self._name, value)


class Moving(_Attribute[_Value]):
    """An attribute that changes from call to call, so that a captured function cannot use it."""

    def _on_read(self, current: Watcher, owner: object) -> None:
        refuse_in_capture(f"using {type(owner).__name__}'s {self._name}", "Do that outside it.")

    def _on_write(self, current: Watcher, owner: object, value: _Value) -> None:
        self._on_read(current, owner)
