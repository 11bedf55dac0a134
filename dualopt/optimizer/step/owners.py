"""Owners: under sharding, each tensor of a rule with shapes lies whole on one rank."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Array, Words
from dualopt.optimizer.groups import Groups, Member
from dualopt.optimizer.state.placement import Ranks
from dualopt.optimizer.step.signature import Signature


def _work(member: Member) -> int:
    """Return the cost of multiplying a parameter by its transpose, on its shorter side."""
    shape = member.parameter._shape
    return math.prod(shape) * min(math.prod(shape[:1]), math.prod(shape[1:]))


def dealt(groups: Groups, ranks: int) -> dict[Tensor, int]:
    """Deal parameters out, the costliest first, each to the rank with the least work of its rule.

    Groups are dealt in order, so a new one moves no earlier parameter.
    """
    loads: dict[str, list[int]] = defaultdict(lambda: [0] * ranks)
    owners = {}
    for member in sorted(groups.members.values(), key=lambda own: (own.group, -_work(own))):
        load = loads[groups.groups[member.group].definition.kind]
        owner = owners[member.parameter] = load.index(min(load))
        load[owner] += _work(member)
    return owners


class PerMember(NamedTuple):
    """A float64 array with a column for each of the members at some positions."""

    array: Array
    positions: Words


class FromOwners:
    """Hands the numbers that only a tensor's owner has worked out to all ranks."""

    def __init__(
        self,
        device: Device,
        ranks: Ranks | None,
        positions: Mapping[Signature, Words],
        members: int,
    ) -> None:
        self._device, self._ranks = device, ranks
        self._owned, self._elsewhere = np.zeros((2, members), bool)
        for signature, own in positions.items():
            self._owned[own] = ranks is not None and signature.form is not None
            self._elsewhere[own] = signature.elsewhere

    def calls(self, doing: str, tables: Sequence[PerMember]) -> list[Call]:
        """Return the one exchange that completes some tables, or none if they have no owners."""
        needed = any(self._owned[table.positions].any() for table in tables)
        return [partial(self._complete, doing, tables)] if needed else []

    def _complete(self, doing: str, tables: Sequence[PerMember]) -> None:
        assert self._ranks is not None
        own = np.zeros((max(len(table.array) for table in tables), len(self._owned)))
        for array, positions in tables:
            own[: len(array), positions] = self._device.download(array)
        own[:, self._elsewhere] = 0
        whole = self._ranks.merge(own, doing)
        for array, positions in tables:
            self._device.write(array, whole[: len(array)].take(positions, axis=1))
