"""A `DTensor` as its local shard, and the sums that its ranks add up."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import torch

from dualopt.kernels.calls import Call
from dualopt.kernels.launch import Array
from dualopt.torch.memory import to_torch


def is_distributed(value: Any) -> bool:
    """Return whether a value is a `DTensor`, without importing that slow module."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def locals_of(tensors: Sequence[Any]) -> list[Any]:
    """Return each tensor's own shard, in less time than `local_of` takes for each."""
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def local_of(tensor: Any) -> torch.Tensor:
    """Return the tensor that has a `DTensor`'s memory. Any other tensor is its own."""
    found: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return found


def summed(values: torch.Tensor, groups: Sequence[Any]) -> torch.Tensor:
    """Return the sum over process groups, in rank order, so that all replicas get the same bits."""
    for group in groups:
        terms = values.new_empty(group.size() * values.numel())
        torch.distributed.all_gather_into_tensor(terms, values.reshape(-1), group=group)
        values = terms.view(-1, *values.shape).sum(0)
    return values


def _add_up(own: torch.Tensor, whole: torch.Tensor, groups: Sequence[Any]) -> None:
    whole.copy_(summed(own, groups))


@dataclass(frozen=True)
class Peers:
    """The ranks that hold a tensor's other shards, as an engine sees them."""

    groups: tuple[Any, ...]

    def __call__(self, own: Array, whole: Array) -> Call:
        return partial(_add_up, to_torch(own), to_torch(whole), self.groups)

    @property
    def _group(self) -> Any:
        (only,) = self.groups
        return only

    @property
    def rank(self) -> int:
        """This process's number in the one group."""
        return int(self._group.rank())

    @property
    def size(self) -> int:
        """The size of the one group."""
        return int(self._group.size())

    def trade(
        self, sent: Array, sent_counts: Sequence[int], got: Array, got_counts: Sequence[int]
    ) -> Call:
        """Return an all-to-all in the one group. It moves bytes, which every backend takes."""
        into, out_of = (to_torch(array.reshape(-1).view("uint8")) for array in (got, sent))
        coming, going = ([n * sent.dtype.itemsize for n in x] for x in (got_counts, sent_counts))
        all_to_all = torch.distributed.all_to_all_single
        return partial(all_to_all, into, out_of, coming, going, group=self._group)


def _axis(placement: Any) -> int | None:
    return getattr(placement, "dim", None)


class Box(NamedTuple):
    """Where a rank's shard lies in the whole tensor."""

    mesh: Any
    placements: tuple[Any, ...]
    whole: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any) -> "Box":
        """Return the box of a distributed parameter."""
        if any(placement.is_partial() for placement in tensor.placements):
            raise RuntimeError(
                f"a parameter has the placements {tensor.placements}, but a partial sum cannot be "
                "updated. Redistribute it to Shard or Replicate."
            )
        chunks = tensor.__create_chunk_list__()
        if len(chunks) != 1 or tuple(chunks[0].sizes) != local_of(tensor).shape:
            raise RuntimeError(
                f"the placements {tensor.placements} are not supported: a parameter's local shard "
                "must be one contiguous slice along each axis"
            )
        offsets, sizes = tuple(chunks[0].offsets), tuple(chunks[0].sizes)
        return cls(tensor.device_mesh, tensor.placements, tuple(tensor.shape), offsets, sizes)

    @property
    def axes(self) -> set[int]:
        """The tensor's axes that are sharded."""
        return {axis for axis in map(_axis, self.placements) if axis is not None}

    def parts(self, axis: int) -> int:
        """Return into how many shards an axis is cut."""
        return math.prod(
            self.mesh.size(at) for at, own in enumerate(self.placements) if _axis(own) == axis
        )

    @property
    def peers(self) -> Peers | None:
        """The ranks that hold the other shards."""
        along = [at for at, own in enumerate(self.placements) if _axis(own) is not None]
        return Peers(tuple(map(self.mesh.get_group, along))) if along else None

    @property
    def other_layout(self) -> str | None:
        """The placements, if they shard a tensor, and not as `fully_shard` alone does."""
        if not self.axes:
            return None
        cuts = [own for own in self.placements if _axis(own) is not None]
        if cuts != [sys.modules["torch.distributed.tensor"].Shard(0)]:
            return f"the placements {self.placements}"
        if (self.mesh.mesh.diff(dim=self.placements.index(cuts[0])) < 0).any():
            return f"a mesh whose ranks are not in ascending order, {self.mesh}"
        return None

    def shifted(self, leading: int) -> tuple[Any, ...]:
        """Return the placements of a tensor that has some more axes in front."""

        def moved(own: Any) -> Any:
            strided = {"split_factor": own.split_factor} if hasattr(own, "split_factor") else {}
            return type(own)(own.dim + leading, **strided)

        return tuple(moved(p) if leading and _axis(p) is not None else p for p in self.placements)

    def distributed(self, local: torch.Tensor, whole: Sequence[int]) -> torch.Tensor:
        """Return the `DTensor` of a shard whose last axes are cut as the parameter's first are."""
        leading = local.dim() - len(whole)
        like = torch.empty((*local.shape[:leading], *whole), device="meta")
        made: torch.Tensor = sys.modules["torch.distributed.tensor"].DTensor.from_local(
            local, self.mesh, self.shifted(leading), shape=like.shape, stride=like.stride()
        )
        return made

    def holds(self, value: Any, leading: int) -> bool:
        """Return whether a value is a `DTensor` that is sharded as the parameter is."""
        return is_distributed(value) and (
            (value.device_mesh, value.placements) == (self.mesh, self.shifted(leading))
        )

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """Return this rank's part of a tensor whose last axes have the parameter's whole shape."""
        spans = zip(self.offsets, self.sizes, strict=True)
        for axis, (first, size) in enumerate(spans, -len(self.whole)):
            whole = whole.narrow(axis, first, size)
        return whole
