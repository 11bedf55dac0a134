"""The entries of a step's table: each parameter's arrays, checked, held and located once.

A parameter joins at its first gradient, and the others' entries stay as they are.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter, is_
from typing import NamedTuple

import numpy as np

from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Device, HostArray
from dualopt.kernels.launch import Array, Words
from dualopt.optimizer.state.store import State
from dualopt.optimizer.step.signature import Signature, Target
from dualopt.optimizer.step.tracing import Traced

_array_of = attrgetter("_data")
_attributes_of = attrgetter("_life", "_regularizer", "_need_clip", "_rate._multiplier")


class Entry(NamedTuple):
    """One parameter's arrays. Holding them keeps each address in the table valid."""

    target: Target
    dense: Array
    """The parameter's shard, or if that is strided, the dense copy that is updated for it."""
    state: list[Array]


class Columns(NamedTuple):
    """A word for each entry of a batch. `state` has a row of addresses for each array."""

    position: Words
    group: Words
    global_clip: Words
    size: Words
    first: Words
    whole_size: Words
    row_size: Words
    whole_row_size: Words
    parameter: Words
    state: Words


@dataclass(frozen=True)
class Batch:
    """The entries of one signature, which share each launch."""

    traced: Traced
    words: Words
    multipliers: HostArray

    @property
    def columns(self) -> Columns:
        """The words, by name."""
        named = len(Columns._fields) - 1
        return Columns._make([*self.words.T[:named], self.words.T[named:]])


class Entries:
    """The parameters that a step can update, on one device."""

    def __init__(self, first: Target) -> None:
        self.device: Device = first.shard.tensor._device
        self.by_parameter: dict[Tensor, Entry] = {}
        self.batches: dict[Signature, Batch] = {}
        self.strided: list[tuple[Array, Array]] = []
        """Each strided shard with its dense copy. A kernel walks memory in order."""
        self._first_key = first.member.key
        self._spans: list[tuple[int, int, str]] = []
        self._tensors: list[Tensor] = []
        self._arrays: list[Array] = []
        self._parameters: list[Parameter] = []
        self._attributes: list[tuple[object, ...]] = []

    def are_current(self) -> bool:
        """Return whether each parameter still has the array and the attributes that it had."""
        return (
            all(map(is_, map(_array_of, self._tensors), self._arrays))
            and list(map(_attributes_of, self._parameters)) == self._attributes
        )

    def claim(self, target: Target) -> None:
        """Raise unless a parameter can be updated in one step with the others."""
        device, key, tensor = self.device, target.member.key, target.shard.tensor
        if tensor._device is not device:
            raise ValueError(
                f"parameter {self._first_key!r} is on {device.place.name}, but "
                f"{key!r} is on {tensor.place.name}. Use one optimizer for each device."
            )
        if not device.is_writable(array := tensor._data):
            raise ValueError(f"parameter {key!r} lies in read-only memory")
        if array.size and (start := device.addresses([array])[0]):
            at = bisect(self._spans, span := (start, start + array.nbytes, key))
            for other_start, other_end, other in self._spans[max(at - 1, 0) : at + 1]:
                if other_start < span[1] and start < other_end:
                    raise ValueError(
                        f"parameters {other!r} and {key!r} share memory. To tie weights, use one "
                        "Parameter in both places."
                    )
            self._spans.insert(at, span)

    def add(self, joining: Sequence[tuple[Target, Traced, State]]) -> None:
        """Add parameters that have been claimed, with their kernels and their state."""
        words: dict[Signature, list[list[int]]] = defaultdict(list)
        multipliers: dict[Signature, list[tuple[float, ...]]] = defaultdict(list)
        kernels: dict[Signature, Traced] = {}
        for target, traced, state in joining:
            words[target.signature].append(self._hold(target, state))
            multipliers[target.signature].append(target.multipliers)
            kernels[target.signature] = traced
        for signature, traced in kernels.items():
            new = np.array(words[signature], np.int64), np.array(multipliers[signature])
            if (old := self.batches.get(signature)) is not None:
                new = np.vstack([old.words, new[0]]), np.vstack([old.multipliers, new[1]])
            order = new[0][:, 0].argsort()  # all ranks then exchange sums in one order
            self.batches[signature] = Batch(traced, new[0][order], new[1][order])
        self.batches = dict(sorted(self.batches.items(), key=lambda item: item[1].words[0, 0]))

    def _hold(self, target: Target, state: State) -> list[int]:
        """Keep a parameter's arrays, and return its words in the order of `Columns`."""
        member, shard = target.member, target.shard
        parameter, array = member.parameter, shard.tensor._data
        dense = array if array.flags.c_contiguous else self.device.copy(array)
        if dense is not array:
            self.strided.append((array, dense))
        entry = self.by_parameter[parameter] = Entry(
            target, dense, list(map(_array_of, state.values()))
        )
        for tensor, held in shard.sources:
            self._tensors.append(tensor)
            self._arrays.append(held)
        if isinstance(parameter, Parameter):
            self._parameters.append(parameter)
            self._attributes.append(_attributes_of(parameter))
        sizes = array.size, shard.first, shard.whole_size, *(shard.rows or (1, 1))[:2]
        addresses = self.device.addresses([dense, *entry.state])
        return [member.position, member.group, target.global_clip, *sizes, *addresses]
