"""Combining replicas' tensors: first those of this process, in order, and then the ranks'."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Literal, TypeAlias

import numpy as np

from dualopt.eager.dispatch import mark_written
from dualopt.eager.tensor import Tensor
from dualopt.kernels.cpu.device import CPU
from dualopt.kernels.device import Device, HostArray
from dualopt.kernels.launch import Array
from dualopt.parallel.buckets import Exchange, Form
from dualopt.parallel.sums import add_up
from dualopt.parallel.world import World

Terms: TypeAlias = Sequence[Sequence[Tensor | None]]
"""For each replica, its tensor of each key, or None where it has none."""
Weighing: TypeAlias = Literal["sum", "batch", "given"]
"""A plain sum, a mean over all samples, or a mean over those of the replicas that gave a term."""


def form_of(key: str, tensor: Tensor) -> Form:
    """Return a tensor's description under a key."""
    return Form(key, tensor._data.shape, tensor._data.size, tensor._dtype)


_described = lru_cache(maxsize=1 << 16)(Form.__str__)


def dense_on(device: Device, tensor: Tensor) -> Array:
    """Return a tensor's values as a C-contiguous array of a device, copied only if need be."""
    if tensor._device is not device:
        return device.upload(tensor.numpy())
    return tensor._data if tensor._data.flags.c_contiguous else device.copy(tensor._data)


def overwrite(target: Tensor, device: Device, values: Array) -> None:
    """Copy an array of a device, flat or not, into a tensor, unless it is the tensor's own."""
    if values is not target._data:
        mark_written([target._memory])
        source = values if device is target._device else device.download(values)
        with device.active():
            target._device.write(target._data, source.reshape(target._shape))


def _quotient(parts: HostArray, whole: HostArray) -> HostArray:
    return np.asarray(parts / np.where(whole > 0, whole, 1))


class Reducer:
    """Sums tensors on one device, into buffers that it keeps for each key."""

    def __init__(self, device: Device, world: World | None) -> None:
        self.device = device
        self.world = world if world is not None and world.size > 1 else None
        self.exchange = None if self.world is None else Exchange(device, self.world)
        self._buffers: dict[tuple[str, Form, int], Array] = {}

    def beside(self, tensor: Tensor) -> Tensor:
        """Return a tensor if it lies on this device, or else a copy that does."""
        device = self.device
        return tensor if tensor._device is device else Tensor(dense_on(device, tensor), device)

    def _buffer(self, use: str, form: Form, size: int) -> Array:
        if (use, form, size) not in self._buffers:
            self._buffers[use, form, size] = self.device.zeros((size,), form.dtype)
        return self._buffers[use, form, size]

    def _local(
        self, forms: Sequence[Form], terms: Sequence[list[Array | None]], weights: HostArray
    ) -> list[Array]:
        if len(terms) == 1 and (weights[weights > 0] == 1).all():
            return terms[0]
        outs = [self._buffer("local", form, form.size) for form in forms]
        add_up(self.device, outs, terms, weights)
        return outs

    def combine(
        self,
        forms: Sequence[Form],
        terms: Terms,
        samples: Sequence[float],
        weighing: Weighing,
        *,
        shards: bool = False,
    ) -> dict[str, Array]:
        """Return the sum of each key for which some replica with samples has a term.

        The arrays hold until the next call. With `shards`, they are this rank's shard alone, which
        is flat unless the rank owns the whole tensor.
        """
        for own in terms:
            for form, term in zip(forms, own, strict=True):
                if term is not None and (term._shape, term._dtype) != (form.shape, form.dtype):
                    raise ValueError(f"the replicas hold {form}, but got {form_of(form.key, term)}")
        counts = (
            np.array(samples, float) if weighing != "sum" else np.array(samples, bool).astype(float)
        )
        given = np.array([[term is not None for term in own] for own in terms], bool)
        held = counts[:, None] * given
        by_rank = np.append(held.sum(0), counts.sum())[None]
        if self.world is not None:
            self.world.meet(
                f"a sum of tensors, weighed by {weighing!r}", list(map(_described, forms))
            )
            by_rank = self.world.table(by_rank[0])
        wanted = np.flatnonzero(by_rank[:, :-1].any(0)).tolist()
        held, by_rank, total = held[:, wanted], by_rank[:, wanted], by_rank[:, -1].sum()
        chosen = tuple(forms[at] for at in wanted)
        whole = {"sum": np.ones(()), "batch": total, "given": by_rank.sum(0)}[weighing]
        with self.device.active():
            arrays = [
                [
                    None if (t := own[at]) is None else dense_on(self.device, t).reshape(-1)
                    for at in wanted
                ]
                for own in terms
            ]
            if self.exchange is None:
                sums = self._local(chosen, arrays, _quotient(held, whole))
            elif weighing == "sum":
                summed = self._local(chosen, arrays, held)
                sums = self._across(self.exchange, chosen, summed, by_rank > 0, shards=shards)
            else:
                summed = self._local(chosen, arrays, _quotient(held, held.sum(0)))
                weights = _quotient(by_rank, whole)
                sums = self._across(self.exchange, chosen, summed, weights, shards=shards)
        rank = self.world.rank if shards and self.world is not None else None
        return {
            form.key: total.reshape(form.shape) if rank in (None, form.owner) else total
            for form, total in zip(chosen, sums, strict=True)
        }

    def _across(
        self,
        exchange: Exchange,
        forms: tuple[Form, ...],
        own: Sequence[Array | None],
        weights: HostArray,
        *,
        shards: bool,
    ) -> list[Array]:
        spans = list(map(exchange.shard, forms))
        sizes = (s.stop - s.start if shards else f.size for f, s in zip(forms, spans, strict=True))
        outs = [self._buffer("all", form, size) for form, size in zip(forms, sizes, strict=True)]
        filled = outs if shards else [out[span] for out, span in zip(outs, spans, strict=True)]
        exchange.sum_shards(forms, own, weights, filled)
        if not shards:
            exchange.gather(forms, outs)
        return outs

    def broadcast(self, doing: str, named: Mapping[str, Tensor]) -> list[str]:
        """Give tensors rank 0's values, and return the keys of those that this changes."""
        changed = []
        if self.world is not None:
            self.world.meet(doing, [str(form_of(*item)) for item in named.items()])
            for key, tensor in named.items():
                before = (host := tensor.numpy()).tobytes()
                self.world.broadcast(host)
                if host.tobytes() != before:
                    overwrite(tensor, CPU, host)
                    changed.append(key)
        return changed
