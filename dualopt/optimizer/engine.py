"""The engine of an optimizer: it keeps a plan that fits the parameters, and runs it."""

import threading
import warnings
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter, is_
from typing import Protocol

from dualopt.eager.caller import users_frame
from dualopt.eager.op import Op
from dualopt.eager.ops.transfer import convert
from dualopt.eager.tensor import Revision, Tensor
from dualopt.kernels.codecs.noise import derive
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import BOOL, HALVES, INT64
from dualopt.kernels.launch import Array
from dualopt.optimizer.fields import Field
from dualopt.optimizer.gate import LossScale, Window, scalar
from dualopt.optimizer.groups import Groups, Member
from dualopt.optimizer.placement import Placement
from dualopt.optimizer.plan import UpdatePlan, device_of, misfit_error
from dualopt.optimizer.rate import RateSource
from dualopt.optimizer.rows import Row, group_numbers, make_row
from dualopt.optimizer.state import State, StateStore
from dualopt.optimizer.tracing import Definition, Signature, Traced, trace

_is_frozen = attrgetter("stop_gradient")


class Route(Protocol):
    """What gets the gradients in the place of `Engine.step`, once an optimizer serves replicas."""

    def admit(self) -> None:
        """Take in any parameters that the optimizer has got since the last call."""

    def take(self, parameters: Sequence[Tensor], gradients: list[Array], update: "Update") -> None:
        """Do a step."""


