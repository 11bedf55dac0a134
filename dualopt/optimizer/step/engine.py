"""The engine of an optimizer: it owns the state, keeps a plan that fits, and runs it."""

import threading
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from dualopt.eager.ops.transfer import convert
from dualopt.eager.tensor import Revision, Tensor
from dualopt.kernels.caller import users_frame
from dualopt.kernels.calls import Call
from dualopt.kernels.codecs.noise import derive
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import HALVES
from dualopt.kernels.ir.nodes import Slot
from dualopt.kernels.ir.trace import TraceError
from dualopt.kernels.locks import fork_safe
from dualopt.optimizer.definition import Definition
from dualopt.optimizer.groups import Groups, Member
from dualopt.optimizer.language.debugging import interpreting
from dualopt.optimizer.lr.source import RateSource
from dualopt.optimizer.state.layout import SEEN, Initial, Layout
from dualopt.optimizer.state.loading import recut
from dualopt.optimizer.state.placement import IN_PLACE, Placement
from dualopt.optimizer.state.store import State, StateStore
from dualopt.optimizer.step.buckets import check_separable, refusal
from dualopt.optimizer.step.commons import Commons
from dualopt.optimizer.step.entries import Entries
from dualopt.optimizer.step.gate import UNSCALED, GateState, LossScale, Scaling
from dualopt.optimizer.step.gradients import ALL_DENSE, Gradients, SparseRows, some_of
from dualopt.optimizer.step.interpreter import interpret, stand_ins
from dualopt.optimizer.step.numbers import group_numbers
from dualopt.optimizer.step.plan import UpdatePlan
from dualopt.optimizer.step.signature import Signature, Sparsity, Target, target_of
from dualopt.optimizer.step.sparse import sparsities_for, with_sparsity
from dualopt.optimizer.step.traces import Traces
from dualopt.optimizer.step.tracing import Traced

is_frozen = attrgetter("stop_gradient")


