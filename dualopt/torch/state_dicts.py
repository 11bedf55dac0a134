"""A torch optimizer's state dict: what is saved in the place of live state, and reading it back."""

import copy
import reprlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from dualopt.optimizer.algorithms.soap import SOAP
from dualopt.optimizer.state.layout import MASTERS, STEP
from dualopt.torch import from_bitsandbytes, low_bit
from dualopt.torch.bridge import Bridge
from dualopt.torch.options import is_blank, is_loadable, plain
from dualopt.torch.shards import is_distributed
from dualopt.torch.translation import Dialect, as_bytes

Groups = Sequence[Mapping[str, Any]]

_TORCHS_STATE = {"exp_avg", "exp_avg_sq", "exp_inf", "sum", "square_avg", "acc_delta", "mu_product"}
_TORCHS_STATE |= {"momentum_buffer", "ax", "prev"}
# Prodigy's moments are scaled and SOAP's rotated, though they have the names of Adam's.
_TORCHS_STATE |= {"d_numerator", *(name for name in SOAP.accumulators if name.startswith("basis"))}


def _parameters(
    live: Groups, saved: Groups, dialects: Sequence[Dialect]
) -> Iterator[tuple[Mapping[str, Any], Dialect, Any, Any]]:
    """Yield each parameter after its saved group and dialect, and before its saved number."""
    for own, group, dialect in zip(live, saved, dialects, strict=True):
        for parameter, index in zip(own["params"], group["params"], strict=True):
            yield group, dialect, parameter, index


def pack_state(
    packed: dict[str, Any], live: Groups, dialects: Sequence[Dialect], bridge: Callable[[], Bridge]
) -> None:
    """Replace the live entries in what torch has packed with saved ones."""
    state = packed["state"]
    for index, entry in state.items():
        saved = state[index] = plain(entry)
        for key, value in saved.items() if isinstance(saved, dict) else [(index, saved)]:
            if not is_loadable(value):  # a run could not go on without it, so it stays
                warnings.warn(
                    f"the state's {key!r} has the type {type(value).__name__}, which loads with "
                    "weights_only=True only after torch.serialization.add_safe_globals",
                    stacklevel=2,
                )
    for group, dialect, parameter, index in _parameters(live, packed["param_groups"], dialects):
        if not isinstance(entry := state.get(index), dict):
            continue
        if isinstance(step := entry.get(STEP), torch.Tensor) and not step.is_floating_point():
            entry[STEP] = step.to("cpu", torch.float32 if step < 2**24 else torch.float64)
        for name in MASTERS:
            if getattr(entry.get(name), "dtype", None) == torch.int16:
                entry[name] = as_bytes(entry[name])
        for name in dialect.names.values():
            end = low_bit.format_in(entry, name)
            if end and name in entry and name + low_bit.CODES not in entry:
                entry |= low_bit.saved(entry, name, end, parameter.shape)
                del entry[name]
        large = parameter.numel() >= (group.get("min_8bit_size") or 0)
        if is_distributed(parameter) and group.get("optim_bits", 32) not in (16, 32) and large:
            part, link = bridge().part_for(parameter)
            entry |= part.codes_beside(link, entry) if link.shard.exact else {}


def off_the_device(state: dict[Any, Any], live: Groups) -> dict[Any, Any]:
    """Return host copies of an offloading optimizer's state, whose clones would fill the device.

    A shard's state stays as it is, since collectives need it on its mesh's device.
    """
    if not any(group.get("offload") for group in live):
        return state
    copies = copy.copy(state)
    for at, entry in state.items():
        if isinstance(entry, dict) and not any(map(is_distributed, entry.values())):
            copies[at] = {k: v.cpu() if torch.is_tensor(v) else v for k, v in entry.items()}
    return copies


def check_sizes(live: Groups, given: Mapping[str, Any]) -> None:
    """Raise unless a state dict's groups and entries are those of these parameters."""
    if not {"state", "param_groups"} <= given.keys():
        raise ValueError(
            "this is not a torch optimizer's state dict, which has 'state' and 'param_groups': "
            f"its keys are {reprlib.repr(list(given))}"
        )
    saved = given["param_groups"]
    found, wanted = ([len(g["params"]) for g in groups] for groups in (saved, live))
    if found != wanted:
        raise ValueError(
            f"the state dict's groups have {found} parameters, but this optimizer's have {wanted}"
        )
    numbered = {key for key in given["state"] if isinstance(key, int)}
    if strays := numbered.difference(*(g["params"] for g in saved)):
        raise ValueError(f"the state dict has state for {strays}, which no group lists")


def merged_group(
    own: Mapping[str, Any],
    saved: Mapping[str, Any],
    needed: Sequence[str],
    kept: Sequence[str],
    *,
    moved: bool,
) -> dict[str, Any]:
    """Return a saved group, filled up from the live one.

    Args:
        needed: The options without which a state dict is another optimizer's.
        kept: The options that stay as they are.
        moved: Whether bitsandbytes saved it.
    """
    if not moved and (lacking := [name for name in needed if name not in saved]):
        raise ValueError(
            f"this state dict was saved by another optimizer class: its groups lack {lacking}. "
            "Load it into the class that saved it."
        )
    group = {**own, **saved}
    group |= {name: own[name] for name in own if name in kept or is_blank(group[name])}
    if moved and "decoupled_weight_decay" in own:  # as in all of bitsandbytes' Adam classes
        group["decoupled_weight_decay"] = True
    return group


def unpack_state(
    given: Mapping[str, Any], live: Groups, dialects: Sequence[Dialect], bridge: Bridge, ours: str
) -> tuple[dict[Any, Any], dict[torch.Tensor, dict[str, Any]]]:
    """Return a state dict's entries in two parts: others' keys by index, and copies of ours.

    Torch would cast masters and codes to the parameters' dtype, so it gets only the first part.
    """
    others, own = dict(given["state"]), {}
    for group, dialect, parameter, index in _parameters(live, given["param_groups"], dialects):
        if (entry := given["state"].get(index)) is None:
            continue
        if not isinstance(entry, Mapping):
            raise ValueError(f"a parameter's state must be a dict, got {type(entry).__name__}")
        if from_bitsandbytes.is_theirs(entry):
            names = [name for name in dialect.names.values() if not name.startswith("max_")]
            entry = from_bitsandbytes.translated(entry, group, tuple(names), ours)
        others[index] = {k: value for k, value in entry.items() if not dialect.owns(k, value)}
        if foreign := sorted(
            _TORCHS_STATE.intersection(str(k).split(".")[0] for k in others[index])
        ):
            raise ValueError(
                "this state dict was saved by another optimizer class: it has the state "
                f"{foreign}, which {ours} does not use. Load it into the class that saved it."
            )
        if len(others[index]) < len(entry):
            part, link = bridge.part_for(parameter)
            own[parameter] = part.loaded(link, entry)
    return others, own
