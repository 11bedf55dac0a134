"""Parameter groups: which parameters an optimizer has, under which keys, with which options."""

import numbers
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

from dualopt.eager.capturing import refuse_in_capture
from dualopt.eager.tensor import Revision, Tensor
from dualopt.graph.variable import Variable
from dualopt.kernels.dtypes import FLOATS
from dualopt.kernels.locks import cached_property
from dualopt.nn.clip import GradientClip
from dualopt.optimizer.declarations import SHARED_OPTIONS, YIELDING_OPTIONS, Declared
from dualopt.optimizer.definition import Definition
from dualopt.optimizer.state.widths import check_names
from dualopt.options import RATE, Choice, Number
from dualopt.regularizer import L2Decay, Regularizer


def as_regularizer(value: Any, what: str = "weight_decay") -> Regularizer | None:
    """Return a decay that the user gave as a number, a regularizer or None."""
    if value is None or isinstance(value, Regularizer):
        return value
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return L2Decay(float(value))
    raise TypeError(f"{what} must be a number, an L1Decay, an L2Decay or None, got {value!r}")


def checked_option(declared: Declared, name: str, value: Any) -> Any:
    """Return the value of an option of an optimizer or a group, if it is valid."""
    if name in declared:
        return declared[name].checked(name, value)
    if name == "learning_rate":
        return RATE.checked("a group's learning_rate, which multiplies the optimizer's,", value)
    if name == "weight_decay":
        return as_regularizer(value)
    if name == "grad_clip":
        if value is None or isinstance(value, GradientClip):
            return value
        raise TypeError(
            f"grad_clip must be a clip, such as nn.ClipGradByGlobalNorm(1.0), got {value!r}"
        )
    known = sorted({"params", "rule", "learning_rate", "weight_decay", "grad_clip", *declared})
    hint = " A group's 'learning_rate' multiplies the optimizer's." if name == "lr" else ""
    raise ValueError(f"unknown group key {name!r}; the keys are {known}.{hint}")


def _check_storage(options: Mapping[str, Any], hyperparameters: Declared) -> None:
    bits = options["optim_bits"]
    if not options["block_wise"] and {4, 8} & {*(bits.values() if type(bits) is dict else [bits])}:
        raise ValueError(
            "block_wise=False is not supported with 8 bits or 4: under one scale for a tensor, "
            "a single large value costs all the others their precision"
        )
    masters = ["multi_precision", *({"master_bits"} - {*hyperparameters})]
    if options["stochastic_rounding"] and (given := [name for name in masters if options[name]]):
        raise ValueError(
            "stochastic_rounding trains without master weights, so it cannot be combined with "
            f"{given[0]}. Choose one."
        )


def is_zero(value: float | Tensor) -> bool:
    """Return whether an optional number is off. A tensor never is, since its value may change."""
    return not isinstance(value, Tensor) and value == 0


def _with_shared(hyperparameters: Declared) -> Declared:
    yielding = {k: kind for k, kind in YIELDING_OPTIONS.items() if k not in hyperparameters}
    return {**hyperparameters, **SHARED_OPTIONS, **yielding}


class GroupRule(NamedTuple):
    """Another rule than the optimizer's, for one group."""

    kind: type
    definition: Definition
    defaults: Mapping[str, Any]
    """Its options, as its class's constructor left them."""


def _own_rule(given: Mapping[str, Any]) -> tuple[GroupRule, dict[str, Any]]:
    """Return a group's rule, and its other options under that rule's names."""
    kind, own = given["rule"], {name: v for name, v in given.items() if name != "rule"}
    if isinstance(kind, GroupRule):
        return kind, own
    if not (isinstance(kind, type) and hasattr(kind, "_for_group")):
        raise TypeError(f"a group's 'rule' must be an optimizer's class, as AdamW, got {kind!r}")
    for name in {"parameters", "accumulate_steps", "name", "lr"} & set(own):
        checked_option({}, name, None)  # the constructor would take it, to no effect
    mine = {name: own.pop(name) for name in ("learning_rate", "grad_clip") if name in own}
    rule: GroupRule = kind._for_group(own)
    presets = {
        name: value
        for name, shared in {**SHARED_OPTIONS, **YIELDING_OPTIONS}.items()
        if (value := rule.defaults[name]) != shared.default
    }
    return rule, presets | {k: rule.defaults[k] for k in own if k in rule.defaults} | mine


