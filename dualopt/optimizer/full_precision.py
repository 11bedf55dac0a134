"""Weights in full precision: taking them from an optimizer's masters, and giving them to it."""

from collections.abc import Mapping
from typing import Any

from dualopt.eager.dispatch import EAGER, in_mode
from dualopt.eager.ops.creation import clone, to_tensor
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import FLOATS, HALVES, compute_dtype
from dualopt.kernels.interrupts import uninterrupted
from dualopt.optimizer.groups import Member
from dualopt.optimizer.state import masters
from dualopt.optimizer.state.layout import MASTERS
from dualopt.optimizer.state.store import copied
from dualopt.optimizer.state_dict import whole_state
from dualopt.optimizer.step.engine import Engine


def of_member(engine: Engine, member: Member) -> Tensor:
    """Return a copy of a parameter's values, as a step would read them."""
    weight, state = engine.placement.whole(member.parameter), whole_state(engine, member)
    if (name := masters.held_by(weight, state)) is None:
        return copied(weight, compute_dtype(weight.dtype), weight._device)
    master = copied(state[name], MASTERS[name], weight._device)
    return Tensor(masters.values_of(weight, name, master._data), weight._device)


def take(engine: Engine) -> dict[str, Tensor]:
    """Return all parameters' values, by their keys."""
    engine.refuse_if_held()
    with engine.lock:
        return {m.key: of_member(engine, m) for m in engine.groups.members.values()}


def _checked(engine: Engine, member: Member, given: Any) -> Tensor:
    parameter, key = member.parameter, member.key
    with in_mode(EAGER):
        is_tensor = isinstance(given, Tensor) and given.dtype in FLOATS
        values = given if is_tensor else to_tensor(given, compute_dtype(parameter.dtype), "cpu")
        if values._memory.holds_parameter:  # which may be set before this is read
            values = clone(values.detach())
    if values._shape != parameter._shape:
        raise ValueError(
            f"parameter {key!r} has the shape {parameter.shape}, but its new values have "
            f"{values.shape}"
        )
    if engine.target(member).signature.master is None and parameter.dtype in HALVES:
        raise ValueError(
            f"parameter {key!r} has no master weights, so the values would be rounded to half "
            "precision. Give the optimizer multi_precision=True or master_bits."
        )
    return values


def to_member(engine: Engine, member: Member, given: Tensor) -> None:
    """Give a parameter checked values, and its master their low bits."""
    parameter, name = member.parameter, engine.target(member).signature.master
    device = parameter._device
    weight, master = copied(given, compute_dtype(parameter.dtype), device), None
    if name is not None:
        weight, master = (Tensor(x, device) for x in masters.split(weight, name, parameter))
    with in_mode(EAGER):
        for holder in dict.fromkeys([parameter, engine.placement.whole(parameter)]):
            holder.set_value(weight)
        if name is not None and name in (state := engine.first_state(member)) and state[name].size:
            spec = {name: engine.layout(member).arrays[name]}
            own = engine.placement.cut(member, engine.owner(member), {name: master}, spec)
            state[name].set_value(own[name])


def give(engine: Engine, weights: Any) -> None:
    """Give some parameters values, by their keys. All is checked before anything changes."""
    engine.refuse_if_held()
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict by the parameters' keys, got {type(weights)}")
    members = {member.key: member for member in engine.groups.members.values()}
    if unknown := [key for key in weights if key not in members]:
        raise ValueError(
            f"this optimizer has no parameter {unknown[0]!r}. Its keys are the names that it was "
            "given, as by model.named_parameters(), or else positions."
        )
    checked = {key: _checked(engine, members[key], given) for key, given in weights.items()}
    with uninterrupted(), engine.lock:
        for key, values in checked.items():
            to_member(engine, members[key], values)
        engine.replace_state({})
