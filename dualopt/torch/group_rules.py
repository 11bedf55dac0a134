"""A group's own "rule".

An optimizer of that class, without parameters, is the group's *speaker*: it reads the group's
options and names its state, as the optimizer itself does for its other groups.
"""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from dualopt import optimizer
from dualopt.optimizer.groups import GroupRule
from dualopt.optimizer.state.placement import Placement
from dualopt.torch.options import OURS

if TYPE_CHECKING:
    from dualopt.torch.speaker import Speaker

_NO_ARGUMENTS = {"self", "params", "parameters", "lr", "learning_rate", "name", "options"}
_MISTAKABLE = {"betas", "beta1", "beta2", "eps", "epsilon", "learning_rate", "grad_clip"}
_DECOUPLING = ("decoupled_weight_decay", "weight_decouple", "decouple")


class Ruled(NamedTuple):
    """A speaker, with the "rule" and the list of parameters of the group that it was made for."""

    speaker: "Speaker"
    rule: type
    parameters: list[torch.Tensor]


def _stem(name: str) -> str:
    return name.removesuffix("4bit").removesuffix("8bit").removesuffix("32bit")


def _is_class_name(value: Any) -> bool:
    return isinstance(value, str) and value.lower() in map(str.lower, optimizer.__all__)


def _class_of(rule: Any) -> "type[Speaker] | None":
    """Return the torch class of a group's "rule", or None if that key is somebody else's."""
    ours = import_module("dualopt.torch")  # whose classes import this module
    if isinstance(rule, type) and issubclass(rule, optimizer.Optimizer):
        rule = ours.from_rule(rule)
    if isinstance(rule, type) and issubclass(rule, ours.Optimizer) and hasattr(rule, "_rule"):
        return rule
    if callable(rule) or hasattr(rule, "param_groups") or _is_class_name(rule):
        raise TypeError(
            f"a group's 'rule' must be a class of dualopt.torch or dualopt.optimizer, got {rule!r}"
        )
    return None


def _decouples(opt: "Speaker") -> bool | None:
    """Return whether an optimizer's `weight_decay` is decoupled, or None if it is neither kind."""
    if opt._renamed.get("weight_decay") != "weight_decay":
        return None
    flags = [opt.defaults[name] for name in _DECOUPLING if name in opt.defaults]
    return all(flags) if flags else "weight_decay" in opt._rule.hyperparameters


def _inherited(opt: "Speaker", speaker: "Speaker") -> dict[str, Any]:
    """Return those of an optimizer's defaults that mean the same under a speaker's rule."""
    shared = {name for name in speaker._ours() if speaker.defaults[name] == OURS[name]}
    shared &= set(opt._ours())
    shared -= {"optim_bits"} if hasattr(speaker, "_bits") else set()
    shared |= {"lr", "maximize", "capturable"}
    if _decouples(opt) is not None and _decouples(opt) == _decouples(speaker):
        shared.add("weight_decay")
    taken = {name: opt.defaults[name] for name in shared if name in opt.defaults}
    if isinstance(bits := taken.get("optim_bits"), Mapping):  # another rule takes what it knows
        known = {*speaker._dialect.names, *speaker._dialect.names.values()}
        taken["optim_bits"] = {name: bits[name] for name in bits if name in known} or 32
    return taken


def speaker_for(opt: "Speaker", group: Any) -> "Speaker | None":
    """Return a new speaker for a group, or None if it has no rule of its own."""
    if not isinstance(group, dict) or "rule" in opt._renamed:
        return None
    if (kind := _class_of(group.get("rule"))) is None:
        return None
    taken = kind._argument_names() - _NO_ARGUMENTS - set(kind._ours())
    arguments = {name: group[name] for name in taken if name in group}
    speaker = kind([{"params": []}], **arguments)
    others = {*_MISTAKABLE, *opt._renamed, *kind._rule.hyperparameters} - taken
    for name in sorted(others.intersection(group).difference(speaker.defaults)):
        if name not in opt.defaults or group[name] is not opt.defaults[name]:
            raise ValueError(
                f"a group's rule {kind.__name__} takes no {name!r}; "
                f"its options are {['lr', *speaker._renamed]}"
            )
    speaker.defaults |= {k: v for k, v in _inherited(opt, speaker).items() if k not in arguments}
    return speaker


def filled(speaker: "Speaker", group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a new group's checked options, with its speaker's defaults for the rest."""
    read = speaker._argument_names().intersection(speaker._renamed)  # the defaults have them now
    own = {k: v for k, v in group.items() if k not in {"rule", "param_names", *read}}
    speaker.add_param_group(own | {"params": []})
    own = speaker.param_groups.pop()
    del own["params"]
    # Pickle cannot find a class that `from_rule` made, but can find its rule.
    is_adapted = import_module("dualopt.torch.own_rules").is_adapted(group["rule"])
    return own | {"rule": speaker._rule if is_adapted else group["rule"]}


def speaker_of(opt: "Speaker", group: Mapping[str, Any]) -> "Speaker":
    """Return the speaker of a live group. A wrapper's load may have put a name in its "rule"."""
    rule = group["rule"]
    alike = [
        own
        for own in opt._group_rules
        if rule is own.rule
        or rule is type(own.speaker)
        or (isinstance(rule, str) and rule == own.rule.__name__)
    ]
    if alike:
        return next((own for own in alike if own.parameters is group["params"]), alike[0]).speaker
    if isinstance(rule, type) and "rule" not in opt._renamed:
        raise ValueError("a group's 'rule' is fixed by the constructor or by add_param_group")
    return opt


def for_engine(speaker: "Speaker") -> dict[str, Any]:
    """Return the keys that give an engine's group a speaker's rule, with all its defaults."""
    engine = speaker._new_engine(Placement())
    defaults = engine.groups.defaults
    rule = GroupRule(speaker._rule, engine.definition, defaults)
    return {"rule": rule} | {name: value for name, value in defaults.items() if name != "grad_clip"}


def check_saved(opt: "Speaker", speaker: "Speaker", saved: Mapping[str, Any]) -> bool:
    """Raise unless a saved group had a speaker's rule. Return whether its "rule" names one."""
    name, own = saved.get("rule"), type(speaker).__name__
    if speaker is opt and ("rule" in opt._renamed or not _is_class_name(name)):
        return False
    if _stem(str(name or type(opt).__name__)) != _stem(own):
        raise ValueError(
            f"a group has the rule {own}, but was saved under {name or 'that of its optimizer'}"
        )
    return True
