"""Translating a parameter's entry in torch's `state` into our state."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from dualopt.eager.tensor import Tensor
from dualopt.kernels.codecs.low_bit import RANGE
from dualopt.kernels.dtypes import DType
from dualopt.optimizer.state.layout import Layout
from dualopt.optimizer.state.loading import check_saved, decoded, loaded
from dualopt.optimizer.state.store import State, copied
from dualopt.torch.link import Link, link_in_order
from dualopt.torch.memory import from_torch, memory_order, to_torch

Views = Mapping[torch.Tensor, Tensor]
"""Our array behind each tensor that was published to torch."""


class Dialect(NamedTuple):
    """How one of torch's classes keeps its state."""

    names: Mapping[str, str]
    """Torch's name for each of our accumulators."""
    counts: bool
    """Whether it has a step count. SGD has none, and starts anew whenever it has no buffer."""

    def theirs(self, name: str) -> str:
        """Return torch's name for one of our arrays."""
        stem = name.removesuffix(RANGE)
        return self.names.get(stem, stem) + name[len(stem) :]

    def read(self, entry: Any, layout: Layout, optional: Collection[str]) -> dict[str, Any]:
        """Return an entry under our names, without the `optional` arrays that are not in use."""
        if not isinstance(entry, Mapping):
            raise ValueError(f"a parameter's state must be a dict, got {type(entry).__name__}")
        ours = {b + end: a + end for a, b in self.names.items() for end in ("", RANGE)}
        unused = set(optional) - set(layout.arrays)
        given = {str(ours.get(k, k)): v for k, v in entry.items() if v is not None}
        given = {k: v for k, v in given.items() if k.removesuffix(RANGE) not in unused}
        if self.counts or not given:
            return given
        if any(name in layout.arrays and name not in given for name in self.names):
            return given if set(given) - set(layout.arrays) else {}
        return {"step": 1, **given}


def _inward(link: Link, given: Mapping[str, Any], layout: Layout) -> State:
    state = {}
    for name, value in given.items():
        tensor = torch.as_tensor(value)
        if name == "step":
            tensor = tensor.to(torch.int64)
        per_element = name in layout.arrays and layout.arrays[name].per == "element"
        state[name] = from_torch(link.inward(tensor) if per_element else tensor)
    return state


def _decoded_if_reordered(link: Link, given: dict[str, Any], layout: Layout) -> dict[str, Any]:
    """Decode the 8-bit accumulators whose blocks were cut in another order of the axes."""
    given = dict(given)
    for name in [name for name in given if name + RANGE in given]:
        codes = torch.as_tensor(given[name])
        if not codes.numel():
            continue
        order = memory_order(codes[(0,) * (codes.dim() - link.theirs.dim())])
        if order != link.order:
            then = link_in_order(link.theirs, order)
            packed = _inward(then, {name: codes, name + RANGE: given.pop(name + RANGE)}, layout)
            quantity, device = layout.quantities[name].as_saved(name, packed), then.ours._device
            specs = quantity.arrays.items()
            arrays = {end: copied(packed[name + end], spec.dtype, device) for end, spec in specs}
            given[name] = then.outward(to_torch(decoded(arrays, quantity, then.ours)))
    return given


def _lies_as(own: Tensor, seen: Tensor, dtype: DType) -> bool:
    """Return whether torch's view, in a parameter's present order, is still our whole array."""
    device = own._device
    return (
        device is seen._device
        and (own.dtype, own._shape) == (dtype, seen._shape)
        and device.is_dense(seen._data)
        and device.address(own._data) == device.address(seen._data)
    )


def taken(key: str, link: Link, given: dict[str, Any], layout: Layout, views: Views) -> State:
    """Return our state for what `Dialect.read` gave. It is copied, unless it is a view of ours."""
    state = _inward(link, given, layout)
    check_saved(key, state, link.ours, layout)
    if given.keys() == layout.arrays.keys() and all(
        isinstance(value, torch.Tensor)
        and value in views
        and views[value]._device is link.ours._device
        and _lies_as(views[value], state[name], layout.arrays[name].dtype)
        for name, value in given.items()
    ):
        return {name: views[value] for name, value in given.items()}
    given = _decoded_if_reordered(link, given, layout)
    return loaded(_inward(link, given, layout), link.ours, layout)
