"""Forward hooks: functions that run before and after a layer's `forward`."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol


class Hook(NamedTuple):
    """A registered function, and how it is called."""

    function: Callable[..., Any]
    is_pre: bool
    with_kwargs: bool
    always_call: bool = False


class _Hooked(Protocol):
    _layer_hooks: tuple[Hook, ...] | None
    """Replaced at each change, never mutated, so that `to_static` guards it as any attribute."""

    def forward(self, *args: Any, **kwargs: Any) -> Any: ...


class HookHandle:
    """What registering a forward hook returns. As a context manager, it removes the hook on exit.

    A handle that is deep-copied together with its layer removes the hook from the copy.
    """

    def __init__(self, layer: _Hooked, hook: Hook) -> None:
        self._layer, self._hook = layer, hook

    def remove(self) -> None:
        """Remove the hook from the layer, if it is still there."""
        kept = tuple(hook for hook in self._layer._layer_hooks or () if hook is not self._hook)
        self._layer._layer_hooks = kept or None

    def __enter__(self) -> "HookHandle":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def register(layer: _Hooked, hook: Hook, *, prepend: bool) -> HookHandle:
    """Add a hook after the layer's others, or before them."""
    if not callable(hook.function):
        raise TypeError(f"hook must be a function, got {hook.function!r}")
    others = layer._layer_hooks or ()
    layer._layer_hooks = (hook, *others) if prepend else (*others, hook)
    return HookHandle(layer, hook)


_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _before(hook: Hook, layer: _Hooked, inputs: tuple[Any, ...], kwargs: Any) -> _Arguments:
    if not hook.with_kwargs:
        found = hook.function(layer, inputs)
        return inputs if found is None else found if isinstance(found, tuple) else (found,), kwargs
    if (found := hook.function(layer, inputs, kwargs)) is None:
        return inputs, kwargs
    if not (isinstance(found, tuple) and len(found) == 2 and isinstance(found[0], tuple | list)):
        raise TypeError(
            "a forward pre-hook with with_kwargs=True must return None or (inputs, kwargs), a "
            f"tuple and a dict, got {found!r}"
        )
    return tuple(found[0]), found[1]


def _after(hook: Hook, layer: _Hooked, inputs: tuple[Any, ...], kwargs: Any, output: Any) -> Any:
    found = hook.function(layer, inputs, *([kwargs] if hook.with_kwargs else []), output)
    return output if found is None else found


def call_hooked(layer: _Hooked, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `forward` between the hooks that the layer has when the call begins."""
    hooks = layer._layer_hooks or ()
    pending, output = [hook for hook in hooks if not hook.is_pre], None
    try:
        for hook in hooks:
            if hook.is_pre:
                inputs, kwargs = _before(hook, layer, inputs, kwargs)
        output = layer.forward(*inputs, **kwargs)
        while pending:
            output = _after(pending.pop(0), layer, inputs, kwargs, output)
    except Exception:
        for hook in pending:
            try:
                if hook.always_call:
                    _after(hook, layer, inputs, kwargs, output)
            except Exception as error:  # the first error is the one to raise
                warnings.warn(f"a hook with always_call=True also raised {error!r}", stacklevel=3)
        raise
    return output
