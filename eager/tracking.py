"""The switch that says whether ops are noted for autodiff."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ContextDecorator
from contextvars import ContextVar
from typing import Any

tracking = ContextVar("tracking", default=True)


def is_grad_enabled() -> bool:
    """Return whether ops are noted for autodiff."""
    return tracking.get()


class _Tracking(ContextDecorator):
    """Turns the noting of ops on or off for a body, or for each call of a function."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._earlier: list[bool] = []

    def _recreate_cm(self) -> _Tracking:
        return _Tracking(self._enabled)  # calls of a decorated function may overlap in threads

    def __enter__(self) -> None:
        self._earlier.append(tracking.get())
        tracking.set(self._enabled)

    def __exit__(self, *error: object) -> None:
        tracking.set(self._earlier.pop())


class set_grad_enabled:  # noqa: N801 - used like a function
    """Turn the noting of ops for autodiff on or off: from now on, for a body, or as a decorator."""

    def __init__(self, mode: bool) -> None:
        self._enabled, self._earlier = bool(mode), tracking.get()
        tracking.set(self._enabled)

    def __enter__(self) -> None:
        tracking.set(self._enabled)

    def __exit__(self, *error: object) -> None:
        tracking.set(self._earlier)

    def __call__(self, func: Callable[..., Any]) -> Callable[..., Any]:
        tracking.set(self._earlier)  # as a decorator, it holds only during calls
        return _Tracking(self._enabled)(func)


def no_grad(func: Callable[..., Any] | None = None) -> Any:
    """Keep ops from being noted for autodiff, as a context manager or a decorator.

    >>> w = dualopt.to_tensor([1.0], stop_gradient=False)
    >>> with dualopt.no_grad():
    ...     (w * 2).stop_gradient
    True
    """
    guard = _Tracking(False)
    return guard if func is None else guard(func)
