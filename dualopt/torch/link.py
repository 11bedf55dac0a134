"""A link: one of torch's parameters, and ours on its memory."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch

from dualopt.eager.parameter import Parameter
from dualopt.kernels.ir.nodes import BLOCK
from dualopt.optimizer.state.placement import SHORTEST_ROW, Rows, Shard
from dualopt.torch.memory import FLOATS, check_supported, from_torch, memory_order, our_dtype
from dualopt.torch.shards import Box, is_distributed, local_of

Order = tuple[int, ...] | None


def permuted(tensor: torch.Tensor, order: Sequence[int] | None) -> torch.Tensor:
    """Return a view with the last axes in some order."""
    if order is None or (leading := tensor.dim() - len(order)) < 0:
        return tensor
    return tensor.permute([*range(leading), *(leading + axis for axis in order)])


def unpermuted(tensor: torch.Tensor, order: Order) -> torch.Tensor:
    """Undo `permuted`."""
    return permuted(tensor, order and sorted(order, key=order.__getitem__))


def row_size(shape: Sequence[int]) -> int | None:
    """Return the size of a tensor's rows, if low-bit blocks are cut within them.

    A whole tensor's blocks are cut as its shards' are, so that its state can be resharded.
    """
    size = math.prod(shape[1:])
    return size if len(shape) > 1 and size >= SHORTEST_ROW else None


def _geometry(box: Box) -> tuple[int, Rows | None, bool]:
    """Return a shard's first element and its rows, and whether blocks would cross its edges."""
    strides = [math.prod(box.whole[axis + 1 :]) for axis in range(len(box.whole))]
    first = sum(offset * stride for offset, stride in zip(box.offsets, strides, strict=True))
    if box.axes <= {0}:
        size = row_size(box.whole)
        return first, (size and Rows(size, size, False)) or None, bool(box.axes and not size)
    if box.axes <= {0, 1}:
        parts = box.parts(1)
        aligned = box.whole[1] % parts == 0 and strides[0] // parts % BLOCK == 0
        return first, Rows(max(math.prod(box.sizes[1:]), 1), strides[0], True), not aligned
    return first, None, True


class Key(str):
    """A parameter's position, which keys its rounding noise. Errors show its name, or its shape."""

    name: str | None
    _shown: str

    @classmethod
    def of(cls, parameter: torch.Tensor, position: int, name: str | None) -> Self:
        """Return the key of a parameter, which has a name if its group has "param_names"."""
        key = cls(position)
        key.name = name
        key._shown = repr(name) if name else f"'{position}' (shape {list(parameter.shape)})"
        return key

    def __repr__(self) -> str:
        return self._shown


class Link:
    """A torch parameter, and ours on its memory.

    Args:
        reordered: Whether ours has the axes in the order of that memory, so that no step copies it.
    """

    def __init__(self, parameter: torch.Tensor, key: Key, *, reordered: bool = False) -> None:
        self.theirs, self.key, what = parameter, key, f"parameter {key!r}"
        self.box = Box.of(parameter) if is_distributed(parameter) else None
        check_supported(local := local_of(parameter), what)
        axes = zip(local.shape, local.stride(), strict=True)
        if local.numel() and any(stride == 0 and size > 1 for size, stride in axes):
            raise RuntimeError(f"{what} is an expanded tensor, whose elements share memory")
        if local.is_neg():
            raise RuntimeError(f"{what} is a lazily negated view: call resolve_neg() on it")
        self.place, self.shape = local.device, local.shape
        self.order: Order = memory_order(local) if reordered and self.box is None else None
        self.ours = Parameter(from_torch(permuted(local.detach(), self.order)))
        self.gradient_dtype = self.wanted_gradient_dtype()
        if self.box is None:
            size = row_size(self.ours._shape)
            first, rows, exact = 0, None if size is None else Rows(size, size, False), False
        else:
            first, rows, exact = _geometry(self.box)
        peers = None if self.box is None else self.box.peers
        described = rows, exact, our_dtype(self.gradient_dtype), peers
        self.shard = Shard(self.ours.detach(), first, parameter.numel(), (), *described)
        if (box := self.box) is not None:
            self.shard = self.shard._replace(whole_shape=box.whole, other_layout=box.other_layout)

    def wanted_gradient_dtype(self) -> torch.dtype:
        """Return the dtype that the parameter's gradients have, by its `grad_dtype`."""
        parameter = self.theirs
        wanted: Any = getattr(parameter, "grad_dtype", parameter.dtype)
        if wanted is None or self.box is not None:  # any is allowed, or FSDP's policy decides
            wanted = parameter.dtype if parameter.grad is None else parameter.grad.dtype
        return wanted if wanted in FLOATS else parameter.dtype

    @property
    def is_sharded(self) -> bool:
        """Whether other ranks hold parts of the parameter."""
        return self.shard.peers is not None

    @property
    def has_sparse_gradient(self) -> bool:
        """Whether the parameter's gradient is now a list of rows, which need the axes in order."""
        return self.theirs.grad is not None and self.theirs.grad.is_sparse

    def is_outdated(self) -> bool:
        """Return whether the parameter's present gradient needs another link."""
        is_turned = self.order is not None and self.has_sparse_gradient
        return is_turned or self.wanted_gradient_dtype() != self.gradient_dtype

    def checked(self, gradient: torch.Tensor) -> torch.Tensor:
        """Return a gradient, or this rank's shard of it, if it fits the parameter."""
        if gradient.is_sparse and self.box is not None:
            raise RuntimeError(
                f"the gradient of {self.key!r} is sparse, but its parameter is a DTensor. "
                "Use sparse=False in the embedding."
            )
        found = gradient.dtype, gradient.shape, gradient.device
        if found != (wanted := (self.gradient_dtype, self.shape, self.place)):
            raise RuntimeError(
                f"the gradient of {self.key!r} has the dtype, shape and device {found}, but its "
                f"parameter has {wanted}"
            )
        return gradient

    def walkable(self, gradient: torch.Tensor) -> torch.Tensor:
        """Return a dense gradient's shard as the kernels walk it, which may be a copy."""
        if (box := self.box) is not None and is_distributed(gradient):
            spread: Any = gradient
            if not box.holds(spread, 0):
                spread = spread.redistribute(box.mesh, box.placements)
            local: Any = local_of(spread)
            gradient = local.wait() if hasattr(local, "wait") else local
        gradient = gradient.clone() if gradient._is_zerotensor() else gradient  # it has no memory
        check_supported(gradient, f"the gradient of {self.key!r}")
        self.checked(gradient)
        if not gradient.is_neg() and permuted(gradient, self.order).is_contiguous():
            return gradient
        return permuted(gradient.detach().resolve_neg(), self.order).contiguous()