class ParamGroup(MutableMapping[str, Any]):
    """A group's parameters and options. Setting a number, decay or clip acts from the next step."""

    def __init__(self, owner: "Groups", parameters: list[Tensor], own: Mapping[str, Any]) -> None:
        self._owner = owner
        self._parameters = tuple(parameters)
        self.rule: GroupRule | None = None
        self.hyperparameters, self.declared = owner.hyperparameters, owner.declared
        self._rules_own: Mapping[str, Any] = {}
        if "rule" in own and "rule" not in owner.declared:
            self.rule, own = _own_rule(own)
            self._follow(self.rule)
        self._own = {name: checked_option(self.declared, name, v) for name, v in own.items()}
        _check_storage(self, self.hyperparameters)
        if self.rule is None or "optim_bits" in self._own:  # another rule takes what it knows
            check_names(self.definition, self)
        optional = (
            n for n, kind in self.declared.items() if isinstance(kind, Number) and kind.optional
        )
        self.unused = {name for name in optional if is_zero(self[name])}
        """The optional numbers that have always been 0."""

    def _follow(self, rule: GroupRule) -> None:
        """Take from the optimizer only those options that mean the same under both rules."""
        own, theirs = rule.definition.hyperparameters, self._owner.hyperparameters
        self.hyperparameters, self.declared = own, _with_shared(own)
        self.declared = {**self.declared, **{k: theirs[k] for k in {"learning_rate"} & {*theirs}}}
        same = {"learning_rate", "grad_clip", *SHARED_OPTIONS, *YIELDING_OPTIONS} - {*own, *theirs}
        if ("weight_decay" in own) == ("weight_decay" in theirs):
            same.add("weight_decay")
        self._rules_own = {"rule": rule.kind} | {
            name: value for name, value in rule.defaults.items() if name not in same
        }

    def _names(self) -> list[str]:
        shared = "learning_rate", "weight_decay", "grad_clip"
        return [*dict.fromkeys(["params", *shared, *self.declared, *self._rules_own])]

    def __getitem__(self, name: str) -> Any:
        if name == "params":
            return self._parameters
        if name in self._own:
            return self._own[name]
        if self.rule is not None and name not in self._names():
            raise KeyError(name)
        return self._rules_own[name] if name in self._rules_own else self._owner.defaults[name]

    def shared(self, name: str) -> Any:
        """Return one of `YIELDING_OPTIONS`, which is off if the rule has taken its name."""
        return YIELDING_OPTIONS[name].default if name in self.hyperparameters else self[name]

    def uses(self, name: str) -> bool:
        """Return whether an optional number among `YIELDING_OPTIONS` has ever been on."""
        return name not in self.hyperparameters and name not in self.unused

    @property
    def definition(self) -> Definition:
        """The group's own rule, or else the optimizer's."""
        return self._owner.definition if self.rule is None else self.rule.definition

    def __setitem__(self, name: str, value: Any) -> None:
        refuse_in_capture(f"setting a group's {name!r}", "Set it outside, or make it a tensor.")
        is_fixed = name in ("params", "rule") and name not in self.declared
        if is_fixed or isinstance(self.declared.get(name), Choice):
            raise ValueError(f"a group's {name!r} is fixed when the group is added")
        checked = checked_option(self.declared, name, value)
        regrouped = name == "grad_clip" and not self.has_own_clip
        retyped = name in ("grad_clip", "weight_decay") and type(checked) is not type(self[name])
        now_used = name in self.unused and not is_zero(checked)
        if now_used:
            self.unused.remove(name)
        self._own[name] = checked
        self._owner.note_change(of_signatures=regrouped or retyped or now_used)

    def __delitem__(self, name: str) -> None:
        raise TypeError("a group's options can be set, but not removed")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __len__(self) -> int:
        return len(self._names())

    def __repr__(self) -> str:
        return repr({**self, "params": f"<{len(self._parameters)} parameters>"})

    @property
    def own_options(self) -> dict[str, Any]:
        """The options that the group does not take from the optimizer."""
        return dict(self._own) if self.rule is None else {"rule": self.rule, **self._own}

    @property
    def has_own_clip(self) -> bool:
        """Whether the group is outside the optimizer's global norm."""
        return "grad_clip" in self._own


class Member(NamedTuple):
    """One of an optimizer's parameters."""

    parameter: Tensor
    key: str
    """Its name in a state dict: the name that the user gave, or else its position."""
    group: int
    position: int
    """Its place among all the optimizer's parameters."""


_PYTORCH_OPTIONS = {
    "lr": ("learning_rate", "learning_rate=, and the parameters as parameters="),
    "params": ("learning_rate", "parameters="),
    "betas": ("beta2", "beta1= and beta2="),
    "eps": ("epsilon", "epsilon="),
    "max_grad_norm": ("grad_clip", "grad_clip=nn.ClipGradByGlobalNorm(...)"),
}
"""For each, an option that the optimizer must have for the advice to hold, and the advice."""


def _listed(given: Any, what: str) -> list[Any]:
    if isinstance(given, Tensor | Mapping | set | frozenset | str) or not isinstance(
        given, Iterable
    ):
        raise TypeError(
            f"{what} must be a list of parameters, of (name, parameter) pairs or of groups, "
            f"got {type(given).__name__}"
        )
    return list(given)


def listed_groups(parameters: Any) -> list[Any]:
    """Return what the user passed as `parameters`, as a list of groups."""
    if not (items := _listed(parameters, "parameters")):
        raise ValueError(
            "parameters is empty. If it is a generator, it may be exhausted. If the model keeps "
            "its layers in a Python list, put them in an nn.LayerList."
        )
    return items if isinstance(items[0], Mapping) else [{"params": items}]


