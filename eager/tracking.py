"""The switch that says whether ops are noted for autodiff, and the settings of a reverse walk."""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dualopt.eager.arguments import checked
from dualopt.kernels.settings import Scope, Setting

if TYPE_CHECKING:
    from dualopt.eager.tensor import Tensor


@dataclass(eq=False)
class Walk:
    """A running reverse walk, which partial walks inside it share. A node is an origin or leaf."""

    creates_graph: bool = False
    """Whether its own ops are noted, so that the gradients can be differentiated."""
    skipped: Set[object] = frozenset()
    """The nodes whose gradients nobody needs."""
    ends: Set[object] = frozenset()
    """The origins whose gradients are needed, but not those of their inputs."""
    asked: dict[object, Tensor | None] = field(default_factory=dict)
    """The origins whose gradients are to be returned, each with its gradient once that is whole."""
    retained: dict[Tensor, Tensor] | None = None
    """The gradients for `retain_grads`, if this walk can leave any."""
    hooked: set[object] = field(default_factory=set)
    """The origins whose hooks have been called."""
    recomputed: dict[object, list[Tensor | None]] = field(default_factory=dict)
    """The values that the latest recomputation has made, for origins that are yet to be visited."""
    recomputations: list[range] = field(default_factory=list)
    """The times of each recomputation's ops, which serve more origins than the one that asked."""


tracking = Setting("tracking", True)
walking: Setting[Walk | None] = Setting("walking", None)


def running_walk() -> Walk:
    """Return the walk that has called an origin's `contributions`."""
    walk = walking.get()
    assert walk is not None
    return walk


def creating_graph() -> bool:
    """Return whether the gradients that are being computed are to be differentiated."""
    return (walk := walking.get()) is not None and walk.creates_graph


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


def enable_grad(func: Callable[..., Any] | None = None) -> Any:
    """Have ops noted for autodiff again inside `no_grad`, as a context manager or a decorator.

    >>> w = dualopt.to_tensor([1.0], stop_gradient=False)
    >>> with dualopt.no_grad(), dualopt.enable_grad():
    ...     (w * 2).stop_gradient
    False
    """
    scope = tracked(True)
    return scope if func is None else scope(func)