class Engine:
    """What a step needs when it runs, be it at once or in a program."""

    def __init__(
        self,
        definition: Definition,
        groups: Groups,
        rate: RateSource,
        multipliers: Callable[[Tensor], Mapping[str, float]],
    ) -> None:
        self.definition, self.groups, self.rate = definition, groups, rate
        self.store = StateStore()
        self.stepping = threading.RLock()
        self.multipliers = multipliers
        self.placement = Placement()
        self.route: Route | None = None
        self.loads = 0
        """Counts how often state was replaced."""
        self._traced: dict[Signature, Traced] = {}
        self._plan: UpdatePlan | None = None
        self._planned_at: tuple[int, int] | None = None
        self._numbers_at: int | None = None
        self._scale: LossScale | None = None
        self._window: Window | None = None
        self._warned = False

    @property
    def scaled(self) -> bool:
        """Whether the last step was under a loss scaler."""
        return self._scale is not None

    def twin(self) -> "Engine":
        """Return an engine with this one's rule, groups and rate, and no state yet."""
        return Engine(self.definition, self.groups, self.rate, self.multipliers)

    def row(self, member: Member) -> Row:
        """Return a parameter as a step would see it now."""
        share, group = self.placement.share(member), self.groups.groups[member.group]
        scales = self.multipliers(member.parameter)
        return make_row(self.definition, member, share, group, scales, scaled=self.scaled)

    def fields(self, member: Member) -> Mapping[str, Field]:
        """Return the layout of a parameter's state."""
        return self.traced(self.row(member).signature).fields

    def traced(self, signature: Signature) -> Traced:
        """Return the kernels of a signature, tracing the rule on first use."""
        if signature not in self._traced:
            self._traced[signature] = trace(self.definition, signature)
        return self._traced[signature]

    def window(self) -> Window:
        """Return the tensors of the open window, which are made on first use."""
        if self._window is None:
            device = self.placement.whole(self.groups.parameters[0])._device
            self._window = Window(scalar(0, INT64, device), scalar(False, BOOL, device))
        return self._window

    def _gate_tensors(self, device: Device, *, anew: bool) -> dict[str, Tensor]:
        if self._scale is None and self.definition.window == 1:
            return {}
        tensors = self.window()._asdict() | ({} if self._scale is None else vars(self._scale))
        for tensor in tensors.values():
            convert(tensor, device, None)
        if anew and self.definition.window > 1:  # a startup program has emptied the state
            for tensor in self.window():
                tensor.set_value(0)
        return tensors

    def replace_state(self, states: Mapping[Tensor, State]) -> None:
        """Give parameters other state."""
        with self.stepping:
            self._plan, self.loads = None, self.loads + 1
            for parameter, state in states.items():
                self.store.put(parameter, state)

    def _number(self, row: Row, name: str) -> float:
        if name == "noise":  # kept with the state, so that a resumed run rounds as it would have
            return derive(self.definition.seed, zlib.crc32(row.member.key.encode())) >> 1
        numbers = group_numbers(self.definition, self.groups.groups[row.member.group])
        value = float(numbers[self.definition.numbers.index(name)]) * row.multipliers.get(name, 1.0)
        return float(self.rate.current()) * value if name == "lr" else value

    def _warn_of_lost_updates(self, rows: Sequence[Row]) -> None:
        bare = [
            row
            for row in rows
            if row.signature.dtype in HALVES
            and not (row.signature.master or row.signature.stochastic)
        ]
        if bare and not self._warned:
            self._warned = True
            warnings.warn(
                f"{self.definition.name} updates {bare[0].signature.dtype} parameters without "
                "masters, so small updates are rounded away. Pass multi_precision=True, or for "
                "bfloat16 stochastic_rounding=True.",
                stacklevel=users_frame()[1],
            )

    def _replan(self, updating: Collection[Tensor]) -> UpdatePlan:
        """Plan for these parameters, and for the others that have state and could be next."""
        rows = [
            self.row(member)
            for p, member in self.groups.members.items()
            if p in updating or (self.store.of(p) and not p.stop_gradient)
        ]
        device = device_of(rows)
        fields = [self.traced(row.signature).fields for row in rows]
        self._warn_of_lost_updates(rows)
        self._plan = self._numbers_at = None
        anew = self._planned_at is not None and not any(map(self.store.of, self.groups.members))
        gate_tensors = self._gate_tensors(device, anew=anew)
        for parameter in filter(_is_frozen, self.groups.members):
            if "seen" in (state := self.store.of(parameter)):
                state["seen"].set_value(False)
        states = [
            self.store.complete(
                row.member.parameter, row.share.tensor, wanted, partial(self._number, row)
            )
            for row, wanted in zip(rows, fields, strict=True)
        ]
        self._planned_at = (Revision.number, self.groups.layout_changes)
        groups, ranks = len(self.groups.groups), self.placement.ranks
        self._plan = UpdatePlan(
            self.definition, device, rows, states, self.traced, groups, gate_tensors, ranks
        )
        return self._plan

    def _plan_for(self, parameters: Sequence[Tensor]) -> tuple[UpdatePlan, list[int]]:
        plan = self._plan
        if plan and self.definition.window > 1 and any(map(_is_frozen, plan.position)):
            plan = None  # it would update a frozen parameter by the window's earlier gradients
        if plan is None or self._planned_at != (Revision.number, self.groups.layout_changes):
            plan = self._replan(set(parameters))
        if len(parameters) == len(plan.in_order) and (
            parameters is self.groups.parameters or all(map(is_, parameters, plan.position))
        ):
            return plan, plan.in_order
        if not all(map(plan.position.__contains__, parameters)):  # a parameter's first gradient
            plan = self._replan(set(parameters))
        return plan, list(map(plan.position.__getitem__, parameters))

    def prepare(self, parameters: Sequence[Tensor]) -> tuple[UpdatePlan, list[int]]:
        """Return a plan with the next step's numbers, and these parameters' positions in it."""
        plan, positions = self._plan_for(parameters)
        if self._numbers_at != self.groups.changes:
            numbers = (group_numbers(self.definition, group) for group in self.groups.groups)
            plan.set_group_numbers([number for of_group in numbers for number in of_group])
            self._numbers_at = self.groups.changes
        if (rate := self.rate.current()) is not plan.rate:
            plan.set_rate(rate)
        return plan, positions

    def update(self, device: Device, update: "Update", gradients: list[Array]) -> None:
        """Update those of the parameters that are this optimizer's and not frozen."""
        members, parameters = self.groups.members, update.parameters
        if parameters is not self.groups.parameters or any(map(_is_frozen, parameters)):
            kept = [at for at, p in enumerate(parameters) if p in members and not p.stop_gradient]
            parameters, gradients = [parameters[at] for at in kept], [gradients[at] for at in kept]
        if self.route is not None:
            self.route.take(parameters, gradients, update)
        elif parameters:
            self.step(device, parameters, gradients, update.scale, update.still_scaled)

    def step(
        self,
        device: Device,
        parameters: Sequence[Tensor],
        gradients: list[Array],
        scale: LossScale | None = None,
        still_scaled: bool = True,
    ) -> None:
        """Update some members' shares, by gradients of those shares that lie on `device`."""
        with self.stepping:
            if scale is not self._scale:
                self._plan, self._scale = None, scale
            plan, positions = self.prepare(parameters)
            if scale is not None:
                plan.set_still_scaled(still_scaled)
            if device is not plan.device:
                raise misfit_error()
            plan.run(plan.addresses(positions, gradients))


@dataclass(eq=False, slots=True)
class Update:
    """The attribute of a `fused_update` op, whose inputs are these parameters' gradients."""

    engine: Engine
    parameters: Sequence[Tensor]
    optimizer: object
    """Kept alive for its rule, for as long as a program holds the op."""
    scale: LossScale | None = None
    still_scaled: bool = True

    def written(self) -> Sequence[Tensor]:
        """Return the parameters that the op may change."""
        groups = self.engine.groups
        if self.parameters is groups.parameters or self.engine.route is not None:
            return groups.parameters  # another rank may have a gradient that this one lacks
        return [parameter for parameter in self.parameters if parameter in groups.members]

    def __str__(self) -> str:
        names = ", ".join(repr(getattr(p, "name", "tensor")) for p in self.parameters)
        return f"{self.engine.definition.name}({names})"


def _fused_update(device: Device, out: None, *gradients: Array, update: Update) -> None:
    update.engine.update(device, update, list(gradients))


FUSED_UPDATE = Op(
    "fused_update",
    forward=_fused_update,
    writes=lambda *gradients, update: (
        update.written()
        if update.scale is None
        else [*update.written(), update.scale.overflowed, update.scale.skipped]
    ),
    trains=True,
)