def _named(item: Any) -> tuple[str | None, Tensor]:
    is_pair = isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)
    name, tensor = item if is_pair else (getattr(item, "_given_name", None), item)
    if not isinstance(tensor, Tensor) or isinstance(tensor, Variable):
        if any(kind.__module__ == "torch" for kind in type(tensor).__mro__):
            raise TypeError(
                "dualopt.optimizer updates dualopt's parameters, got PyTorch's. For a PyTorch "
                "model, import the optimizer from dualopt.torch."
            )
        raise TypeError(f"an optimizer updates parameters, got {type(tensor).__name__}")
    if tensor.dtype not in FLOATS:
        raise TypeError(f"an optimizer updates floats, got a {tensor.dtype.name} tensor")
    if not tensor.is_leaf:
        raise ValueError(
            "an optimizer cannot update a non-leaf tensor, one that was computed from others. "
            "Wrap it in dualopt.Parameter, or pass the tensors that it came from."
        )
    return name, tensor


def _unknown_option(name: str, known: list[str]) -> TypeError:
    ours, advice = _PYTORCH_OPTIONS.get(name, ("", ""))
    if ours not in known:
        return TypeError(f"unknown option {name!r}; the options are {known}")
    return TypeError(
        f"unknown option {name!r}: pass {advice}. For a PyTorch model, use dualopt.torch, whose "
        "optimizers take PyTorch's arguments."
    )


class Groups:
    """An optimizer's groups, and its members in order.

    Args:
        adopts: Whether the optimizer was given no parameters, and takes those that it meets.
        rate: What a group's "learning_rate" may be, where that is no multiplier.
    """

    def __init__(
        self,
        definition: Definition,
        options: Mapping[str, Any],
        *,
        adopts: bool = False,
        rate: Number | None = None,
    ) -> None:
        self.definition, self.adopts = definition, adopts
        declared: Declared = definition.hyperparameters
        if rate is not None:
            declared = {**declared, "learning_rate": rate}
        self.hyperparameters, self.declared = declared, _with_shared(declared)
        defaults = {"learning_rate": 1.0, "weight_decay": None, "grad_clip": None}
        defaults |= {name: kind.default for name, kind in self.declared.items()}
        if unknown := sorted(set(options) - set(defaults)):
            raise _unknown_option(unknown[0], sorted(defaults))
        self.defaults = {
            name: checked_option(self.declared, name, value)
            for name, value in {**defaults, **options}.items()
        }
        _check_storage(self.defaults, self.hyperparameters)
        check_names(definition, self.defaults)
        self.groups: list[ParamGroup] = []
        self.members: dict[Tensor, Member] = {}
        self._keys: set[str] = set()
        self.changes = 0
        """Counts all changes of options."""
        self.signature_changes = 0
        """Counts those that need other kernels, not just other numbers."""
        self.layout_changes = 0
        """Counts those, and the groups that were added."""

    @cached_property
    def parameters(self) -> list[Tensor]:
        """The members' parameters. Adding a group makes a new list, so identity tells it apart."""
        return list(self.members)

    @cached_property
    def as_tuple(self) -> tuple[ParamGroup, ...]:
        """The groups, for users."""
        return tuple(self.groups)

    def note_change(self, *, of_signatures: bool) -> None:
        """Count a change of some option."""
        self.changes += 1
        self.signature_changes += of_signatures
        self.layout_changes += of_signatures

    def set_default(self, name: str, value: Any) -> None:
        """Change a flag for each group that does not set it."""
        defaults = self.defaults | {name: checked_option(self.declared, name, value)}
        _check_storage(defaults, self.hyperparameters)
        for group in self.groups:
            _check_storage({**group, name: value, **group.own_options}, group.hyperparameters)
        self.defaults = defaults
        self.note_change(of_signatures=True)

    def add_all(self, parameters: Any) -> None:
        """Add what the user passed as `parameters`: one list of parameters, or a list of groups."""
        for group in listed_groups(parameters):
            self.add(group)

    def add(self, group: Mapping[str, Any]) -> None:
        """Add a group, whole or not at all."""
        if not isinstance(group, Mapping) or "params" not in group:
            raise ValueError("a group must be a dict with its parameters under 'params'")
        given = group["params"]
        keys: set[str] = set()
        new: dict[Tensor, Member] = {}
        for name, tensor in map(
            _named, [given] if isinstance(given, Tensor) else _listed(given, "params")
        ):
            if tensor in self.members:
                raise ValueError(f"parameter {self.members[tensor].key!r} is in two groups")
            if tensor not in new:  # tied weights are listed twice, and updated once
                position = len(self.members) + len(new)
                key = str(position) if name is None else name
                if key in keys or key in self._keys:
                    raise ValueError(
                        f"two parameters have the name {key!r}, but the state dict needs unique "
                        "names. Rename one."
                    )
                keys.add(key)
                new[tensor] = Member(tensor, key, len(self.groups), position)
        own = {name: value for name, value in group.items() if name != "params"}
        self.groups.append(ParamGroup(self, list(new), own))
        self.members.update(new)
        self._keys |= keys
        for cached in ("parameters", "as_tuple"):
            vars(self).pop(cached, None)
        self.layout_changes += 1
        Revision.number += 1  # a recorded update may now write more parameters
