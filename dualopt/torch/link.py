"""A link: one of torch's parameters, and ours on its memory."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from dualopt.eager.parameter import Parameter
from dualopt.torch.memory import check_supported, from_torch, memory_order


class Link(NamedTuple):
    """A torch parameter, and ours on its memory, with the axes in the order of that memory."""

    theirs: torch.Tensor
    ours: Parameter
    order: tuple[int, ...] | None

    def inward(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor of the parameter's shape, after any leading axes, in memory order."""
        return _permuted(tensor, self.order)

    def outward(self, tensor: torch.Tensor) -> torch.Tensor:
        """Undo `inward`."""
        if self.order is None:
            return tensor
        return _permuted(tensor, sorted(self.order, key=self.order.__getitem__))


def _permuted(tensor: torch.Tensor, order: Sequence[int] | None) -> torch.Tensor:
    if order is None or (leading := tensor.dim() - len(order)) < 0:
        return tensor
    return tensor.permute([*range(leading), *(leading + axis for axis in order)])


def link_in_order(parameter: torch.Tensor, order: tuple[int, ...] | None) -> Link:
    """Return the link that walks a parameter's axes in this order."""
    return Link(parameter, Parameter(from_torch(_permuted(parameter, order))), order)


def link_to(parameter: torch.Tensor) -> Link:
    """Return a parameter's link, or raise if a kernel cannot update it."""
    check_supported(parameter, "a parameter")
    axes = zip(parameter.shape, parameter.stride(), strict=True)
    if parameter.numel() and any(stride == 0 and size > 1 for size, stride in axes):
        raise RuntimeError("a parameter is an expanded tensor, whose elements share memory")
    return link_in_order(parameter, memory_order(parameter))
