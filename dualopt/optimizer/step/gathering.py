"""Gathering: where ranks hold runs of a tensor's rows, one of them runs its matrix functions.

Only values of the parameter's shape are sharded. Every rank has all others whole, so those need
not be sent as arguments, and go to all ranks as results.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import setitem

from dualopt.kernels.calls import Call, InTurn
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT64
from dualopt.kernels.ir.nodes import Slot
from dualopt.kernels.ir.shaped import Shape
from dualopt.kernels.launch import Array
from dualopt.kernels.pipeline import Apply
from dualopt.optimizer.state.placement import Peers

_ALIGNMENT = 256


@dataclass(frozen=True)
class Split:
    """Tensors of one shape, whose first axis is cut into equal runs, as far as it reaches."""

    peers: Peers
    shape: Shape

    def items(self, step: Apply, slot: Slot) -> int:
        """Return how many items one tensor has in a function's slot, on the rank with the most."""
        if (extent := step.extents[slot]) is not None:
            return math.prod(extent)
        return -(-self.shape[0] // self.peers.size) * math.prod(self.shape[1:])

    def nbytes(self, step: Apply) -> list[int]:
        """Return the same in bytes, for each of a function's slots."""
        return [self.items(step, slot) * slot.dtype.itemsize for slot in step.extents]

    def room_for_one(self, applies: Sequence[Apply]) -> int:
        """Estimate the bytes that a rank needs for each tensor that it takes of a stack.

        All ranks must agree on this, so it depends on shapes alone.
        """
        slots = (item for step in applies for item in step.extents.items())
        whole = sum(math.prod(self.shape if x is None else x) * s.dtype.itemsize for s, x in slots)
        return 3 * whole + self.peers.size * sum(sum(self.nbytes(step)) for step in applies)


class Gathering:
    """The exchanges of one stack. Each rank takes a run of its tensors.

    Args:
        dealt: How many tensors the earlier stacks had, so that ranks take turns at an odd one.
    """

    def __init__(self, split: Split, applies: Sequence[Apply], height: int, dealt: int) -> None:
        self._split, self._peers, self._height = split, split.peers, height
        rank, ranks = split.peers.rank, split.peers.size
        self._counts = [len(range((at - dealt) % ranks, height, ranks)) for at in range(ranks)]
        self.count = self._counts[rank]
        """How many tensors this rank takes."""
        self._own = slice(sum(self._counts[:rank]), sum(self._counts[: rank + 1]))
        self._starts: dict[Slot, int] = {}
        # What is on its way lies first, and then each slot's array, which the kernels work on.
        self.nbytes = ranks * self.count * max(max(split.nbytes(step)) for step in applies)
        for step in applies:
            for slot, nbytes in zip(step.extents, split.nbytes(step), strict=True):
                self._starts[slot] = -(-self.nbytes // _ALIGNMENT) * _ALIGNMENT
                self.nbytes = self._starts[slot] + height * nbytes

    def staged(self, device: Device, buffer: Array, step: Apply) -> dict[Slot, Array]:
        """Return the arrays in which this rank's kernels see a function's slots."""
        shapes = {slot: (self._height, self._split.items(step, slot)) for slot in step.extents}
        return {s: device.carve(buffer, self._starts[s], own, s.dtype) for s, own in shapes.items()}

    def exchanges(
        self, device: Device, buffer: Array, step: Apply, stacks: dict[Slot, Array]
    ) -> tuple[Call, Call]:
        """Return the calls before and after a function, given its arrays if it runs here."""
        before: list[Call] = []
        after: list[Call] = []
        for slot, staged in self.staged(device, buffer, step).items():
            items, is_sharded = staged.shape[1], step.extents[slot] is None
            passing = device.carve(buffer, 0, (self._peers.size, self.count, items), slot.dtype)
            here = passing, [self.count * items] * self._peers.size
            spread = staged, [count * items for count in self._counts]
            pairs = []
            if self.count:
                whole = stacks[slot].reshape(self.count, -1).view(slot.dtype)
                copy = staged[self._own] if slot in step.inputs else passing
                pairs = list(_runs(passing, whole)) if is_sharded else [(copy, whole)]
            if slot in step.inputs:
                before += [self._peers.trade(*spread, *here)] if is_sharded else []
                before += [partial(setitem, target, ..., source) for source, target in pairs]
            else:
                after += [partial(setitem, target, ..., source) for target, source in pairs]
                after.append(self._peers.trade(*here, *spread))
        return InTurn(before), InTurn(after)

    def if_asked(self, device: Device, asked: Array, before: Call, call: Call, after: Call) -> Call:
        """Return the call that does all this only if a tensor asks, which the ranks agree on."""
        own, whole = (device.zeros(asked.shape, FLOAT64) for _ in range(2))
        agree = self._peers(own, whole)

        def run() -> None:
            own[...] = asked
            agree()
            if (flags := device.download(whole)).any():
                before()
                if flags[self._own].any():
                    call()
                after()

        return run


def _runs(by_rank: Array, whole: Array) -> Iterator[tuple[Array, Array]]:
    """Pair up views of `[ranks, count, items]` and of `[count, size]`: full runs, then a short."""
    _, count, items = by_rank.shape
    full, rest = divmod(whole.shape[1], max(items, 1))
    yield by_rank[:full].transpose(1, 0, 2), whole[:, : full * items].reshape(count, full, items)
    if rest:
        yield by_rank[full, :, :rest], whole[:, full * items :]