class Engine:
    """Steps some groups of parameters by one definition. Every update goes through a `step`.

    Args:
        seed: The seed of the rounding noise.
        placement: Which memory is updated for each parameter.
        multipliers: Those of some parameters, for which the rule's method is then not asked.
        gate_state: That of an engine whose work this one takes over.
    """

    def __init__(
        self,
        definition: Definition,
        groups: Groups,
        rate: RateSource,
        seed: int,
        placement: Placement = IN_PLACE,
        multipliers: Mapping[Tensor, Mapping[str, float]] | None = None,
        gate_state: GateState | None = None,
    ) -> None:
        self.definition, self.groups, self.rate = definition, groups, rate
        self.seed, self.placement = seed, placement
        self.store = StateStore()
        self.lock = fork_safe(threading.RLock())
        self.loads = 0
        """Counts how often state was replaced."""
        self._multipliers = multipliers or {}
        self._gate_state = gate_state
        self._traces = Traces(definition, groups, placement)
        self._peeked: list[Target] = []
        """The targets whose traces read values, which only the interpreter can vouch for."""
        self._sparsities: Mapping[Tensor, Sparsity] = {}
        """Those of the parameters whose last gradient was sparse."""
        self._entries: Entries | None = None
        self._plan: UpdatePlan | None = None
        self._loss_scale: LossScale | None = None
        self._checked_at: tuple[int, int] | None = None
        self._signatures_at: int | None = None
        self._warned = False
        self._is_held = False
        self._commons: Commons | None = None
        self._buckets: dict[Tensor, _OfBucket] = {}
        """For each parameter that was updated in a bucket, the engine of its first one."""
        self._separable_at: tuple[int, int] | None = None

    def step(
        self,
        device: Device,
        parameters: Sequence[Tensor],
        gradients: Gradients,
        scaling: Scaling = UNSCALED,
        rows: SparseRows = ALL_DENSE,
    ) -> None:
        """Update some members' shards, by gradients of those shards that lie on `device`."""
        loss_scale, still_scaled = scaling
        with self.lock:
            if rows or self._sparsities:
                self._follow(sparsities_for(self._sparsities, self.groups, parameters, rows), rows)
            plan = self._current_plan(parameters, loss_scale) or self._replan(parameters)
            launches = plan.prepare(device, gradients, self.rate.current(), still_scaled, rows)
            if interpreting.get():
                interpret(self.definition, self.placement, plan.preview(gradients, rows))
            launches()

    def _follow(self, sparsities: Mapping[Tensor, Sparsity], rows: SparseRows) -> None:
        """Plan for other sparse gradients from now on, unless one of them is refused."""
        if sparsities is not self._sparsities:
            for parameter in rows:
                self._with_gradient(self.groups.members[parameter], sparsities)
            self._entries, self._plan, self._sparsities = None, None, sparsities

    def prepare_ahead(
        self,
        device: Device,
        parameters: Sequence[Tensor],
        gradients: Gradients,
        scaling: Scaling,
        rows: SparseRows,
    ) -> Call | None:
        """Do the host's part of `step`, and return its launches. Hold `lock` around both.

        Return None if there is no plan yet. Making one reads tensors, which may still change.
        """
        plan = self._current_plan(parameters, scaling.loss_scale)
        if plan is None or interpreting.get():
            return None
        if (rows or self._sparsities) and self._sparsities is not sparsities_for(
            self._sparsities, self.groups, parameters, rows
        ):
            return None
        return plan.prepare(device, gradients, self.rate.current(), scaling.still_scaled, rows)

    def check_buckets(self) -> None:
        """Raise unless the parameters can be updated in any order, some at a time."""
        self.refuse_if_held()
        if (now := (Revision.number, self.groups.layout_changes)) == self._separable_at:
            return
        if self.definition.accumulate_steps > 1:
            raise refusal("accumulate_steps", "Its sums take the memory that this would save.")
        claims = None
        for member in self.groups.members.values():
            if member.parameter.stop_gradient:
                continue
            try:
                target = self.target(member)
            except (ValueError, TraceError):  # which is an error only once it has a gradient
                continue
            check_separable(self.rule_of(member).name, target, self.traced(target.signature))
            (claims := claims or Entries(target)).claim(target)
        self._separable_at = now

    def step_bucket(
        self, device: Device, parameters: Sequence[Tensor], gradients: Gradients, rows: SparseRows
    ) -> None:
        """Do as `step` for a part of a step, in a time that depends on that part alone."""
        with self.lock:
            for engine, own in self._by_bucket(parameters).items():
                chosen = [parameters[at] for at in own]
                sparse = {p: rows[p] for p in chosen if p in rows}
                engine.step(device, chosen, some_of(gradients, own), UNSCALED, sparse)

    def prepare_bucket(
        self, device: Device, parameters: Sequence[Tensor], gradients: Gradients, rows: SparseRows
    ) -> Call | None:
        """Do as `prepare_ahead`, for `step_bucket`."""
        first, *others = self._by_bucket(parameters)
        if others:
            return None
        return first.prepare_ahead(device, parameters, gradients, UNSCALED, rows)

    def _by_bucket(self, parameters: Sequence[Tensor]) -> dict["_OfBucket", list[int]]:
        """Return the parameters' indices for each engine. Buckets may vary without a new plan."""
        if self._peeked and not interpreting.get():
            self._trace_anew()
        self.check_buckets()
        if new := [p for p in parameters if p not in self._buckets]:
            self._warn_of_lost_updates([self.target(self.groups.members[p]) for p in new])
            self._entries = self._plan = None  # a bucket may give a parameter other state
            self._commons = self._commons or Commons()
            self._buckets |= dict.fromkeys(new, _OfBucket(self, self._commons))
        found: dict[_OfBucket, list[int]] = {}
        for at, parameter in enumerate(parameters):
            found.setdefault(self._buckets[parameter], []).append(at)
        return found

    def plan_for(self, parameters: Sequence[Tensor]) -> UpdatePlan:
        """Return the plan of a step on these parameters, and make what state they lack."""
        return self._current_plan(parameters, None) or self._replan(parameters)

    def _current_plan(
        self, parameters: Sequence[Tensor], loss_scale: LossScale | None
    ) -> UpdatePlan | None:
        if self._peeked and not interpreting.get():
            self._trace_anew()
        now = Revision.number, self.groups.layout_changes
        if now != self._checked_at or loss_scale is not self._loss_scale:
            self._drop_what_is_stale(loss_scale)
            self._checked_at = now
        entries = self._entries
        if self.definition.accumulate_steps > 1 and (
            entries and any(map(is_frozen, entries.by_parameter))
        ):  # the gradients that it had before it was frozen would update it
            self._entries = self._plan = None
        plan = self._plan
        if plan is None or not (plan.selected is parameters or plan.select(parameters)):
            return None
        return plan

    def _trace_anew(self) -> None:
        """Replace the traces that read values, or raise the error of a rule that still does."""
        traces = Traces(self.definition, self.groups, self.placement)
        for target in self._peeked:
            traces.fitted(target)
        self._traces, self._entries, self._plan, self._peeked = traces, None, None, []
        self._buckets = {}

    def _drop_what_is_stale(self, loss_scale: LossScale | None) -> None:
        """Some tensor or group in the process has changed. See whether it was one of ours."""
        self.refuse_if_held()
        if self._entries is not None and not (
            self._signatures_at == self.groups.signature_changes
            and (loss_scale is None) == (self._loss_scale is None)
            and self._entries.are_current()
            and self._multipliers_hold(self._entries)
        ):
            self._entries = self._plan = None
        if self._plan is not None and not (
            loss_scale is self._loss_scale and self._plan.is_current()
        ):
            self._plan = None
        self._loss_scale = loss_scale

    def _multipliers_hold(self, entries: Entries) -> bool:
        """Ask the rule again after a new group, as a copy or a resumed run would."""
        if self._checked_at is not None and self._checked_at[1] == self.groups.layout_changes:
            return True
        return all(
            self.multipliers(parameter) == entry.target.scales
            for parameter, entry in entries.by_parameter.items()
        )

    def _replan(self, parameters: Sequence[Tensor]) -> UpdatePlan:
        entries, members = self._entries, self.groups.members
        self._entries = self._plan = None  # until all is whole again
        commons = self._commons_of_plan()
        if entries is None:
            joining = self._start_over(parameters)
        else:
            joining = [members[p] for p in parameters if p not in entries.by_parameter]
        targets = list(map(self.as_last_stepped, joining))
        entries = entries or Entries(targets[0])
        for target in targets:
            entries.claim(target)
        kernels = [self.traced(target.signature) for target in targets]
        self._warn_of_lost_updates(targets)
        states = [self._complete(t, k.layout) for t, k in zip(targets, kernels, strict=True)]
        entries.add(list(zip(targets, kernels, states, strict=True)))
        gate_tensors = self._gate_tensors(entries.device)
        shared = self.definition, self.groups, self.placement, self.store
        plan = UpdatePlan(*shared, entries, gate_tensors, commons)
        plan.select(parameters)
        self._entries, self._plan = entries, plan
        return plan

    def _commons_of_plan(self) -> Commons | None:
        """Return what a new plan shares. One for whole steps replaces those of buckets."""
        self._buckets, self._commons = {}, None
        return None

    def _start_over(self, updating: Sequence[Tensor]) -> list[Member]:
        """Return the members to plan for: these, and the others that have state and may be next."""
        members, chosen = self.groups.members, set(updating)
        self._signatures_at = self.groups.signature_changes
        if self.definition.accumulate_steps > 1:
            if not any(map(self.store.of, members)):  # as after a startup program
                self.gate_state().calls.set_value(0)
                self.gate_state().dropped.set_value(False)
            for state in filter(None, map(self.store.of, filter(is_frozen, members))):
                state[SEEN].set_value(False)
        return [
            member
            for p, member in members.items()
            if p in chosen or (self.store.of(p) and not p.stop_gradient)
        ]

    def _complete(self, target: Target, layout: Layout) -> State:
        first_value = partial(self._first_value, target)
        parameter, shard = target.member.parameter, target.shard.tensor
        if (old := self.store.of(parameter)) and (new := recut(old, shard, layout)) is not old:
            self.store.put(parameter, new)
        return self.store.complete(parameter, shard, layout, first_value)

    def first_noise(self, member: Member) -> int:
        """Return the key of a parameter's rounding noise, unless its state holds another."""
        return derive(self.seed, zlib.crc32(member.key.encode())) >> 1

    def _first_value(self, target: Target, name: str | Initial) -> float:
        if isinstance(name, Initial):  # kept with the state, so that a resumed run rounds alike
            return self.first_noise(target.member)
        at = self.rule_of(target.member).numbers.index(name)
        group = self.groups.groups[target.member.group]
        value = float(group_numbers(group)[at]) * target.multipliers[at]
        return float(self.rate.current()) * value if name == "lr" else value

    def _gate_tensors(self, device: Device) -> dict[Slot, Tensor]:
        if self._loss_scale is None and self.definition.accumulate_steps == 1:
            return {}
        tensors = self.gate_state().by_slot()
        tensors |= {} if self._loss_scale is None else self._loss_scale.by_slot()
        for tensor in tensors.values():
            convert(tensor, device, None)
        return tensors

    def _warn_of_lost_updates(self, targets: Sequence[Target]) -> None:
        for target in targets:
            signature = target.signature
            bare = signature.dtype in HALVES and not (signature.master or signature.stochastic)
            if bare and not self._warned:
                self._warned = True
                smaller = (
                    " Its state is float32, twice the parameters' width: optim_bits=16 halves it, "
                    "and 8 or 4 go further."
                )
                is_wide = self.groups.groups[target.member.group]["optim_bits"] == 32
                warnings.warn(
                    f"{self.definition.name} updates {signature.dtype} parameters without "
                    "masters, so small updates are rounded away. Pass multi_precision=True (4 more "
                    "bytes a value), or for bfloat16 master_bits=24 (1 more) or "
                    f"stochastic_rounding=True (none).{smaller if is_wide else ''}",
                    stacklevel=users_frame()[1],
                )

    @property
    def scaled(self) -> bool:
        """Whether the last step was under a loss scaler."""
        return self._loss_scale is not None

    def rule_of(self, member: Member) -> Definition:
        """Return the rule of a member's group."""
        return self.groups.groups[member.group].definition

    def multipliers(self, parameter: Tensor) -> Mapping[str, float]:
        """Return by what the rule multiplies its numbers for one parameter."""
        if (given := self._multipliers.get(parameter)) is not None:
            return given
        member = self.groups.members.get(parameter)
        rule = self.definition if member is None else self.rule_of(member)
        return rule.methods.multipliers(parameter)

    def unfitted(self, member: Member) -> Target:
        """Return a parameter as its options describe it, before the rule has seen its shape."""
        shard, group = self.placement.shard(member), self.groups.groups[member.group]
        scales = self.multipliers(member.parameter)
        scaling = {"scaled": self.scaled, "scaled_outside": self.placement.scaled_outside}
        return target_of(self.rule_of(member), member, shard, group, scales, **scaling)

    def target(self, member: Member) -> Target:
        """Return a parameter as a step would see it now."""
        target = self.unfitted(member)
        if not interpreting.get():
            return self._traces.fitted(target)
        with stand_ins(target.shard.tensor._shape, on_use=partial(self._peeked.append, target)):
            return self._traces.fitted(target)

    def as_last_stepped(self, member: Member) -> Target:
        """Return `target`, for a gradient that is sparse if the last one was."""
        return self._with_gradient(member, self._buckets.get(member.parameter, self)._sparsities)

    def _with_gradient(self, member: Member, sparsities: Mapping[Tensor, Sparsity]) -> Target:
        target = self.target(member)
        if (sparsity := sparsities.get(member.parameter)) is None:
            return target
        return with_sparsity(target, sparsity, self.traced(target.signature), self.groups)

    def owner(self, member: Member) -> int | None:
        """Return the one rank that updates a parameter, if sharding leaves it whole."""
        return None if self.placement.ranks is None else self._traces.owner(self.unfitted(member))

    def traced(self, signature: Signature) -> Traced:
        """Return the kernels of a signature, tracing the rule on first use."""
        return self._traces.of(signature)

    def layout(self, member: Member) -> Layout:
        """Return the layout of a parameter's whole state."""
        return self.traced(replace(self.target(member).signature, elsewhere=False)).layout

    def grad_norm(self) -> Tensor:
        """Return a copy of the last update's global norm."""
        with self.lock:
            if self._buckets:
                raise refusal("grad_norm()", "It measures no global norm.")
            if self._plan is None:
                raise RuntimeError("there is no norm yet: call grad_norm() after a step")
            return self._plan.last_norm()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Make a step an error, for the body of a block in which the parameters are swapped."""
        with self.lock:
            self.refuse_if_held()
            self._is_held, self._checked_at = True, None
        try:
            yield
        finally:
            self._is_held = False

    def refuse_if_held(self) -> None:
        """Raise inside a block in which the parameters are swapped."""
        if self._is_held:
            raise RuntimeError(
                "this call is not allowed while the parameters hold the averaged weights: leave "
                "`with opt.averaged()` first"
            )

    def reported(self) -> dict[str, dict[str, Tensor]]:
        """Return a copy of the rules' reports, by their names and the members' keys."""
        with self.lock:
            taken: dict[str, dict[int, Tensor]] = {}
            for plan in filter(None, {engine._plan for engine in (self, *self._buckets.values())}):
                for name, own in plan.reports.taken().items():
                    taken.setdefault(name, {}).update(own)
            keys = [member.key for member in self.groups.members.values()]
        return {name: {keys[at]: own[at] for at in sorted(own)} for name, own in taken.items()}

    def gate_state(self) -> GateState:
        """Return what the gate remembers, which is made on first use."""
        if self._gate_state is None:
            first = self.placement.whole(self.groups.parameters[0])
            self._gate_state = GateState.new(first._device)
        return self._gate_state

    def replace_state(self, states: Mapping[Tensor, State]) -> None:
        """Give parameters other state."""
        with self.lock:
            self._entries, self._plan, self.loads = None, None, self.loads + 1
            self._buckets = {}
            for parameter, state in states.items():
                self.store.put(parameter, state)

    def sibling(
        self, placement: Placement, seed: int | None = None, gate_state: GateState | None = None
    ) -> "Engine":
        """Return an engine with this one's definition, groups and rate, and no state yet."""
        shared = self.definition, self.groups, self.rate, self.seed if seed is None else seed
        return Engine(*shared, placement, self._multipliers, gate_state)

    def first_state(self, member: Member) -> State:
        """Return a parameter's state, after making what it lacks."""
        target = self.target(member)
        return self._complete(target, self.traced(target.signature).layout)

    def __getstate__(self) -> tuple[Any, ...]:
        # A copied parameter has another name and identity, by which a rule may choose multipliers.
        multipliers = {p: dict(self.multipliers(p)) for p in self.groups.members}
        shared = self.definition, self.groups, self.rate, self.seed
        return self.store, *shared, self.placement, multipliers, self._gate_state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Engine.__init__(self, *state[1:])
        self.store = state[0]


