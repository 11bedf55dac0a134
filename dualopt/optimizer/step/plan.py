"""The plan of a step: the traced kernels, bound to parameters, state and run-time numbers."""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import is_

import numpy as np

from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call, Joinable, holding
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import BOOL, FLOAT64
from dualopt.kernels.interrupts import uninterrupted
from dualopt.kernels.ir.nodes import Slot
from dualopt.kernels.launch import Array, Column, Launch, Live, Words
from dualopt.kernels.pipeline import Merge, Shards
from dualopt.optimizer.definition import Definition
from dualopt.optimizer.groups import Groups
from dualopt.optimizer.state.placement import Ranks
from dualopt.optimizer.step import percentile, slots
from dualopt.optimizer.step.entries import Batch, Entries
from dualopt.optimizer.step.gate import GLOBAL_NORM, gate
from dualopt.optimizer.step.gradients import Gradients, Selection, misfit_error
from dualopt.optimizer.step.merging import runner_of
from dualopt.optimizer.step.numbers import Numbers
from dualopt.optimizer.step.signature import NO_CLIP

Steps = list[Launch | Merge]


def _by_name(columns: Mapping[Slot, Column]) -> dict[str, Column]:
    return {slot.name: column for slot, column in columns.items()}


class _Norms:
    """Room for each gradient's measures. Those under one global clip stand together, in order."""

    def __init__(self, entries: Entries, members: int) -> None:
        columns = [batch.columns for batch in entries.batches.values()]
        positions = np.concatenate([own.position for own in columns])
        clips = np.concatenate([own.global_clip for own in columns])
        order = np.lexsort((positions, clips))
        self.count = count = len(order)
        kinds, firsts, sizes = np.unique(clips[order], return_index=True, return_counts=True)
        self._own, self._first = np.zeros((2, members), np.int64)
        self._own[positions[order]] = np.arange(count)
        self._first[positions[order]] = np.repeat(firsts, sizes)
        self._array = entries.device.zeros((4, count), FLOAT64)
        self._starts = [entries.device.address(self._array) + 8 * count * k for k in range(4)]
        firsts, sizes = firsts[kinds != NO_CLIP], sizes[kinds != NO_CLIP]
        launch = Launch(GLOBAL_NORM, sizes, _by_name(self.columns(firsts, firsts)))
        self.global_norms: Steps = [launch] if len(sizes) else []

    def columns(self, own: int | Words, first: int | Words) -> dict[Slot, Column]:
        """Return the addresses of the measures at `own`, under the clips that start at `first`."""
        plain, shrunk, norm, limit = self._starts
        return {
            slots.SQUARES: plain + 8 * own,
            slots.SHRUNK_SQUARES: shrunk + 8 * own,
            slots.GLOBAL_NORM: norm + 8 * first,
            slots.PERCENTILE_LIMIT: limit + 8 * own,
        }

    def columns_of(self, positions: Words) -> dict[Slot, Column]:
        """Return the addresses of the measures of the members at these positions."""
        return self.columns(self._own[positions], self._first[positions])


