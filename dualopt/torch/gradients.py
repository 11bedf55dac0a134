"""Torch's gradients as a step takes them: the addresses of dense ones, the rows of sparse ones."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import repeat
from operator import is_
from typing import Any, TypeAlias

import torch

from dualopt.eager.ops.lookups import bind_sparse_sums
from dualopt.kernels.dtypes import INT64
from dualopt.optimizer.step.gradients import RowArrays
from dualopt.torch.link import Link
from dualopt.torch.memory import device_of, from_torch
from dualopt.torch.shards import locals_of
from dualopt.torch.watching import Forms, address_of

Sparse: TypeAlias = Mapping[Link, torch.Tensor]
Found: TypeAlias = tuple[list[int], Sparse, Sequence[torch.Tensor]]
"""An address for each link's gradient, which for a sparse one is not read; the sparse gradients;
and what the other addresses point to, of which some may be copies."""


def _found(links: Sequence[Link], dense: list[Any], sparse: Mapping[int, torch.Tensor]) -> Found:
    addresses = list(map(address_of, dense))
    if 0 in addresses:
        if any(g.numel() and not at for g, at in zip(dense, addresses, strict=True)):
            raise RuntimeError("a gradient has no memory: its storage was freed")
        addresses = [address or 1 for address in addresses]  # empty, but not missing
    for at in sparse:
        addresses.insert(at, 1)
    return addresses, {links[at]: links[at].checked(g) for at, g in sparse.items()}, dense


def read(links: Sequence[Link], gradients: Sequence[Any]) -> Found:
    """Check each link's gradient, and copy those that the kernels cannot walk."""
    sparse = {at: g for at, g in enumerate(gradients) if g.is_sparse}
    dense = [links[at].walkable(g) for at, g in enumerate(gradients) if at not in sparse]
    return _found(links, dense, sparse)


class Reader:
    """Does `read` for the same links at each step, faster while the gradients keep their forms."""

    def __init__(self, links: Sequence[Link]) -> None:
        self._links, self._distributed = links, any(link.box is not None for link in links)
        self._placements = [link.box and link.box.placements for link in links]
        self._forms: Forms | None = None
        self._sparse: list[int] = []

    def _dense(self, gradients: list[Any]) -> list[Any]:
        own = locals_of(gradients) if self._distributed else gradients
        return [g for at, g in enumerate(own) if at not in self._sparse] if self._sparse else own

    def _are_placed(self, gradients: list[Any]) -> bool:
        specs = map(getattr, gradients, repeat("_spec"), repeat(None))
        return list(map(getattr, specs, repeat("placements"), repeat(None))) == self._placements

    def read(self, gradients: list[Any]) -> Found | None:
        """Return the gradients, or None if one needs another link."""
        forms, dense, sparse = self._forms, gradients, {}
        if self._sparse or self._distributed:
            dense = self._dense(gradients)
            sparse = {at: gradients[at] for at in self._sparse if gradients[at].is_sparse}
        if (
            forms is not None
            and len(sparse) == len(self._sparse)
            and (not self._distributed or self._are_placed(gradients))
            and (forms.surely(*dense) or forms.fit(dense))
        ):
            if not sparse and 0 not in (addresses := list(map(address_of, dense))):
                return addresses, {}, dense
            return _found(self._links, dense, sparse)
        if any(map(Link.is_outdated, self._links)):
            return None
        found, self._forms = read(self._links, gradients), None
        self._sparse = [at for at, gradient in enumerate(gradients) if gradient.is_sparse]
        if all(map(is_, found[-1], dense := self._dense(gradients))):
            self._forms = Forms(dense)
        return found


def may_overflow_unseen(gradients: Sequence[torch.Tensor]) -> bool:
    """Return whether adding up a row's scaled repeats may overflow after `GradScaler`'s check.

    It adds them up itself only in float16, whose range also keeps the scale far from the others'.
    """
    has_sparse = any(gradient.is_sparse for gradient in gradients)
    return has_sparse and all(gradient.dtype != torch.float16 for gradient in gradients)


def _bad_index(link: Link, axis: int, found: int) -> Exception:
    return IndexError(
        f"the sparse gradient of {link.key!r} has index {found} on axis {axis}, not in "
        f"[0, {link.shape[axis]})"
    )


def _row_numbers(link: Link, indices: torch.Tensor) -> torch.Tensor:
    """Return the row that each column of indices names. Where there is none, it is out of range."""
    if (device := device_of(link.place)).is_host:  # torch never asks a GPU for our errors
        for axis, given in enumerate(from_torch(indices)._data):
            device.range_check(given, 0, link.shape[axis], partial(_bad_index, link, axis))()
    flat = indices[0] if len(indices) else indices.new_zeros(indices.shape[1])
    for axis in range(1, len(indices)):
        own, size = indices[axis], link.shape[axis]
        flat = torch.where((own >= 0) & (own < size), flat * size + own, -1)
    return flat


def rows_of(link: Link, gradient: torch.Tensor) -> RowArrays:
    """Return a sparse gradient with each row's repeats added up. Its sparse axes count as one."""
    axes, device = gradient.sparse_dim(), device_of(link.place)
    size, width = math.prod(link.shape[:axes]), math.prod(link.shape[axes:])
    flat = _row_numbers(link, gradient._indices())
    values = gradient._values().resolve_neg().reshape(len(flat), width)
    ids, given = from_torch(flat)._data, from_torch(values)._data
    rows = RowArrays(device.empty(ids.shape, INT64), device.empty(given.shape, given.dtype))
    bind_sparse_sums(device, rows, given, ids, size=size)()
    return rows
