"""Hooks: the user's functions that see a tensor's whole gradient, and may replace it."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from dualopt.eager.arguments import checked
from dualopt.eager.capturing import depend_on, refuse_in_capture, watcher
from dualopt.eager.dispatch import mode
from dualopt.eager.leaves import add_share, fitting
from dualopt.eager.ops.creation import clone
from dualopt.eager.origins import Origin, undifferentiable
from dualopt.eager.sparse import rows_of
from dualopt.eager.tensor import Tensor, exports, tick
from dualopt.eager.tracking import creating_graph, running_walk
from dualopt.kernels.dtypes import FLOATS

Hook: TypeAlias = Callable[[Tensor], Any]


class _OnParameters:
    """One guard for all parameters' hooks, so that a captured step does not check each of them."""

    changes = 0


_on_parameters = _OnParameters()


class _OnLeaf:
    """What a captured function assumes of the hooks of another leaf."""

    def __init__(self, leaf: Tensor) -> None:
        self._leaf = leaf

    @property
    def hooks(self) -> tuple[int, ...]:
        return tuple(hooks_of(self._leaf))


def hooks_of(tensor: Tensor) -> Mapping[int, Hook]:
    """Return a tensor's hooks, in the order of their registration."""
    hooks = getattr(tensor, "_hooks", None) if tensor._origin is None else tensor._origin.hooks
    return hooks or {}


class HookHandle:
    """What `register_hook` returns."""

    def __init__(self, hooks: dict[int, Hook], key: int, tensor: Tensor) -> None:
        self._hooks, self._key = hooks, key
        self._of_parameter = tensor.is_leaf and tensor._memory.holds_parameter
        self._is_captured = watcher.get() is not None

    def remove(self) -> bool:
        """Take the hook off its tensor, and return whether it was still on."""
        if not self._is_captured:
            refuse_in_capture("removing an older hook", "Remove it outside.")
        elif watcher.get() is None:
            raise RuntimeError(
                "this hook was registered inside a to_static function, so it is a part of that "
                "function's program. Register it under a condition, such as a layer's attribute."
            )
        _on_parameters.changes += self._of_parameter
        return self._hooks.pop(self._key, None) is not None


def _check_has_gradient(tensor: Tensor, asker: str) -> None:
    if tensor.stop_gradient or tensor._dtype not in FLOATS:
        why = "has stop_gradient=True" if tensor.stop_gradient else f"holds {tensor.dtype.name}"
        raise RuntimeError(f"{asker} needs a tensor that gets a gradient, but this one {why}")
    if tensor._device is not None:
        refuse_in_capture(f"{asker} on an older tensor", "Call it outside.")
    if tensor._origin is not None:
        tensor._origin.check_whole(asker)


@checked
def register_hook(tensor: Tensor, hook: Hook) -> HookHandle:
    """Have each backward pass call `hook(gradient)`, and go on with its result unless that is None.

    The hook gets a copy of the gradient, once all uses of the tensor are added up. Hooks run in the
    order of their registration. The handle that is returned has a method `remove()`.

    >>> x = dualopt.to_tensor([1.0, 2.0], stop_gradient=False)
    >>> handle = x.register_hook(lambda gradient: gradient.clip(max=3))
    >>> (x * x).sum().backward()
    >>> x.grad.tolist(), handle.remove()
    ([2.0, 3.0], True)
    """
    if not callable(hook):
        raise TypeError(f"a hook is a function of the gradient, got {type(hook).__name__}")
    _check_has_gradient(tensor, "register_hook()")
    mode.get().check_hookable(tensor)
    if (origin := tensor._origin) is None:
        hooks = tensor._hooks = getattr(tensor, "_hooks", {})
        _on_parameters.changes += tensor._memory.holds_parameter
    else:
        hooks = origin.hooks = {} if origin.hooks is None else origin.hooks
    hooks[key := tick()] = hook
    return HookHandle(hooks, key, tensor)


def retain_grads(tensor: Tensor) -> None:
    """Have a computed tensor keep, as `.grad`, its gradient from the latest backward pass.

    That is the gradient as the hooks registered so far leave it. Leaves keep theirs anyway.

    >>> y = dualopt.to_tensor([3.0], stop_gradient=False) * 2
    >>> y.retain_grads()
    >>> (y * y).backward()
    >>> y.grad.tolist()
    [12.0]
    """
    if tensor._origin is not None:
        _check_has_gradient(tensor, "retain_grads()")
        tensor._origin.retains = tensor._origin.retains or (weakref.ref(tensor), tick())


def _retain(tensor: Tensor | None, gradient: Tensor) -> None:
    """Note a gradient that the running walk is to leave with a tensor, if that still lives."""
    if tensor is None:
        return
    if (retained := running_walk().retained) is None:
        raise RuntimeError(
            "retain_grads() was called inside a to_static function, but backward() outside it. "
            "Call both inside, or use register_hook()."
        )
    add_share(retained, tensor, clone(gradient))


def _replaced(hook: Hook, gradient: Tensor) -> Tensor:
    """Both copies are C-contiguous, as they are when a program makes this call."""
    given, before = clone(gradient), exports.count
    if (result := hook(given)) is None:
        return clone(given)
    if not isinstance(result, Tensor):
        raise TypeError(f"a hook must return a tensor or None, got {type(result).__name__}")
    try:
        result = clone(fitting(gradient, result))
    except (TypeError, ValueError) as error:
        raise type(error)(f"a hook returned a gradient that does not fit: {error}") from None
    if creating_graph() and exports.count != before:
        return undifferentiable(result, [gradient, result], "a hook took values out of tensors")
    return result


def through_hooks(hooks: Sequence[Hook], gradient: Tensor) -> Tensor:
    """Return a gradient as some hooks leave it."""
    if hooks and rows_of(gradient) is not None:
        raise RuntimeError(
            "a hook would make a sparse gradient dense. Register it on the embedding's output, "
            "or use sparse=False."
        )
    for hook in hooks:
        gradient = mode.get().call_hook(partial(_replaced, hook), gradient)
    return gradient


def run_hooks(origin: Origin, gradient: Tensor) -> Tensor:
    """Put a computed tensor's gradient through its hooks. `retain_grads` takes its turn in them."""
    if hooks := dict(origin.hooks or {}):  # a copy, since a hook may remove itself
        if origin in (hooked := running_walk().hooked):
            raise RuntimeError(
                "a tensor with a hook is used outside the branch or the loop's iteration that "
                "computed it, so the hook would get its gradient in parts. Return it instead."
            )
        hooked.add(origin)
    if origin.retains is not None:
        tensor, since = origin.retains
        gradient = through_hooks([hooks.pop(key) for key in list(hooks) if key < since], gradient)
        _retain(tensor(), gradient)
    return through_hooks(list(hooks.values()), gradient)


def run_leaf_hooks(leaves: dict[Tensor, Tensor]) -> None:
    """Put each leaf's gradient from this walk through its hooks."""
    if watcher.get() is not None:
        depend_on(_on_parameters, "changes")
        for leaf in leaves:
            if leaf._device is not None and not leaf._memory.holds_parameter:
                depend_on(_OnLeaf(leaf), "hooks")
    for leaf, gradient in leaves.items():
        if hooks := getattr(leaf, "_hooks", None):
            leaves[leaf] = through_hooks(list(hooks.values()), gradient)
