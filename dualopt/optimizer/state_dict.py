"""An optimizer's state dict: taking it, and restoring it whole or not at all."""

from collections.abc import Mapping
from typing import Any

from dualopt.eager.tensor import Tensor
from dualopt.kernels.cpu.device import CPU
from dualopt.kernels.interrupts import uninterrupted
from dualopt.optimizer.groups import Member
from dualopt.optimizer.state.layout import MASTERS, Layout
from dualopt.optimizer.state.loading import check_saved, loaded, widened, with_saved_blocks
from dualopt.optimizer.state.placement import Placement
from dualopt.optimizer.state.store import State, is_offloaded
from dualopt.optimizer.step.engine import Engine

_SCHEDULER, _ACCUMULATION, _RULES = "LR_Scheduler", "accumulation", "rules"


def whole_state(engine: Engine, member: Member) -> State:
    """Return a member's state, gathered if it is sharded. All ranks must call this."""
    own = engine.store.of(member.parameter)
    if engine.placement.ranks is None or not own:
        return {name: tensor.detach() for name, tensor in own.items()}
    if (owner := engine.owner(member)) is not None:
        return {name: Tensor(x, CPU) for name, x in engine.placement.from_owner(owner, own).items()}
    return {
        name: Tensor(engine.placement.joined(member, own[name], spec), CPU)
        for name, spec in engine.layout(member).as_saved(own).arrays.items()
        if name in own
    }


def _own_state(engine: Engine, member: Member, whole: Mapping[str, Any]) -> State:
    shard = engine.placement.shard(member, owner := engine.owner(member)).tensor
    if not whole:
        return {}
    layout = engine.traced(engine.target(member).signature).layout
    if (as_cut := with_saved_blocks(layout, whole, member.parameter)) is not layout:
        whole = widened(whole, engine.placement.whole(member.parameter), as_cut)
    own = engine.placement.cut(member, owner, whole, layout.as_saved(whole).arrays)
    return loaded(own, shard, layout)


def _fill(engine: Engine, source: Engine) -> Engine:
    members = source.groups.members.items()
    engine.replace_state({p: _own_state(engine, m, whole_state(source, m)) for p, m in members})
    return engine


def moved(source: Engine, placement: Placement, seed: int) -> Engine:
    """Return an engine that takes over the work and the state of `source`, in another place."""
    if placement.is_in_place and source.placement.is_in_place and seed == source.seed:
        return source
    gate_state = source.gate_state() if source.groups.members else None
    return _fill(source.sibling(placement, seed, gate_state), source)


def twin(source: Engine, placement: Placement) -> Engine:
    """Return an engine that goes on beside `source`, with a copy of its state."""
    engine = _fill(source.sibling(placement), source)
    for target, value in zip(engine.gate_state(), source.gate_state(), strict=True):
        target.set_value(value.item())
    return engine


def _off_the_device(states: dict[str, State]) -> dict[str, State]:
    """Return host copies of all state if some is offloaded, whose copies would fill the device."""
    if not any(is_offloaded(t) for state in states.values() for t in state.values()):
        return states
    return {k: {name: Tensor(t.numpy(), CPU) for name, t in s.items()} for k, s in states.items()}


def take(engine: Engine) -> dict[str, Any]:
    """Return `{"optimizer": kind, "state": {key: {name: tensor}}}`, and the scheduler's state."""
    state = _off_the_device({m.key: whole_state(engine, m) for m in engine.groups.members.values()})
    taken: dict[str, Any] = {"optimizer": engine.definition.kind, "state": state}
    kinds = {member.key: engine.rule_of(member).kind for member in engine.groups.members.values()}
    if others := {key: kind for key, kind in kinds.items() if kind != engine.definition.kind}:
        taken[_RULES] = others
    if (steps := engine.definition.accumulate_steps) > 1:
        taken[_ACCUMULATION] = {"steps": steps, "calls": 0, "dropped": False}
        if any(state.values()):
            gate = engine.gate_state()
            taken[_ACCUMULATION] |= {"calls": gate.calls.item(), "dropped": gate.dropped.item()}
    if engine.rate.scheduler is not None:
        taken[_SCHEDULER] = engine.rate.scheduler.state_dict()
    return taken


