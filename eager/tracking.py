"""The switch that says whether ops are noted for autodiff."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.kernels.settings import Scope, Setting

tracking = Setting("tracking", True)
walking: Setting[object | None] = Setting("walking", None)
"""A token of the reverse walk that is running, which the walks inside it share. Else None."""


def is_grad_enabled() -> bool:
    """Return whether ops are noted for autodiff."""
    return tracking.get()


def tracked(enabled: bool) -> Scope:
    """Note a body's ops or not. Unlike `set_grad_enabled`, it does nothing until entered."""
    return Scope((tracking, enabled))


class set_grad_enabled(Scope):  # noqa: N801 - used like a function
    """Turn the noting of ops for autodiff on or off: from now on, for a body, or as a decorator."""

    @checked
    def __init__(self, mode: bool) -> None:
        super().__init__((tracking, bool(mode)))
        self._before_the_call = tracking.get()
        tracking.set(bool(mode))

    def __enter__(self) -> None:
        tracking.set(self._before_the_call)  # which is what the body's end goes back to
        super().__enter__()

    def __call__(self, func: Callable[..., Any]) -> Any:
        tracking.set(self._before_the_call)  # as a decorator, it holds only during calls
        return super().__call__(func)


def no_grad(func: Callable[..., Any] | None = None) -> Any:
    """Keep ops from being noted for autodiff, as a context manager or a decorator.

    >>> w = dualopt.to_tensor([1.0], stop_gradient=False)
    >>> with dualopt.no_grad():
    ...     (w * 2).stop_gradient
    True
    """
    scope = tracked(False)
    return scope if func is None else scope(func)
