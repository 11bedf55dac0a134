"""Cheap ways to see that nothing has changed since the last step, for thousands of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def form_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a test that other tensors have these ones' types, devices, shapes and strides.

    It is the native test of `torch.compile`, several times as fast as reading the attributes. That
    is not a public part of torch, so where it is missing the test says no, and callers then read.
    """
    try:
        guards: Any = torch._C._dynamo.guards
        check: Callable[..., bool] = guards.TensorGuards(
            *tensors,
            dynamic_dims_sizes=[list(t.shape) for t in tensors],
            dynamic_dims_strides=[list(t.stride()) for t in tensors],
        ).check
    except (AttributeError, TypeError):
        return lambda *others: False
    return check


class Edits:
    """Whether any of some `WatchedDict`s has been changed."""

    seen = False


def _noting(name: str) -> Callable[..., Any]:
    def method(self: "WatchedDict", *args: Any, **kwargs: Any) -> Any:
        self.edits.seen = True
        return getattr(dict, name)(self, *args, **kwargs)

    return method


class WatchedDict(dict[str, Any]):
    """A parameter's entry in torch's state, which tells of changes. Its copies are plain dicts."""

    __slots__ = ("edits",)

    def __init__(self, items: Any = ()) -> None:
        super().__init__(items)
        self.edits = Edits()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    __setitem__, __delitem__, __ior__ = map(_noting, ("__setitem__", "__delitem__", "__ior__"))
    pop, popitem, clear = map(_noting, ("pop", "popitem", "clear"))
    update, setdefault = map(_noting, ("update", "setdefault"))
