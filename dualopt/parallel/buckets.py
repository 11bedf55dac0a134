"""Reduce-scatter and all-gather of many tensors, packed into flat buckets.

A bucket has one slot for each rank. The slots of all buckets, end to end, hold that rank's shard
of each tensor. Sums are done by our own kernel, since MPI promises no order and has no bfloat16.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from dualopt.kernels.device import Device, HostArray
from dualopt.kernels.dtypes import UINT8, DType
from dualopt.kernels.launch import Array
from dualopt.optimizer.state.placement import span_of
from dualopt.parallel import world as mpi
from dualopt.parallel.sums import add_up, copy_all

_ALIGNMENT = 64


class Form(NamedTuple):
    """A tensor's key, shape and dtype, on which all ranks agree."""

    key: str
    shape: tuple[int, ...]
    size: int
    dtype: DType
    owner: int | None = None
    """The rank whose shard is all of it. Without one, each rank has a run of its blocks."""

    def __str__(self) -> str:
        return f"{self.key!r}: {self.dtype.name}{list(self.shape)}"


class _Part(NamedTuple):
    """Some elements of tensor `at`, and the byte of a slot at which they lie."""

    at: int
    span: slice
    offset: int


class _Bucket(NamedTuple):
    parts: Sequence[list[_Part]]
    counts: list[int]
    """How many bytes of each rank's slot are in use."""


def _slots(
    forms: Sequence[Form], rank: int, ranks: int, room: int
) -> list[tuple[list[_Part], int]]:
    """Lay a rank's shards into slots of `room` bytes: each slot's parts, and its bytes in use."""
    slots, parts, used = [], list[_Part](), 0
    for at, form in enumerate(forms):
        span = span_of(form.key, form.size, form.owner, rank, ranks)
        first = span.start
        while first < span.stop:
            if used == room:
                slots.append((parts, used))
                parts, used = [], 0
            end = min(span.stop, first + (room - used) // form.dtype.itemsize)
            parts.append(_Part(at, slice(first, end), used))
            used += -(-(end - first) * form.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
            first = end
    return [*slots, (parts, used)] if parts else slots


@lru_cache(maxsize=256)
def _buckets(forms: tuple[Form, ...], ranks: int, nbytes: int) -> list[_Bucket]:
    room = max(nbytes // ranks // _ALIGNMENT, 1) * _ALIGNMENT
    by_rank = [_slots(forms, rank, ranks, room) for rank in range(ranks)]
    most = max(map(len, by_rank))
    padded = (slots + [([], 0)] * (most - len(slots)) for slots in by_rank)
    return [
        _Bucket([parts for parts, _ in slots], [used for _, used in slots])
        for slots in zip(*padded, strict=True)
    ]


class Exchange:
    """Moves flat arrays of one device among the ranks, through two buffers that it keeps."""

    def __init__(self, device: Device, world: mpi.World) -> None:
        self._device, self._world = device, world
        self._buffers = [device.empty((0,), UINT8)] * 2
        self._others = [rank for rank in range(world.size) if rank != world.rank]

    def shard(self, form: Form) -> slice:
        """Return this rank's elements of a tensor."""
        return span_of(form.key, form.size, form.owner, self._world.rank, self._world.size)

    def _buffer(self, which: int, bucket: _Bucket) -> Array:
        nbytes = max(bucket.counts) * self._world.size
        if self._buffers[which].size < nbytes:
            self._buffers[which] = self._device.zeros((nbytes,), UINT8)
        return self._buffers[which][:nbytes]

    def _in_slot(self, buffer: Array, rank: int, part: _Part, forms: Sequence[Form]) -> Array:
        start = rank * (buffer.size // self._world.size) + part.offset
        shape = (part.span.stop - part.span.start,)
        return self._device.carve(buffer, start, shape, forms[part.at].dtype)

    def sum_shards(
        self,
        forms: tuple[Form, ...],
        own: Sequence[Array | None],
        weights: HostArray,
        shards: Sequence[Array],
    ) -> None:
        """Fill this rank's `shards` with the weighted sums of all ranks' `own`, in rank order."""
        device, me = self._device, self._world.rank
        firsts = [self.shard(form).start for form in forms]

        def given(part: _Part) -> Array | None:
            return None if (array := own[part.at]) is None else array[part.span]

        for bucket in _buckets(forms, self._world.size, mpi.BUCKET_BYTES):
            sent, received = self._buffer(0, bucket), self._buffer(1, bucket)
            going = [(r, p) for r in self._others for p in bucket.parts[r] if own[p.at] is not None]
            packed = [self._in_slot(sent, rank, part, forms) for rank, part in going]
            copy_all(device, packed, [given(part) for _, part in going])
            self._world.trade(device, sent, received, bucket.counts)
            parts = bucket.parts[me]
            terms = [
                [given(p) if rank == me else self._in_slot(received, rank, p, forms) for p in parts]
                for rank in range(self._world.size)
            ]
            outs = [
                shards[at][span.start - firsts[at] : span.stop - firsts[at]]
                for at, span, _ in parts
            ]
            add_up(device, outs, terms, weights[:, [part.at for part in parts]])

    def gather(self, forms: tuple[Form, ...], wholes: Sequence[Array]) -> None:
        """Fill each array's other shards from the ranks that own them."""
        device, me = self._device, self._world.rank
        for bucket in _buckets(forms, self._world.size, mpi.BUCKET_BYTES):
            slots = self._buffer(0, bucket)
            packed = [self._in_slot(slots, me, part, forms) for part in bucket.parts[me]]
            copy_all(device, packed, [wholes[at][span] for at, span, _ in bucket.parts[me]])
            self._world.gather(device, slots, bucket.counts)
            coming = [(rank, part) for rank in self._others for part in bucket.parts[rank]]
            arrived = [self._in_slot(slots, rank, part, forms) for rank, part in coming]
            copy_all(device, [wholes[part.at][part.span] for _, part in coming], arrived)