class UpdatePlan:
    """One step's launches. It keeps parameters and state alive, and never a gradient.

    Args:
        gate_tensors: The gate's state and the loss scale. Without them the step has no gate.
        ranks: Those among which the state is sharded.
    """

    def __init__(
        self,
        definition: Definition,
        groups: Groups,
        entries: Entries,
        gate_tensors: Mapping[Slot, Tensor],
        ranks: Ranks | None,
    ) -> None:
        self.device = device = entries.device
        self._entries, self._members, self._ranks = entries, len(groups.members), ranks
        self._numbers = Numbers(device, definition, groups)
        self._norms = _Norms(entries, self._members)
        self._gate_tensors = gate_tensors
        self._gate = {slot: tensor._data for slot, tensor in gate_tensors.items()}
        if gate_tensors:
            self._gate |= {slot: device.zeros((), BOOL) for slot in (slots.UPDATES, slots.CLOSED)}
        self._multipliers: list[Array] = []
        self._selection: Selection | None = None
        self.selected: Sequence[Tensor] = ()

        measures: Steps = []
        updates: Steps = []
        for batch in entries.batches.values():
            self._bind(batch, measures, updates)
        if gate_tensors:
            kernel = gate(definition.accumulate_steps, scaled=slots.SCALE in gate_tensors)
            columns = self._shared(np.zeros(1, np.int64)) | self._norms.columns(0, 0)
            measures.append(Launch(kernel, np.array([self._norms.count]), _by_name(columns)))
        self._runner = runner_of(device, [*measures, *self._norms.global_norms, *updates], ranks)
        self._copies = self._numbers.copies
        self._launches = self._launches_with(self._copies)

    def _shared(self, groups: Words) -> dict[Slot, Column]:
        """Return the addresses of the gate's tensors, and of these groups' numbers."""
        addresses = {slot: self.device.address(array) for slot, array in self._gate.items()}
        addresses[slots.FAULT] = self.device.address(self.device.fault)
        return {**addresses, **self._numbers.columns(groups)}

    def _bind(self, batch: Batch, measures: Steps, updates: Steps) -> None:
        """Add one signature's launches: those before the gate, and those after it."""
        device, traced, own = self.device, batch.traced, batch.columns
        self._multipliers.append(multipliers := device.upload(batch.multipliers))
        offsets = multipliers.strides[0] * np.arange(len(multipliers))
        columns = _by_name(self._shared(own.group) | self._norms.columns_of(own.position))
        columns[slots.MULTIPLIERS.name] = device.address(multipliers) + offsets
        columns |= {slots.PARAMETER: own.parameter, slots.GRADIENT: Live(own.position)}
        columns |= zip(map(slots.state_slot, traced.layout.arrays), own.state, strict=True)
        shards = None if self._ranks is None else Shards(own.first, own.whole_size)
        for pipeline in traced.before_gate:
            measures += pipeline.bind(device, own.size, columns, shards)
        if traced.ranking is not None:
            updates.append(Launch(traced.ranking, np.full_like(own.size, percentile.KEPT), columns))
        updates += traced.update.bind(device, own.size, columns, shards)

    def is_current(self) -> bool:
        """Return whether the groups, the numbers and the gate's tensors are where they were."""
        return self._numbers.is_current() and all(
            tensor._data is self._gate[slot] for slot, tensor in self._gate_tensors.items()
        )

    def select(self, parameters: Sequence[Tensor]) -> bool:
        """Choose the parameters of the next step. Return False if one has no entry."""
        last = self.selected
        if len(last) != len(parameters) or not all(map(is_, last, parameters)):
            if not all(map(self._entries.by_parameter.__contains__, parameters)):
                return False
            self.selected = ()  # so that an interrupt cannot leave the two apart
            self._selection = Selection(self._entries, parameters, self._members)
        self.selected = parameters
        return True

    def prepare(
        self, device: Device, gradients: Gradients, rate: float | Tensor, still_scaled: bool
    ) -> Call:
        """Do the host's part of a step, and return the call that launches its kernels.

        An interrupt finds that call done or not begun.
        """
        if device is not self.device or self._selection is None:
            raise misfit_error()
        copies: list[Array] = []
        self._runner.prepare(self._selection.addresses(gradients, copies))
        self._numbers.prepare(rate, still_scaled)
        if self._copies is not self._numbers.copies:
            self._launches, self._copies = (
                self._launches_with(self._numbers.copies),
                self._numbers.copies,
            )
        return holding(partial(self._launches), copies) if copies else self._launches

    def _launches_with(self, numbers: Sequence[tuple[Array, Array]]) -> Call:
        strided, launch = self._entries.strided, self._runner.launch
        if self.device.is_host and not (numbers or strided or self._ranks):
            return launch
        before = [*numbers, *((dense, shard) for shard, dense in strided)]
        on_gpu = not self.device.is_host and isinstance(launch, Joinable)
        return (Joinable if on_gpu else partial)(_between_copies, before, launch, strided)


def _between_copies(
    before: Sequence[tuple[Array, Array]], launch: Call, after: Sequence[tuple[Array, Array]]
) -> None:
    with uninterrupted():
        for target, source in before:
            target[...] = source
        launch()
        for target, source in after:
            target[...] = source
