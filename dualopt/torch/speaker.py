"""A torch optimizer's groups: their options, rules and state, under the engine's names."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from dualopt import optimizer
from dualopt.nn.clip import ClipGradByGlobalNorm
from dualopt.optimizer.declarations import SHARED_OPTIONS, YIELDING_OPTIONS
from dualopt.optimizer.definition import Definition
from dualopt.optimizer.groups import Groups
from dualopt.optimizer.lr.source import RateSource
from dualopt.optimizer.state.placement import Placement
from dualopt.optimizer.step.engine import Engine
from dualopt.options import RATE, Choice, Number, refuse
from dualopt.torch import group_rules, options, state_dicts
from dualopt.torch.bridge import Bridge, Group, Setup
from dualopt.torch.options import ANY_RATE, FOR_ALL_GROUPS, OURS
from dualopt.torch.translation import Dialect
from dualopt.torch.watching import GroupValues

_FLAGS = ("maximize", "capturable", "differentiable", "decoupled_weight_decay")
NEED_NEW_BRIDGE = ("rule", "transposed")


def _clip(max_grad_norm: Any) -> ClipGradByGlobalNorm | None:
    if max_grad_norm is None:
        return None
    limit = options.number(
        "max_grad_norm", max_grad_norm, Number(above=0, at_most=math.inf), live=False
    )
    return ClipGradByGlobalNorm(limit)


class Speaker(torch.optim.Optimizer):
    """Reads groups for one of our rules, which a subclass declares. `Optimizer` steps by that."""

    _rule: ClassVar[type[optimizer.Optimizer]]
    _renamed: ClassVar[Mapping[str, str | tuple[str, ...]]] = {}
    """Our name for each of torch's options, or our names for its items."""
    _state_names: ClassVar[Mapping[str, str]] = {}
    """Torch's name for those of our accumulators that have another."""
    _counts: ClassVar[bool] = True
    """Whether torch's class keeps a step count."""
    _fixed: ClassVar[Sequence[str]] = ()
    """Those of torch's options that the class's name settles, whatever a state dict says."""
    _derived: ClassVar[Sequence[str]] = ()
    """The keys of a group that follow from others, and are not saved."""
    _added: ClassVar[Sequence[str]] = ()
    """The options that torch's class lacks, and so its state dicts."""
    _refused: ClassVar[Mapping[str, tuple[Any, str]]] = {}
    """Torch's options of which we take only one value, with that value and the reason."""
    _may_be_none: ClassVar[Sequence[str]] = ()
    """Our names of the numbers for which torch's None is our 0."""

    _group_rules: Sequence[group_rules.Ruled] = ()
    """Class-level, since torch pickles only the defaults, the groups and the state."""

    def __init__(self, params: Any, defaults: dict[str, Any], options: Mapping[str, Any]) -> None:
        if unknown := sorted(set(options) - set(OURS)):
            raise TypeError(
                f"unknown option {unknown[0]!r}; dualopt adds {sorted(OURS)} to torch's"
            )
        self.defaults = {"maximize": False, **defaults, **self._ours(), **options}
        self._check_defaults()
        super().__init__(params, self.defaults)

    @classmethod
    def _ours(cls) -> dict[str, Any]:
        """Return our options with their defaults, but for those whose names the rule has taken."""
        return {k: v for k, v in OURS.items() if k not in cls._rule.hyperparameters}

    @classmethod
    def _argument_names(cls) -> set[str]:
        """Return the names that the constructor lists."""
        return set(inspect.signature(cls.__init__).parameters)

    def _check_defaults(self) -> None:
        options.number("lr", self.defaults["lr"], RATE)
        if not isinstance(over := self._default("sharded_over"), bool | str):
            raise TypeError(
                f"sharded_over must be True, False or a process group's group_name, got {over!r}. "
                "A group itself could not be saved in a state dict."
            )
        self._new_engine(Placement())

    def _default(self, name: str) -> Any:
        return self.defaults[name] if name in self.defaults else OURS.get(name)

    def _value(self, group: Mapping[str, Any], name: str) -> Any:
        """Return a group's option, or the optimizer's if the group came from elsewhere."""
        return self._default(name) if options.is_blank(value := group.get(name, {})) else value

    def _options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """Return a group's options under our names. Errors use torch's."""
        refuse("differentiable", group.get("differentiable"), "autograd cannot see into a kernel")
        for name, (only, reason) in self._refused.items():
            if (value := self._value(group, name)) != only:
                raise ValueError(f"{name}={value!r} is not supported: {reason}")
        own = self._rule.hyperparameters
        shared = {k: v for k, v in {**SHARED_OPTIONS, **YIELDING_OPTIONS}.items() if k not in own}
        declared = {**own, "learning_rate": ANY_RATE}

        def checked(theirs: str, ours: str, value: Any) -> Any:
            if value is None and ours in self._may_be_none:
                return 0.0
            return options.option(theirs, value, declared.get(ours))

        given = {}
        for theirs, ours in {"lr": "learning_rate", **self._renamed}.items():
            if isinstance(ours, str):
                given[ours] = checked(theirs, ours, self._value(group, theirs))
                continue
            for at, item in enumerate(options.items(theirs, self._value(group, theirs), len(ours))):
                given[ours[at]] = checked(f"{theirs}[{at}]", ours[at], item)
        if shared.pop("optim_bits", None):
            names = self._dialect.names
            given["optim_bits"] = options.widths(self._value(group, "optim_bits"), names)
        for name, kind in shared.items():
            given[name] = options.option(name, self._value(group, name), kind)
        for name in FOR_ALL_GROUPS:
            if self._value(group, name) != self._default(name):
                raise ValueError(
                    f"{name} applies to all groups: pass it to the optimizer, not to a group"
                )
        if (limit := self._value(group, "max_grad_norm")) != self._default("max_grad_norm"):
            given["grad_clip"] = _clip(limit)
        return given

    def _definition(self) -> tuple[Definition, dict[str, Any], RateSource]:
        """Return the rule, the options of all groups that the rule gives, and its rate."""
        methods = object.__new__(self._rule)  # our own rules read nothing from their instance
        return Definition.of(methods, methods, type(self).__name__), {}, RateSource(1.0)

    def _new_engine(self, placement: Placement) -> Engine:
        definition, defaults, rate = self._definition()
        defaults |= self._options(self.defaults)
        if (clip := _clip(self._default("max_grad_norm"))) is not None:
            defaults["grad_clip"] = clip
        groups = Groups(definition, defaults, rate=ANY_RATE)
        seed = options.choice("rounding_seed", self._default("rounding_seed"), Choice(0))
        return Engine(definition, groups, rate, seed % 2**64, placement)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group as torch does, if its options are valid."""
        speaker = group_rules.speaker_for(self, param_group)
        if speaker is not None:
            param_group |= group_rules.filled(speaker, param_group)
        elif isinstance(param_group, dict):
            self._fill(param_group)
            self._new_engine(Placement()).groups.add({"params": [], **self._options(param_group)})
        super().add_param_group(param_group)
        if speaker is not None:
            ruled = group_rules.Ruled(speaker, param_group["rule"], param_group["params"])
            self._group_rules = [*self._group_rules, ruled]
        (speaker or self)._match(len(self.param_groups) - 1, param_group)

    def _fill(self, group: dict[str, Any]) -> None:
        """Give a new group the keys that follow from its others."""

    def _match(self, number: int, group: dict[str, Any]) -> None:
        """Make a group's `_derived` keys and those that they follow from agree."""

    def _settle(self) -> None:
        for number, group in enumerate(self.param_groups):
            self._speaker(group)._match(number, group)

    def _speaker(self, group: Mapping[str, Any]) -> "Speaker":
        """Return the optimizer whose rule, options and names a group has."""
        return group_rules.speaker_of(self, group) if "rule" in group else self

    @property
    def _dialect(self) -> Dialect:
        names = {name: self._state_names.get(name, name) for name in self._rule.accumulators}
        return Dialect(names, self._counts)

    def _new_bridge(self, groups: Sequence[Mapping[str, Any]]) -> Bridge:
        clips = any(self._value(group, "max_grad_norm") is not None for group in groups)
        sharded_over, scaled = self._default("sharded_over"), "found_inf" in vars(self)
        may_wait = not (sharded_over or any(group.get("capturable") for group in groups))
        setup = Setup(self._new_engine, clips, sharded_over, scaled, may_wait)
        return Bridge(setup, list(map(self._translated, groups)))

    def _translated(self, group: Mapping[str, Any]) -> Group:
        speaker, names = self._speaker(group), group.get("param_names", ())
        rule = {} if speaker is self else group_rules.for_engine(speaker)
        own, transposed = speaker._options(group), bool(group.get("transposed"))
        return Group(group["params"], names, own, rule, speaker._dialect, transposed)

    def _watched(self, group: Mapping[str, Any]) -> GroupValues:
        is_coupled = self._renamed.get("weight_decay") not in self._rule.hyperparameters
        for_kernels = {"lr", "ema_decay", *self._renamed}
        for_kernels -= {"weight_decay"} if is_coupled else set()
        names = "lr", *self._renamed, *self._refused, *OURS, *_FLAGS, *NEED_NEW_BRIDGE
        return GroupValues(group, names, for_kernels)

    def _merged(
        self, own: Mapping[str, Any], saved: Mapping[str, Any], *, moved: bool
    ) -> dict[str, Any]:
        speaker = self._speaker(own)
        declared: Mapping[Any, Any] = speaker._rule.hyperparameters
        numbers = [k for k, v in speaker._renamed.items() if type(declared.get(v)) is not Choice]
        needed = [name for name in numbers if name not in speaker._added]
        kept = [*speaker._ours(), *speaker._fixed]
        if group_rules.check_saved(self, speaker, saved):
            saved = {name: value for name, value in saved.items() if name != "rule"}
        return state_dicts.merged_group(own, saved, needed, kept, moved=moved)
