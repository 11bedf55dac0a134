"""What all parameters of one rule share: its `overall` sums, and accumulators `per="optimizer"`.

Each parameter's state has a copy of such an accumulator, so it is saved, moved and sharded like any
other. A step reads and updates the newest copy, and then hands that to all parameters of its plan.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT64, INT64, DType
from dualopt.kernels.ir.access import store
from dualopt.kernels.ir.nodes import Kernel, Level, Slot, Store, depths, ordered
from dualopt.kernels.ir.reductions import serial_sum
from dualopt.kernels.ir.trace import TraceError, Value
from dualopt.kernels.launch import Column, Launch, Words, some_entries
from dualopt.optimizer.state.layout import SHARED_STEP
from dualopt.optimizer.state.store import State
from dualopt.optimizer.step.owners import PerMember
from dualopt.optimizer.step.slots import GROUP, MULTIPLIERS, RATE, cell, state_slot

_NUMBERS = (RATE, GROUP, MULTIPLIERS)


def term_slot(number: int) -> Slot:
    """Return the slot of a parameter's term of an overall sum."""
    return Slot(f"overall term {number}", FLOAT64)


def sum_slot(number: int) -> Slot:
    """Return the slot of an overall sum."""
    return Slot(f"overall sum {number}", FLOAT64)


def newest_slot(name: str) -> Slot:
    """Return the slot of the newest copy of a shared accumulator."""
    return Slot(f"newest {name}", _dtype(name))


def _dtype(name: str) -> DType:
    return INT64 if name == SHARED_STEP else FLOAT64


def check_shared(name: str, new: Value) -> None:
    """Raise unless a shared accumulator's new value is the same for all parameters."""
    for n in ordered([new.node], lambda n: n.op != "overall"):
        own = n.op == "load" and n.attr not in _NUMBERS and not n.attr.name.startswith("newest ")
        if own or n.level is not Level.TENSOR or n.op in ("word", "size"):
            raise TraceError(
                f"the accumulator {name!r} is one number for all parameters, so it can depend only "
                "on hyperparameters, overall() and others of its kind. For a count of steps, keep "
                "such an accumulator too: hyper.step is each parameter's own."
            )


class Sums:
    """One trace's overall sums. Each round of them is added up before the next begins."""

    def __init__(self, sums: Sequence[Value]) -> None:
        self._nodes = [value.node for value in sums]
        depth = depths(ordered(self._nodes), lambda n: n.op == "overall")
        self.rounds = tuple(
            tuple(n.attr for n in self._nodes if depth[n] == level)
            for level in sorted({depth[n] for n in self._nodes})
        )

    def known_in(self, stores: Iterable[Store]) -> tuple[Store, ...]:
        """Return stores that load the sums."""
        kernel = Kernel("", tuple(stores))
        sums = {n: cell(sum_slot(n.attr)).node for n in kernel.nodes if n.op == "overall"}
        return kernel.substituted(sums).stores if sums else kernel.stores

    def terms(self, round_: int) -> tuple[Store, ...]:
        """Return the stores of a parameter's terms for one round."""
        numbers = self.rounds[round_]
        return self.known_in(Store(cell(term_slot(k)).node, *self._nodes[k].args) for k in numbers)


class Sharing(NamedTuple):
    """What one signature's trace shares with the rule's other parameters."""

    rounds: tuple[tuple[int, ...], ...] = ()
    """The numbers of its overall sums. Those of one round need only earlier rounds'."""
    stores: tuple[Store, ...] = ()
    """The update of the newest copies."""
    accumulators: tuple[str, ...] = ()

    @property
    def numbers(self) -> set[int]:
        """The positions of the group's numbers that the update reads."""
        loads = (n for n in Kernel("", self.stores).nodes if n.attr == GROUP)
        return {int(n.args[0].number) for n in loads}

    @property
    def spread(self) -> Kernel:
        """Gives a parameter the newest copies."""
        own = (cell(Slot(state_slot(name), _dtype(name))) for name in self.accumulators)
        newest = (cell(newest_slot(name)) for name in self.accumulators)
        return Kernel("spread", tuple(map(store, own, newest)))


class Shared:
    """The memory and the launches that one rule's parameters share.

    Args:
        positions: Those of the rule's parameters in the plan.
        states: Those of all its parameters that have any, frozen ones too.
    """

    def __init__(
        self,
        device: Device,
        name: str,
        traces: Sequence[Sharing],
        positions: Sequence[Words],
        states: Iterable[State],
    ) -> None:
        self.rounds, accumulators = traces[0].rounds, traces[0].accumulators
        if any(trace.rounds != self.rounds for trace in traces):
            raise TraceError(
                f"{name}.rule must call overall() in the same way for each parameter and group, "
                "since the k-th calls make one sum. Give it 0 where a parameter has no term."
            )
        if len({frozenset(s.target.attr for s in t.stores) for t in traces if t.stores}) > 1:
            raise TraceError(
                f'{name}.rule must return the same accumulators per="optimizer" for each '
                "parameter and group, since all share them."
            )
        self._device, self._positions = device, np.sort(np.concatenate(positions))
        self._sums = device.zeros((sum(map(len, self.rounds)),), FLOAT64)
        terms = device.zeros((len(self._sums), len(self._positions)), FLOAT64)
        self.terms = PerMember(terms, self._positions)
        self._newest = {}
        if accumulators:
            having = (state for state in states if SHARED_STEP in state)
            newest = max(having, key=lambda state: int(state[SHARED_STEP]))
            self._newest = {newest_slot(name): newest[name]._data for name in accumulators}

    def columns(self, positions: Words) -> dict[str, Column]:
        """Return the addresses for the parameters at these positions."""
        device, own = self._device, self._positions.searchsorted(positions)
        found: dict[Slot, Column] = {slot: device.address(x) for slot, x in self._newest.items()}
        for number, terms in enumerate(self.terms.array):
            found[sum_slot(number)] = device.address(self._sums) + 8 * number
            found[term_slot(number)] = device.address(terms) + 8 * own
        return {slot.name: column for slot, column in found.items()}

    def adding(self, round_: int) -> Launch:
        """Return what adds up the terms of one round, in the optimizer's order."""
        sums = (store(cell(sum_slot(k)), serial_sum(term_slot(k))) for k in self.rounds[round_])
        sizes = np.array([len(self._positions)])
        return Launch(Kernel("overall", tuple(sums)), sizes, self.columns(self._positions[:1]))


def updating(batches: Sequence[tuple[Sharing, Words, Mapping[str, Column]]]) -> list[Launch]:
    """Return what updates shared accumulators, by the numbers of the first batch's first entry."""
    first, sizes, columns = batches[0]
    if not first.stores:
        return []
    leader = {name: some_entries(column, slice(1)) for name, column in columns.items()}
    spreads = (Launch(sharing.spread, own, words) for sharing, own, words in batches)
    return [Launch(Kernel("shared", first.stores), sizes[:1], leader), *spreads]