def _checked_accumulation(engine: Engine, saved: Any) -> tuple[int, bool]:
    steps = engine.definition.accumulate_steps
    fitting = (
        [{"steps": steps, "calls": saved.get("calls"), "dropped": flag} for flag in (False, True)]
        if isinstance(saved, Mapping)
        else []
    )
    if saved not in fitting or saved["calls"] not in range(steps):
        raise ValueError(
            f"the state dict's gradient accumulation, {saved!r}, does not match this optimizer's "
            f"accumulate_steps={steps}"
        )
    return int(saved["calls"]), bool(saved["dropped"])


def _check_rule(engine: Engine, member: Member, given: Mapping[str, Any]) -> None:
    rules, own = given.get(_RULES), engine.rule_of(member).kind
    saved = rules.get(member.key) if isinstance(rules, Mapping) else None
    if (saved := saved or given["optimizer"]) != own:
        raise ValueError(
            f"the state of parameter {member.key!r} was saved by {saved!r}, but its rule is now "
            f"{own!r}"
        )


def _wanted(engine: Engine, member: Member, saved: Any) -> Any:
    """Return a parameter's saved state, less a master that stochastic rounding has replaced."""
    if isinstance(saved, Mapping) and saved and engine.target(member).signature.stochastic:
        return {name: array for name, array in saved.items() if name not in MASTERS}
    return saved


def restore(engine: Engine, given: Any, *, strict: bool) -> tuple[list[str], list[str]]:
    """Load a state dict, and return the keys that were not loaded and those that were not used."""
    if not isinstance(given, Mapping) or not isinstance(given.get("state"), Mapping):
        raise ValueError("this is not an optimizer's state dict: it has no 'state'")
    if given.get("optimizer") != (kind := engine.definition.kind):
        raise ValueError(
            f"this state dict was saved by {given.get('optimizer')!r}, but this optimizer is "
            f"{kind!r}"
        )
    if not engine.groups.members:
        raise ValueError("this optimizer has no parameters yet: record minimize() before loading")
    saved, fitting = dict(given["state"]), {}
    for parameter, member in engine.groups.members.items():
        if member.key in saved:
            saved[member.key] = _wanted(engine, member, saved[member.key])
            is_blank = isinstance(saved[member.key], Mapping) and not saved[member.key]
            layout = Layout({}) if is_blank else engine.layout(member)  # a frozen one may not fit
            try:
                _check_rule(engine, member, given)
                layout = with_saved_blocks(layout, saved[member.key], parameter)
                check_saved(member.key, saved[member.key], parameter, layout)
            except ValueError:
                if strict:
                    raise
            else:
                fitting[member.key] = member
    missing = [member.key for member in engine.groups.members.values() if member.key not in fitting]
    unused = [key for key in saved if key not in fitting]
    scheduler = engine.rate.scheduler
    used = {"optimizer", "state", *([] if scheduler is None else [_SCHEDULER])}
    if engine.definition.accumulate_steps > 1:
        used.add(_ACCUMULATION)
    missing += sorted(used - set(given))
    unused += [key for key in given if key not in {*used, _RULES}]
    if strict and (missing or unused):
        raise ValueError(
            f"the state dict does not fit the optimizer: missing keys {missing}, unexpected keys "
            f"{unused}. Pass strict=False to load the keys that match."
        )
    accumulation = None
    if _ACCUMULATION in used & set(given):
        accumulation = _checked_accumulation(engine, given[_ACCUMULATION])
    states = {m.parameter: _own_state(engine, m, saved[key]) for key, m in fitting.items()}
    if scheduler is not None and _SCHEDULER in given:
        scheduler.set_state_dict(given[_SCHEDULER])  # the last thing that can fail
    with uninterrupted(), engine.lock:
        engine.replace_state(states)
        if accumulation is not None:
            engine.gate_state().calls.set_value(accumulation[0])
            engine.gate_state().dropped.set_value(accumulation[1])
    return missing, unused
