"""Room for what a step measures of its gradients, and the launches that give the global norms."""

from collections.abc import Mapping

import numpy as np

from dualopt.kernels.calls import Call
from dualopt.kernels.dtypes import FLOAT64
from dualopt.kernels.ir.nodes import Slot
from dualopt.kernels.launch import Column, Launch, Words
from dualopt.optimizer.groups import Groups
from dualopt.optimizer.state.placement import Exchange
from dualopt.optimizer.step import slots
from dualopt.optimizer.step.entries import Entries
from dualopt.optimizer.step.gate import GLOBAL_NORM, TOTALS, keeping_norm
from dualopt.optimizer.step.owners import PerMember
from dualopt.optimizer.step.signature import NO_CLIP, OPTIMIZERS_CLIP

Steps = list[Launch | Call]


def by_name(columns: Mapping[Slot, Column]) -> dict[str, Column]:
    """Return columns as a launch takes them."""
    return {slot.name: column for slot, column in columns.items()}


def totals_shape(groups: int) -> tuple[int, int]:
    """Return the shape of an exchange of global clips' sums: the optimizer's, then each group's."""
    return 2, 1 + groups


class Norms:
    """Each gradient's measures. Those under one global clip stand together, in order."""

    def __init__(self, entries: Entries, groups: Groups, exchange: Exchange | None) -> None:
        self._device, columns = entries.device, [b.columns for b in entries.batches.values()]
        positions = np.concatenate([own.position for own in columns])
        clips = np.concatenate([own.global_clip for own in columns])
        order = np.lexsort((positions, clips))
        self.count = count = len(order)
        kinds, firsts, sizes = np.unique(clips[order], return_index=True, return_counts=True)
        self._own, self._first = np.zeros((2, len(groups.members)), np.int64)
        self._own[positions[order]] = np.arange(count)
        self._first[positions[order]] = np.repeat(firsts, sizes)
        self.measures = self._device.zeros((4, count), FLOAT64)
        self.squares = PerMember(self.measures[:2], positions[order])
        self._starts = [self._device.address(self.measures) + 8 * count * k for k in range(4)]
        self._of_clip = firsts[kinds == OPTIMIZERS_CLIP].tolist()
        self.are_known = bool(self._of_clip) or all(own.needs_norm for own in entries.batches)
        """Whether there is one norm that stands for the whole step."""
        self.last = self._device.upload(np.array(np.nan))
        kinds, firsts, sizes = (column[kinds != NO_CLIP] for column in (kinds, firsts, sizes))
        heads = self.columns(firsts, firsts)
        self.steps: Steps = [Launch(GLOBAL_NORM, sizes, by_name(heads))] if len(sizes) else []
        """What turns the sums of squares into each clip's norm."""
        if exchange is not None:
            self.steps = self._exchanged(exchange, len(groups.groups), kinds, sizes, heads)

    def _exchanged(
        self, exchange: Exchange, groups: int, clips: Words, sizes: Words, heads: dict[Slot, Column]
    ) -> Steps:
        own, whole = arrays = [self._device.zeros(totals_shape(groups), FLOAT64) for _ in range(2)]
        given, added = (self._device.address(x) + 8 * (clips - OPTIMIZERS_CLIP) for x in arrays)
        totals = {slots.TOTAL: given, slots.SHRUNK_TOTAL: given + own.strides[0]}
        sums = {slots.SQUARES: added, slots.SHRUNK_SQUARES: added + own.strides[0]}
        return [
            Launch(TOTALS, sizes, by_name({**heads, **totals}), arrays),
            exchange(own, whole),
            Launch(GLOBAL_NORM, np.ones_like(sizes), by_name({**heads, **sums}), arrays),
        ]

    def columns(self, own: int | Words, first: int | Words) -> dict[Slot, Column]:
        """Return the addresses of the measures at `own`, under the clips that start at `first`."""
        plain, shrunk, norm, limit = self._starts
        return {
            slots.SQUARES: plain + 8 * own,
            slots.SHRUNK_SQUARES: shrunk + 8 * own,
            slots.GLOBAL_NORM: norm + 8 * first,
            slots.PERCENTILE_LIMIT: limit + 8 * own,
        }

    def keeping(self, gate: Mapping[Slot, Column], *, accumulates: bool) -> Launch:
        """Return the launch that leaves the step's norm in `last`."""
        kernel = keeping_norm(of_clip=bool(self._of_clip), accumulates=accumulates)
        columns = {**gate, **self.columns(0, sum(self._of_clip))}
        columns[slots.LAST_NORM] = self._device.address(self.last)
        return Launch(kernel, np.array([self.count]), by_name(columns))

    def columns_of(self, positions: Words) -> dict[Slot, Column]:
        """Return the addresses of the measures of the members at these positions."""
        return self.columns(self._own[positions], self._first[positions])
