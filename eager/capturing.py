"""The hooks through which Python state stays live in a function that `jit.to_static` captures."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, cast

if TYPE_CHECKING:
    from dualopt.eager.tensor import Tensor

from dualopt.kernels.settings import Setting

_Value = TypeVar("_Value")
_Method = TypeVar("_Method", bound=Callable[..., None])


class Watcher(Protocol):
    """What is told of Python state while a function is captured."""

    def depends(self, owner: object, name: str) -> None:
        """Note that the program holds while an attribute stays as the recording leaves it."""

    def reads(self, owner: object, name: str) -> None:
        """Note that the program holds only for calls that begin with this attribute as it is."""

    def lists(self, owner: object, kind: type) -> None:
        """Note that the function looks for all of an object's attributes of a kind."""

    def exposes(self, owner: object) -> None:
        """Note that the function gets an object's `__dict__`, to read and write as it likes."""

    def writes(self, owner: object, name: str, *, deletes: bool = False) -> None:
        """Note that an attribute is about to be set or deleted, as each call must leave it."""

    def has_changed(self, item: object, names: Sequence[str]) -> bool:
        """Return whether the function has set one of these attributes, or changed a container."""

    def has_written(self, tensor: Tensor) -> bool:
        """Return whether an op that was recorded so far changes a tensor."""

    def reads_values(self, tensor: Tensor, *, shares: bool = False) -> None:
        """Note that the host gets a tensor's values, or its memory. Raise if they are not known."""

    def defers(self, function: Callable[..., None], args: Any, kwargs: Any) -> None:
        """Have each run call a function at this point."""


watcher: Setting[Watcher | None] = Setting("watcher", None)


def attributes_of(owner: object) -> dict[str, Any]:
    """Return an object's `__dict__`, without telling the watcher."""
    return object.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]


def depend_on(owner: object, name: str) -> None:
    """Have a function that is being captured be recorded again once an attribute changes."""
    if (current := watcher.get()) is not None:
        current.depends(owner, name)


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
        current.writes(owner, self._name)


class Moving(_Attribute[_Value]):
    """An attribute that changes from call to call, so that a captured function cannot use it."""

    def _on_read(self, current: Watcher, owner: object) -> None:
        refuse_in_capture(f"using {type(owner).__name__}'s {self._name}", "Do that outside it.")

    def _on_write(self, current: Watcher, owner: object, value: _Value) -> None:
        self._on_read(current, owner)
