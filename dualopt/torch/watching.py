"""Seeing, at each step, that thousands of tensors and each group's options are what they were."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import compress
from operator import is_not
from typing import Any

import torch

address_of = torch.Tensor.data_ptr


def _form(tensor: Any) -> tuple[Any, ...]:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        return ()
    is_lazy = tensor.is_neg() or tensor._is_zerotensor()
    return type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride(), is_lazy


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


def _reading(value: Any, *, live: bool) -> Any:
    """Return what shows a change in place, or None for a value that has none.

    Args:
        live: Whether kernels would read a tensor on a GPU where it lies.
    """
    if live and getattr(value, "is_cuda", False):
        return value.data_ptr(), value.dtype, value.device, value.shape
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str) or not isinstance(value, Sequence):
        return None
    readings = [_reading(item, live=live) for item in value]
    if isinstance(value, tuple) and readings.count(None) == len(readings):
        return None
    return [item if read is None else read for item, read in zip(value, readings, strict=True)]


class GroupValues:
    """A group's options as they were last read.

    Args:
        for_kernels: Those of `names` that a kernel can read from a tensor on its GPU.
    """

    def __init__(
        self, group: Mapping[str, Any], names: Iterable[str], for_kernels: Collection[str]
    ) -> None:
        self._for_kernels = for_kernels
        self._values: dict[str, Any] = dict.fromkeys(names)
        self._readings: dict[str, Any] = {}
        self.note(group, list(self._values))

    def note(self, group: Mapping[str, Any], names: Iterable[str]) -> None:
        """Read some options anew."""
        for name in names:
            value = self._values[name] = group.get(name)
            self._readings.pop(name, None)
            if (reading := _reading(value, live=name in self._for_kernels)) is not None:
                self._readings[name] = reading

    def changed(self, group: Mapping[str, Any]) -> list[str]:
        """Return the options that were replaced, or changed in place."""
        values = self._values
        names = list(compress(values, map(is_not, map(group.get, values), values.values())))
        for name, old in self._readings.items():
            if name not in names and _reading(values[name], live=name in self._for_kernels) != old:
                names.append(name)
        return names

    def read_on_host(self) -> list[str]:
        """Return the options with tensors whose values the host reads, and not a kernel."""
        return [
            name
            for name, value in self._values.items()
            for item in (value if isinstance(value, Sequence) else [value])
            if isinstance(item, torch.Tensor) and not (item.is_cuda and name in self._for_kernels)
        ]