class _OfBucket(Engine):
    """Has the plan for one bucket of another engine's parameters, on that engine's state."""

    def __init__(self, whole: Engine, commons: Commons) -> None:
        shared = whole.definition, whole.groups, whole.rate, whole.seed
        super().__init__(*shared, whole.placement, whole._multipliers)
        self.store, self.lock, self._traces = whole.store, whole.lock, whole._traces
        self._peeked, self._warned = whole._peeked, True
        self._shared, self._room = commons, commons.room

    def _current_plan(
        self, parameters: Sequence[Tensor], loss_scale: LossScale | None
    ) -> UpdatePlan | None:
        plan = super()._current_plan(parameters, loss_scale)
        return plan if self._room == self._shared.room else None

    def _replan(self, parameters: Sequence[Tensor]) -> UpdatePlan:
        plan = super()._replan(parameters)
        self._room = self._shared.room
        return plan

    def _commons_of_plan(self) -> Commons:
        return self._shared

    def _start_over(self, updating: Sequence[Tensor]) -> list[Member]:
        self._signatures_at = self.groups.signature_changes
        return [self.groups.members[parameter] for parameter in updating]

    def target(self, member: Member) -> Target:
        target = super().target(member)  # it may have been frozen when the others were checked
        check_separable(self.rule_of(member).name, target, self.traced(target.signature))
        return target
