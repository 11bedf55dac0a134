"""An optimizer's state dict: taking it, and restoring it whole or not at all."""

from collections.abc import Mapping
from typing import Any

from dualopt.eager.tensor import Tensor
from dualopt.kernels.cpu.device import CPU
from dualopt.optimizer.engine import Engine
from dualopt.optimizer.groups import Member
from dualopt.optimizer.placement import Placement
from dualopt.optimizer.state import State, as_saved, check_saved, loaded

_SCHEDULER, _WINDOW = "LR_Scheduler", "accumulation"


def _whole_state(engine: Engine, member: Member) -> State:
    own = engine.store.of(member.parameter)
    if engine.placement.ranks is None or not own:
        return {name: tensor.detach() for name, tensor in own.items()}
    return {
        name: Tensor(engine.placement.joined(member, own[name], field), CPU)
        for name, field in engine.fields(member).items()
        if name in own
    }


def _own_state(engine: Engine, member: Member, whole: Mapping[str, Any]) -> State:
    share = engine.placement.share(member).tensor
    if not whole:
        return {}
    fields = engine.fields(member)
    return loaded(engine.placement.cut(member, whole, as_saved(whole, fields)), share, fields)


def copy_state(source: Engine, engine: Engine, placement: Placement) -> None:
    """Give an engine a placement, and a copy of the state of `source`, which may be itself."""
    members = engine.groups.members
    whole = {p: _whole_state(source, member) for p, member in members.items()}
    placed = engine.twin()
    placed.placement = placement
    states = {p: _own_state(placed, member, whole[p]) for p, member in members.items()}
    engine.placement = placement
    engine.replace_state(states)
    if members and source is not engine:
        for target, value in zip(engine.window(), source.window(), strict=True):
            target.set_value(value.item())


def take(engine: Engine, kind: str) -> dict[str, Any]:
    """Return `{"optimizer": kind, "state": {key: {name: tensor}}}`, and the scheduler's state."""
    state = {member.key: _whole_state(engine, member) for member in engine.groups.members.values()}
    taken: dict[str, Any] = {"optimizer": kind, "state": state}
    if engine.definition.window > 1:
        begun = any(state.values())
        calls, dropped = (tensor.item() for tensor in engine.window()) if begun else (0, False)
        taken[_WINDOW] = {"steps": engine.definition.window, "calls": calls, "dropped": dropped}
    if engine.rate.scheduler is not None:
        taken[_SCHEDULER] = engine.rate.scheduler.state_dict()
    return taken


def _checked_window(engine: Engine, saved: Any) -> tuple[int, bool]:
    steps = engine.definition.window
    fitting = (
        [{"steps": steps, "calls": saved.get("calls"), "dropped": flag} for flag in (False, True)]
        if isinstance(saved, Mapping)
        else []
    )
    if saved not in fitting or saved["calls"] not in range(steps):
        raise ValueError(f"the saved accumulation {saved!r} does not fit accumulate_steps={steps}")
    return int(saved["calls"]), bool(saved["dropped"])


def restore(engine: Engine, kind: str, given: Any, *, strict: bool) -> tuple[list[str], list[str]]:
    """Load a state dict, and return the keys that were not loaded and those that were not used."""
    if not isinstance(given, Mapping) or not isinstance(given.get("state"), Mapping):
        raise ValueError("this is not an optimizer's state dict: it has no 'state'")
    if given.get("optimizer") != kind:
        raise ValueError(f"the state dict is of {given.get('optimizer')!r}, but this is {kind!r}")
    if not engine.groups.members:
        raise ValueError("this optimizer has no parameters yet: record minimize() before loading")
    saved, fitting = given["state"], {}
    for parameter, member in engine.groups.members.items():
        if member.key in saved:
            fields = engine.fields(member)
            try:
                check_saved(member.key, saved[member.key], parameter, fields)
            except ValueError:
                if strict:
                    raise
            else:
                fitting[member.key] = member
    missing = [member.key for member in engine.groups.members.values() if member.key not in fitting]
    unused = [key for key in saved if key not in fitting]
    scheduler = engine.rate.scheduler
    used = {"optimizer", "state", *([] if scheduler is None else [_SCHEDULER])}
    if engine.definition.window > 1:
        used.add(_WINDOW)
    missing += sorted(used - set(given))
    unused += [key for key in given if key not in used]
    if strict and (missing or unused):
        raise ValueError(
            f"the state dict lacks {missing}, and has {unused} that this optimizer does not. "
            "Pass strict=False to load what matches."
        )
    window = _checked_window(engine, given[_WINDOW]) if _WINDOW in used & set(given) else None
    states = {m.parameter: _own_state(engine, m, saved[key]) for key, m in fitting.items()}
    if scheduler is not None and _SCHEDULER in given:
        scheduler.set_state_dict(given[_SCHEDULER])  # the last thing that can fail
    engine.replace_state(states)
    if window is not None:
        for tensor, value in zip(engine.window(), window, strict=True):
            tensor.set_value(value)
    return missing, unused
