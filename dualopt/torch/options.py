"""A torch group's options: reading whatever torch accepts, and saving them as plain values."""

import io
import operator
import pickle
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from dualopt.optimizer.declarations import SHARED_OPTIONS, YIELDING_OPTIONS
from dualopt.options import Choice, Number
from dualopt.regularizer import Regularizer
from dualopt.torch.memory import from_torch

OURS: dict[str, Any] = {
    name: kind.default
    for name, kind in {**SHARED_OPTIONS, **YIELDING_OPTIONS}.items()
    if name != "maximize"
} | {"max_grad_norm": None, "rounding_seed": 0, "sharded_over": False}
"""Our keyword options, with their defaults. A loaded state dict leaves them as they are."""

FOR_ALL_GROUPS = ("rounding_seed", "sharded_over")

ANY_RATE = Number(1.0)
"""A group's rate. As in torch, a scheduler may leave it just below zero."""


def is_blank(value: Any) -> bool:
    """Return whether a saved value stands for none, as `saved_group` describes."""
    return isinstance(value, dict) and not value


def number(name: str, value: Any, kind: Number, *, live: bool = True) -> Any:
    """Return a checked float. With `live`, a tensor on a GPU stays one, for the kernel to read."""
    if isinstance(value, torch.Tensor):
        if value.numel() != 1:
            raise ValueError(f"a tensor as {name} must hold one value, got shape {value.shape}")
        if live and value.is_cuda:
            return kind.checked(name, from_torch(value))
    is_number = hasattr(value, "__float__") and not isinstance(value, str | np.str_)
    return kind.checked(name, float(value) if is_number else value)


def choice(name: str, value: Any, kind: Choice) -> Any:
    """Return a checked flag, count or word. Torch takes a flag's truth, but a word is no flag."""
    if isinstance(kind.default, bool) and not isinstance(value, str):
        value = bool(value)
    elif isinstance(kind.default, int) and hasattr(value, "__index__"):
        value = operator.index(value)
    return kind.checked(name, value)


def option(name: str, value: Any, kind: Number | Choice | None) -> Any:
    """Return an option's checked value. One that the rule does not declare is the coupled decay."""
    if isinstance(kind, Choice):
        return choice(name, value, kind)
    if kind is None and isinstance(value, Regularizer | None):
        return value
    return number(name, value, kind or Number(at_least=0), live=kind is not None)


def widths(value: Any, names: Mapping[str, str]) -> Any:
    """Return `optim_bits` under our names, given torch's name for each. A saved dict is pairs."""
    if isinstance(value, list | tuple) and value and all(np.shape(x) == (2,) for x in value):
        value = dict(value)
    value = choice("optim_bits", value, SHARED_OPTIONS["optim_bits"])  # type: ignore[arg-type]
    if not isinstance(value, Mapping):
        return value
    ours = {name: name for name in names} | {theirs: name for name, theirs in names.items()}
    if unknown := [name for name in value if name not in ours]:
        known = list(names.values())
        raise ValueError(f"optim_bits names {unknown[0]!r}, but the accumulators are {known}")
    if len(renamed := {ours[name]: bits for name, bits in value.items()}) < len(value):
        raise ValueError(f"optim_bits names an accumulator twice, in {list(value)}")
    return renamed


def items(name: str, value: Any, count: int) -> list[Any]:
    """Return the numbers of an option such as `betas`, from any kind of sequence."""
    if isinstance(value, str | Mapping) or not hasattr(value, "__len__") or len(value) != count:
        raise ValueError(f"{name} must hold {count} numbers, got {value!r}")
    return [value[at] for at in range(count)]


def plain(value: Any) -> Any:
    """Return a value in the built-in types that `torch.load(weights_only=True)` takes."""
    if isinstance(value, torch.Tensor | None) or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, np.generic | np.ndarray):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Sequence):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    if hasattr(value, "__index__"):
        return operator.index(value)
    return float(value) if hasattr(value, "__float__") else value


def is_loadable(value: Any) -> bool:
    """Return whether `torch.load(weights_only=True)` takes what `plain` returned."""
    if isinstance(value, torch.Tensor | int | float | str | None):
        return True
    if isinstance(value, dict | list | tuple):
        return all(map(is_loadable, value.items() if isinstance(value, dict) else value))
    try:
        torch.save(value, file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        return False
    return True


def saved_group(
    group: Mapping[str, Any], ours: Mapping[str, Any], derived: Sequence[str]
) -> dict[str, Any]:
    """Return a group for a state dict, with `{}` for what a load never reads.

    `torch.distributed.checkpoint` demands each saved value of the checkpoint that it loads, but an
    empty dict holds none. So torch's own checkpoints load. Leaving the keys out would not do:
    `flatten_optimizer_state_dict` looks each live key up.
    """
    saved = {name: plain(value) for name, value in group.items()}
    for name, value in saved.items():
        at_default = name in ours and type(value) is type(ours[name]) and value == ours[name]
        if at_default or name in derived or isinstance(value, Regularizer):
            saved[name] = {}
        elif name == "optim_bits" and isinstance(value, dict):  # one value, whatever its keys
            saved[name] = tuple(value.items()) or {}
        elif not is_loadable(value):
            saved[name] = {}
            warnings.warn(
                f"a group's {name!r} is not saved, as weights_only=True could not load {value!r}. "
                "A load leaves it as it is. To save it, use torch.serialization.add_safe_globals.",
                stacklevel=2,
            )
    return saved
