"""Seeing, at each step and for thousands of tensors, that each is still what it was."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

address_of = torch.Tensor.data_ptr


def _form(tensor: Any) -> tuple[Any, ...]:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        return ()
    return type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.is_neg()


def _guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return `torch.compile`'s native test of forms, several times as fast as reading them.

    It is not a public part of torch, so where it is missing the test says no, and `Forms` reads.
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


class Forms:
    """Some tensors' types, dtypes, devices, shapes and strides. It keeps none of them alive."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._forms = list(map(_form, tensors))
        self.surely = _guard(tensors)
        """Given as many tensors, returns True if they have these forms, or False in doubt."""

    def fit(self, tensors: Sequence[Any]) -> bool:
        """Read whether tensors have these forms. `surely` minds `requires_grad` and modes too."""
        if list(map(_form, tensors)) != self._forms:
            return False
        self.surely = _guard(tensors)
        return True
