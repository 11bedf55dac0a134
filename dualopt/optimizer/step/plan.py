"""The plan of a step: the traced kernels, bound to parameters, state and run-time numbers."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call, InTurn, Joinable, holding
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import BOOL
from dualopt.kernels.interrupts import uninterrupted
from dualopt.kernels.ir.nodes import ROW_SIZE, Slot
from dualopt.kernels.launch import Array, Column, Launch, Live, Runner, Words, some_entries
from dualopt.kernels.listed_rows import walks_list
from dualopt.kernels.locks import cached_property
from dualopt.kernels.pipeline import Merge, Pipeline, Shards
from dualopt.optimizer.definition import Definition
from dualopt.optimizer.groups import Groups
from dualopt.optimizer.state.placement import Placement
from dualopt.optimizer.state.store import State, StateStore
from dualopt.optimizer.step import overall, percentile, slots
from dualopt.optimizer.step.commons import Commons
from dualopt.optimizer.step.entries import Batch, Entries
from dualopt.optimizer.step.gate import gate
from dualopt.optimizer.step.gathering import Split
from dualopt.optimizer.step.gradients import (
    ALL_DENSE,
    Gradients,
    Selection,
    SparseRows,
    misfit_error,
)
from dualopt.optimizer.step.lists import Lists
from dualopt.optimizer.step.merging import runner_of
from dualopt.optimizer.step.norms import Norms, Steps, by_name
from dualopt.optimizer.step.owners import FromOwners
from dualopt.optimizer.step.reports import Reports
from dualopt.optimizer.step.signature import Signature
from dualopt.optimizer.step.stacks import Stacks


class _Alike(NamedTuple):
    """The parameters of one signature."""

    signature: Signature
    rule: Definition
    batch: Batch
    columns: dict[str, Column]

    @property
    def pipelines(self) -> list[tuple[Pipeline, int, Split | None]]:
        """Those that may have matrix functions, as `Stacks` takes them."""
        traced, peers, form = self.batch.traced, self.signature.peers, self.signature.form
        split = None if peers is None or form is None else Split(peers, form.shape)
        return [(own, len(self.batch.words), split) for own in (*traced.terms, traced.update)]


class Preview(NamedTuple):
    """What the interpreter needs of a prepared step."""

    entries: Entries
    batches: list[tuple[Batch, dict[str, Column]]]
    steps: Steps
    """All that comes before the updates."""
    copies: list[tuple[Array, Array]]
    """The targets and sources of the copies that come before those."""
    written: list[Array]
    """What those write beside the state."""
    live: list[int] | Words
    gradients: list[Array]
    """The dense copies of gradients that `live` points to."""


class UpdatePlan:
    """One step's launches. It keeps parameters and state alive, and never a gradient.

    Args:
        gate_tensors: The gate's state and the loss scale. Without them the step has no gate.
        commons: What it shares with other buckets' plans, if it is a bucket's.
    """

    def __init__(
        self,
        definition: Definition,
        groups: Groups,
        placement: Placement,
        store: StateStore,
        entries: Entries,
        gate_tensors: Mapping[Slot, Tensor],
        commons: Commons | None = None,
    ) -> None:
        self.device = device = entries.device
        self._entries, self._ranks, commons = entries, placement.ranks, commons or Commons()
        self._numbers = commons.numbers(device, groups)
        self._norms = Norms(entries, groups, placement.norms)
        positions = {key: batch.columns.position for key, batch in entries.batches.items()}
        self._planned = np.sort(np.concatenate(list(positions.values())))
        self._owners = FromOwners(device, placement.ranks, positions, len(groups.members))
        self._lists = Lists(
            entries, self._planned, len(self._planned) + 2 * placement.scaled_outside
        )
        self._gate_tensors = gate_tensors
        self._gate = {slot: tensor._data for slot, tensor in gate_tensors.items()}
        if gate_tensors:
            self._gate |= {slot: device.zeros((), BOOL) for slot in (slots.UPDATES, slots.CLOSED)}
        self._held: list[object] = []
        self.reports = Reports(entries)
        self._selection: Selection | None = None
        self.selected: Sequence[Tensor] = ()

        batches = [
            _Alike(signature, signature.rule or definition, batch, self._columns(signature, batch))
            for signature, batch in entries.batches.items()
        ]
        pipelines = [own for alike in batches for own in alike.pipelines]
        self._stacks = Stacks(device, pipelines, commons.workspaces(device))
        measures, updates = Steps(self._lists.spreading()), Steps()
        self._batches, self._terms = batches, Steps()
        for alike in batches:
            for pipeline in alike.batch.traced.before_gate:
                measures += self._bound(pipeline, alike)
        if any(alike.signature.needs_norm for alike in batches):
            measures += self._owners.calls("a norm", [self._norms.squares])
        for home in dict.fromkeys(alike.rule.home for alike in batches):
            ruled = (g for g in groups.groups if g.definition.home is home)
            states = (store.of(parameter) for group in ruled for parameter in group["params"])
            updates += self._updates([a for a in batches if a.rule.home is home], states)
        updates += self._owners.calls("a rule's reports", self.reports.tables)
        updates += self._lists.spreading(undo=True)
        if gate_tensors:
            kernel = gate(definition.accumulate_steps, scaled=slots.SCALE in gate_tensors)
            columns = self._shared(np.zeros(1, np.int64)) | self._norms.columns(0, 0)
            measures.append(Launch(kernel, np.array([self._norms.count]), by_name(columns)))
        self._accumulates = definition.accumulate_steps > 1
        if self._accumulates and gate_tensors and self._norms.are_known:  # the next call overwrites
            updates.append(self._norms.keeping(self._shared(np.zeros(1, int)), accumulates=True))
        self._measures = [*measures, *self._norms.steps]
        self._runner = runner_of(device, [*self._measures, *updates])
        self._copies = self._numbers.copies
        self._launches = self._launches_with(self._copies)

    def _shared(self, groups: Words) -> dict[Slot, Column]:
        """Return the addresses of the gate's tensors, and of these groups' numbers."""
        addresses = {slot: self.device.address(array) for slot, array in self._gate.items()}
        addresses[slots.FAULT] = self.device.address(self.device.fault)
        return {**addresses, **self._numbers.columns(groups)}

    def _columns(self, signature: Signature, batch: Batch) -> dict[str, Column]:
        """Return one signature's word for each slot."""
        device, traced, own = self.device, batch.traced, batch.columns
        self._held.append(multipliers := device.upload(batch.multipliers))
        offsets = multipliers.strides[0] * np.arange(len(multipliers))
        columns = by_name(self._shared(own.group) | self._norms.columns_of(own.position))
        columns[slots.MULTIPLIERS.name] = device.address(multipliers) + offsets
        gradients = Live(self._planned.searchsorted(own.position))
        columns |= {slots.PARAMETER: own.parameter, slots.GRADIENT: gradients}
        columns |= zip(map(slots.state_slot, traced.layout.arrays), own.state, strict=True)
        columns |= {ROW_SIZE.name: own.row_size, slots.WHOLE_ROW_SIZE.name: own.whole_row_size}
        for at, slot in enumerate(
            (slots.OUTSIDE_SCALE, slots.OUTSIDE_OVERFLOW), len(self._planned)
        ):
            columns[slot.name] = Live(np.full_like(own.size, at))
        columns |= self._lists.columns(own.position) if signature.sparse else {}
        return columns | self.reports.columns(traced.reports, own.position)

    def _bound(self, pipeline: Pipeline, alike: _Alike) -> Steps:
        """Return a pipeline's launches for one signature, stack by stack."""
        own, peers, found = alike.batch.columns, alike.signature.peers, Steps()
        in_runs = self._ranks is not None and alike.signature.form is None
        merged: Any = "blocks" if in_runs else "sums" if peers else None
        exchange = peers or self._over_ranks
        sizes = self._lists.sizes(own.position) if walks_list(pipeline) else own.size
        for span in self._stacks.spans(pipeline, len(own.size)):
            columns = {name: some_entries(column, span) for name, column in alike.columns.items()}
            shards = Shards(own.first[span], own.whole_size[span], merged)
            applier = self._stacks.applier(pipeline, span)
            steps = pipeline.bind(self.device, sizes[span], columns, shards, applier)
            found += [exchange(*step) if isinstance(step, Merge) else step for step in steps]
        return found

    def _updates(self, batches: Sequence[_Alike], states: Iterable[State]) -> Steps:
        """Return the launches after the gate, for the signatures of one rule."""
        traces = [alike.batch.traced for alike in batches]
        positions = [alike.batch.columns.position for alike in batches]
        sharings, steps = [traced.sharing for traced in traces], Steps()
        shared = overall.Shared(self.device, batches[0].rule.name, sharings, positions, states)
        self._held.append(shared)
        names = [batches[0].rule.numbers[at] for at in sorted(sharings[0].numbers)]
        self._numbers.hold_equal(names, {int(k) for a in batches for k in a.batch.columns.group})
        for alike, traced, own in zip(batches, traces, positions, strict=True):
            alike.columns.update(shared.columns(own))
            if traced.ranking is not None:
                kept = np.full_like(own, percentile.KEPT)
                steps.append(Launch(traced.ranking, kept, alike.columns))
        for at in range(len(shared.rounds)):
            for alike, traced in zip(batches, traces, strict=True):
                steps += self._bound(traced.terms[at], alike)
            steps += [*self._owners.calls("overall()", [shared.terms]), shared.adding(at)]
        self._terms += steps
        for alike, traced in zip(batches, traces, strict=True):
            steps += self._bound(traced.update, alike)
        columns = [alike.columns for alike in batches]
        return [*steps, *overall.updating(list(zip(sharings, positions, columns, strict=True)))]

    def _over_ranks(self, own: Array, whole: Array) -> Call:
        device, ranks = self.device, self._ranks
        assert ranks is not None
        return lambda: device.write(whole, ranks.merge(device.download(own), "a norm"))

    @cached_property
    def _keeping_norm(self) -> Runner:
        return self.device.runner([self._norms.keeping({}, accumulates=False)])

    def last_norm(self) -> Tensor:
        """Return a copy of the last update's global norm."""
        if not self._norms.are_known:
            raise RuntimeError(
                "grad_norm() is not available, because the step did not measure all gradients. "
                "Give the optimizer a ClipGradByGlobalNorm; with a limit of math.inf, it measures "
                "without clipping."
            )
        if not self._accumulates:
            self._keeping_norm.run([])
        return Tensor(self.device.copy(self._norms.last), self.device)

    def is_current(self) -> bool:
        """Return whether the groups, the numbers and the gate's tensors are where they were."""
        return (
            self._numbers.is_current()
            and self._stacks.is_current()
            and all(tensor._data is self._gate[at] for at, tensor in self._gate_tensors.items())
        )

    def select(self, parameters: Sequence[Tensor]) -> bool:
        """Choose the parameters of the next step. Return False if one has no entry."""
        last = self.selected
        if len(last) != len(parameters) or not all(map(is_, last, parameters)):
            if not all(map(self._entries.by_parameter.__contains__, parameters)):
                return False
            self.selected = ()  # so that an interrupt cannot leave the two apart
            self._selection = Selection(self._entries, parameters, self._planned)
        self.selected = parameters
        return True

    def prepare(
        self,
        device: Device,
        gradients: Gradients,
        rate: float | Tensor,
        still_scaled: bool,
        rows: SparseRows = ALL_DENSE,
    ) -> Call:
        """Do the host's part of a step, and return the call that launches its kernels.

        An interrupt finds that call done or not begun.
        """
        if device is not self.device or self._selection is None:
            raise misfit_error()
        copies: list[Array] = []
        live = self._selection.addresses(gradients, rows, copies)
        self._runner.prepare(self._lists.completed(live, rows) if self._lists.count else live)
        self._numbers.prepare(rate, still_scaled)
        if self._copies is not self._numbers.copies:
            self._launches, self._copies = (
                self._launches_with(self._numbers.copies),
                self._numbers.copies,
            )
        return holding(partial(self._launches), copies) if copies else self._launches

    def preview(self, gradients: Gradients, rows: SparseRows) -> Preview:
        """Return what the interpreter needs of the step that has just been prepared."""
        assert self._selection is not None
        held: list[Array] = []
        live = self._lists.completed(self._selection.addresses(gradients, rows, held), rows)
        batches = [(a.batch, a.columns | self._as_if_dense(a, rows, held)) for a in self._batches]
        written = [*self._gate.values(), self._norms.measures, *self._lists.tables.values()]
        steps, copies = [*self._measures, *self._terms], self._copies_before(self._copies)
        return Preview(self._entries, batches, steps, copies, written, live, held)

    def _as_if_dense(self, alike: _Alike, rows: SparseRows, held: list[Array]) -> dict[str, Column]:
        """Return the column of dense copies of sparse gradients, which are appended to `held`."""
        if not alike.signature.sparse:
            return {}
        found = {}
        for parameter, arrays in rows.items():
            target, dense, _ = self._entries.by_parameter[parameter]
            if target.signature == alike.signature:
                held.append(arrays.dense(self.device, dense.shape))
                found[target.member.position] = self.device.address(held[-1])
        return {slots.GRADIENT: [found.get(at, 0) for at in alike.batch.columns.position.tolist()]}

    def _copies_before(self, numbers: Sequence[tuple[Array, Array]]) -> list[tuple[Array, Array]]:
        return [*numbers, *((dense, shard) for shard, dense in self._entries.strided)]

    def _launches_with(self, numbers: Sequence[tuple[Array, Array]]) -> Call:
        strided, launch = self._entries.strided, self._runner.launch
        if self.device.is_host and not (numbers or strided or isinstance(launch, InTurn)):
            return launch
        before = self._copies_before(numbers)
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
