"""Torch's parameters in full precision: reading them with their masters, and setting both."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dualopt.kernels.interrupts import uninterrupted
from dualopt.optimizer import full_precision
from dualopt.optimizer.state import masters
from dualopt.optimizer.state.layout import MASTER, MASTERS
from dualopt.torch.bridge import Bridge, TorchState
from dualopt.torch.link import Key, Link, permuted
from dualopt.torch.memory import Place, from_torch, to_torch, torch_dtype
from dualopt.torch.translation import master_in, own_part

_HALVES = (torch.bfloat16, torch.float16)


def with_master(weights: torch.Tensor, entry: Mapping[str, Any]) -> torch.Tensor:
    """Return a copy of a parameter's weights, as a step with this state would read them."""
    wide = torch.float32 if weights.dtype in _HALVES else weights.dtype
    forms = MASTERS if weights.dtype == torch.bfloat16 else [MASTER]
    name = next((name for name in forms if torch.is_tensor(entry.get(name))), None)
    if name is None or weights.dtype == wide or not weights.numel():
        return weights.detach().to(wide, copy=True)
    link = Link(weights, Key.of(weights, 0, "with a master"))
    master = master_in(link, name, entry[name]).to(link.place)
    dtype = torch_dtype(MASTERS[name])
    if master.shape != link.shape or (name != MASTER and master.dtype != dtype):
        raise ValueError(
            f"{name} is {master.dtype} of shape {tuple(master.shape)}, but its parameter needs "
            f"{dtype} of shape {tuple(link.shape)}"
        )
    master, place = master.to(dtype).contiguous(), Place(link.place)
    with place.on_stream(), place.allocating():
        values = to_torch(masters.values_of(link.ours, name, from_torch(master)._data))
    return values if link.box is None else link.box.distributed(values, link.box.whole)


def by_key(groups: Sequence[Mapping[str, Any]], model: torch.nn.Module | None) -> dict[Any, Any]:
    """Return a model's own state dict, or else the parameters by their names or positions."""
    keys: dict[torch.Tensor, Any] = {}
    for group in groups:
        names = group.get("param_names") or [None] * len(group["params"])
        for parameter, name in zip(group["params"], names, strict=True):
            keys.setdefault(parameter, name or len(keys))
    if model is None:
        if len(set(keys.values())) < len(keys):
            raise ValueError(
                "two of the optimizer's parameters have the same name: pass their model"
            )
        return {key: parameter for parameter, key in keys.items()}
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    own = model.state_dict(keep_vars=True)
    if set(map(id, keys)).isdisjoint(map(id, own.values())):
        raise ValueError("the model's state dict has none of this optimizer's parameters")
    return own


def take(
    groups: Sequence[Mapping[str, Any]], state: TorchState, model: torch.nn.Module | None
) -> dict[Any, Any]:
    """Return `by_key`, with the parameters in full precision. Tied ones stay one tensor."""
    found = by_key(groups, model)
    listed = set(map(id, found.values()))
    parameters = (p for group in groups for p in group["params"] if id(p) in listed)
    wide = {id(p): with_master(p, state.get(p, {})) for p in parameters}
    for key, value in found.items():
        found[key] = wide.get(id(value), value.detach()) if torch.is_tensor(value) else value
    return found


def _checked(bridge: Bridge, key: Any, parameter: torch.Tensor, values: Any) -> torch.Tensor:
    part, link = bridge.part_for(parameter)
    if not isinstance(values, torch.Tensor) or not values.is_floating_point() or values.is_meta:
        got = f"{values.dtype} on {values.device}" if torch.is_tensor(values) else type(values)
        raise TypeError(f"{key!r} must be a tensor of floats, got {got}")
    if values.shape != parameter.shape:
        raise ValueError(
            f"parameter {key!r} has the shape {list(parameter.shape)}, but its new values have "
            f"{list(values.shape)}"
        )
    if parameter.dtype in _HALVES and not part.has_master(link):
        raise ValueError(
            f"parameter {key!r} has no master weights, so the values would be rounded to half "
            "precision. Give the optimizer multi_precision=True or master_bits."
        )
    return values.detach()


def give(
    bridge: Bridge,
    groups: Sequence[Mapping[str, Any]],
    state: TorchState,
    weights: Any,
    model: torch.nn.Module | None,
) -> None:
    """Give some parameters values, by their keys. All is checked before anything changes."""
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict of tensors, got {type(weights).__name__}")
    known, ours = by_key(groups, model), {id(p) for group in groups for p in group["params"]}
    if unknown := [key for key in weights if key not in known]:
        raise ValueError(
            f"there is no parameter {unknown[0]!r}. The keys are those of the model's state dict, "
            "if you pass the model, and else the optimizer's names or positions."
        )
    given = {
        known[key]: _checked(bridge, key, known[key], values)
        for key, values in weights.items()
        if id(known[key]) in ours
    }
    bridge.make_state(state, [p for p in given if p.dtype in _HALVES or state.get(p)])
    with uninterrupted():
        torch._C._increment_version(list(given))  # so autograd sees a change in place
        for parameter, values in given.items():
            part, link = bridge.part_for(parameter)
            wide = torch.promote_types(parameter.dtype, torch.float32)
            own = permuted(own_part(link, values, 0), link.order).to(link.place, wide)
            own, member = own.resolve_neg().contiguous(), part.engine.groups.members[link.ours]
            with part.place.on_stream(), part.place.allocating():
                full_precision.to_member(part.engine, member, from_torch(own))
