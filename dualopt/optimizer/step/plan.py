"""The plan of a step: the traced kernels, bound to parameters, state and run-time numbers."""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import is_
from typing import Any

import numpy as np

from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call, InTurn, Joinable, holding
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import BOOL
from dualopt.kernels.interrupts import uninterrupted
from dualopt.kernels.ir.nodes import ROW_SIZE, Slot
from dualopt.kernels.launch import Array, Column, Launch, Live, Words
from dualopt.kernels.pipeline import Merge, Pipeline, Shards
from dualopt.optimizer.definition import Definition
from dualopt.optimizer.groups import Groups
from dualopt.optimizer.state.placement import Exchange, Placement
from dualopt.optimizer.step import percentile, slots
from dualopt.optimizer.step.entries import Batch, Entries
from dualopt.optimizer.step.gate import gate
from dualopt.optimizer.step.gradients import Gradients, Selection, misfit_error
from dualopt.optimizer.step.merging import runner_of
from dualopt.optimizer.step.norms import Norms, Steps, by_name
from dualopt.optimizer.step.numbers import Numbers


class UpdatePlan:
    """One step's launches. It keeps parameters and state alive, and never a gradient.

    Args:
        gate_tensors: The gate's state and the loss scale. Without them the step has no gate.
    """

    def __init__(
        self,
        definition: Definition,
        groups: Groups,
        entries: Entries,
        gate_tensors: Mapping[Slot, Tensor],
        placement: Placement,
    ) -> None:
        self.device = device = entries.device
        self._entries, self._members, self._ranks = entries, len(groups.members), placement.ranks
        self._numbers = Numbers(device, definition, groups)
        self._norms = Norms(entries, groups, placement.norms)
        self._gate_tensors = gate_tensors
        self._gate = {slot: tensor._data for slot, tensor in gate_tensors.items()}
        if gate_tensors:
            self._gate |= {slot: device.zeros((), BOOL) for slot in (slots.UPDATES, slots.CLOSED)}
        self._multipliers: list[Array] = []
        self._selection: Selection | None = None
        self.selected: Sequence[Tensor] = ()

        measures: Steps = []
        updates: Steps = []
        for signature, batch in entries.batches.items():
            self._bind(batch, signature.peers, measures, updates)
        if gate_tensors:
            kernel = gate(definition.accumulate_steps, scaled=slots.SCALE in gate_tensors)
            columns = self._shared(np.zeros(1, np.int64)) | self._norms.columns(0, 0)
            measures.append(Launch(kernel, np.array([self._norms.count]), by_name(columns)))
        self._runner = runner_of(device, [*measures, *self._norms.steps, *updates])
        self._copies = self._numbers.copies
        self._launches = self._launches_with(self._copies)

    def _shared(self, groups: Words) -> dict[Slot, Column]:
        """Return the addresses of the gate's tensors, and of these groups' numbers."""
        addresses = {slot: self.device.address(array) for slot, array in self._gate.items()}
        addresses[slots.FAULT] = self.device.address(self.device.fault)
        return {**addresses, **self._numbers.columns(groups)}

    def _bind(self, batch: Batch, peers: Exchange | None, measures: Steps, updates: Steps) -> None:
        """Add one signature's launches: those before the gate, and those after it."""
        device, traced, own = self.device, batch.traced, batch.columns
        self._multipliers.append(multipliers := device.upload(batch.multipliers))
        offsets = multipliers.strides[0] * np.arange(len(multipliers))
        columns = by_name(self._shared(own.group) | self._norms.columns_of(own.position))
        columns[slots.MULTIPLIERS.name] = device.address(multipliers) + offsets
        columns |= {slots.PARAMETER: own.parameter, slots.GRADIENT: Live(own.position)}
        columns |= zip(map(slots.state_slot, traced.layout.arrays), own.state, strict=True)
        columns |= {ROW_SIZE.name: own.row_size, slots.WHOLE_ROW_SIZE.name: own.whole_row_size}
        for at, slot in enumerate((slots.OUTSIDE_SCALE, slots.OUTSIDE_OVERFLOW), self._members):
            columns[slot.name] = Live(np.full_like(own.size, at))
        merged: Any = "blocks" if self._ranks else "sums" if peers else None
        shards, exchange = Shards(own.first, own.whole_size, merged), peers or self._over_ranks

        def bound(pipeline: Pipeline) -> Steps:
            steps = pipeline.bind(device, own.size, columns, shards)
            return [exchange(*step) if isinstance(step, Merge) else step for step in steps]

        for pipeline in traced.before_gate:
            measures += bound(pipeline)
        if traced.ranking is not None:
            updates.append(Launch(traced.ranking, np.full_like(own.size, percentile.KEPT), columns))
        updates += bound(traced.update)

    def _over_ranks(self, own: Array, whole: Array) -> Call:
        device, ranks = self.device, self._ranks
        assert ranks is not None
        return lambda: device.write(whole, ranks.merge(device.download(own), "a norm"))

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
        if self.device.is_host and not (numbers or strided or isinstance(launch, InTurn)):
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
