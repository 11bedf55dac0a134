"""A user's own rule as a torch optimizer."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from dualopt import optimizer
from dualopt.optimizer.base import custody_of
from dualopt.optimizer.declarations import SHARED_OPTIONS
from dualopt.optimizer.definition import Definition
from dualopt.optimizer.lr.source import RateSource
from dualopt.options import refuse
from dualopt.torch.adapter import Optimizer
from dualopt.torch.options import OURS, items

_CLASSES: dict[type[optimizer.Optimizer], type[Optimizer]] = {}


def from_rule(rule: type[optimizer.Optimizer]) -> type[Optimizer]:
    """Return the torch optimizer class of a `dualopt.optimizer.Optimizer` subclass.

    It takes `(params, lr=1e-3, **options)`. The options are the rule's own keyword arguments and
    those of `dualopt.torch.Optimizer`. A group may set the rule's hyperparameters, and has "betas"
    too if they include `beta1`. The rule's own methods and attributes are the class's. In them,
    `self.param_groups` and `super().step()` are torch's.
    """
    if not (isinstance(rule, type) and issubclass(rule, optimizer.Optimizer)):
        raise TypeError(f"from_rule takes a subclass of dualopt.optimizer.Optimizer, got {rule!r}")
    if rule not in _CLASSES:
        _CLASSES[rule] = _adapted(rule)
    return _CLASSES[rule]


def _blank(rule: type[optimizer.Optimizer]) -> Optimizer:
    """Return an instance for pickle to fill, which cannot find the class by its name."""
    return object.__new__(from_rule(rule))


class _UnderTorch(optimizer.Optimizer):
    """What a user's methods find beneath their class, in the place of our own optimizer."""

    _adapter: Callable[[], Any] | None = None

    @property
    def param_groups(self) -> Any:
        return super().param_groups if self._adapter is None else self._adapter().param_groups

    def step(self) -> None:
        assert self._adapter is not None
        Optimizer._update(self._adapter())


_BASES_OWN = {*vars(optimizer.Optimizer(1.0)), "_adapter"}
_TORCHS_OWN = {"defaults", "state", "grad_scale", "found_inf", *dir(Optimizer)}


def _adapted(rule: type[optimizer.Optimizer]) -> type[Optimizer]:
    names = list(dict.fromkeys([*rule.hyperparameters, "weight_decay"]))
    betas = [name for name in ("beta1", "beta2") if name in names]
    betas = betas if "beta1" in betas and "betas" not in names else []
    bases = (_UnderTorch,) if rule is optimizer.Optimizer else (rule, _UnderTorch)
    beneath: Any = type(rule.__name__, bases, {})

    class Adapted(Optimizer):
        _rule = rule
        _renamed = {name: name for name in names}
        _derived = ("betas",) if betas else ()

        def __init__(self, params: Any, lr: Any = 1e-3, **options: Any) -> None:
            refuse("grad_clip", options.get("grad_clip"), "use max_grad_norm")
            refuse(
                "accumulate_steps",
                "accumulate_steps" in options,
                "torch adds gradients up in p.grad",
            )
            own = (k for k in (*OURS, "maximize") if k in options and k not in rule.hyperparameters)
            ours = {k: options.pop(k) for k in list(own)}
            self._arguments = options
            self._make_methods({})
            found = custody_of(self._methods).engine.groups.defaults
            defaults = {name: found[name] for name in names}
            ours = {k: found[k] for k in SHARED_OPTIONS if k not in rule.hyperparameters} | ours
            defaults |= {"lr": lr, "maximize": ours.pop("maximize", False)}
            if "weight_decay" not in rule.hyperparameters:  # a number keeps state dicts plain
                defaults["weight_decay"] = options.get(
                    "weight_decay", found["weight_decay"] and found["weight_decay"].coeff
                )
            if betas:  # which `OneCycleLR` and `CyclicLR` look for
                defaults["betas"] = tuple(defaults[name] for name in betas)
            super().__init__(params, defaults, ours)

        def _make_methods(self, attributes: Mapping[str, Any]) -> None:
            # Only the user's constructor knows what the rule's methods read from their instance.
            self._methods = beneath(1.0, **self._arguments)
            vars(self._methods).update(attributes, _adapter=weakref.ref(self))
            self._last_betas: dict[int, list[Any]] = {}

        def _definition(self) -> tuple[Definition, dict[str, Any], RateSource]:
            own = custody_of(self._methods).engine
            definition = replace(own.definition, methods=self._methods)
            return definition, dict(own.groups.defaults), own.rate

        def add_param_group(self, param_group: dict[str, Any]) -> None:
            if betas and isinstance(param_group, dict):
                if "betas" in param_group:
                    param_group.update(
                        zip(betas, items("betas", param_group["betas"], len(betas)), strict=True)
                    )
                param_group["betas"] = tuple(self._value(param_group, name) for name in betas)
            super().add_param_group(param_group)
            self._match_betas()

        def _match_betas(self) -> None:
            """Make each group's "betas" and its `beta1` and `beta2` agree on the later change."""
            for number, group in enumerate(self.param_groups if betas else ()):
                single = [self._value(group, name) for name in betas]
                pair = items("betas", group.get("betas", single), len(betas))
                last = self._last_betas.get(number, pair)
                now = [a if b is was else b for a, b, was in zip(single, pair, last, strict=True)]
                group.update(zip(betas, now, strict=True), betas=tuple(now))
                self._last_betas[number] = now

        def _update(self) -> None:
            self._match_betas()
            self._methods.step()

        def state_dict(self) -> dict[str, Any]:
            self._match_betas()
            return super().state_dict()

        def _is_step_plain(self) -> bool:
            return beneath.step is _UnderTorch.step and super()._is_step_plain()

        def _is_the_rules(self, name: str) -> bool:
            is_the_bases = hasattr(_UnderTorch, name) or name in _BASES_OWN
            return not is_the_bases and "_methods" in vars(self) and hasattr(self._methods, name)

        def __getattr__(self, name: str) -> Any:
            if not self._is_the_rules(name):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return getattr(self._methods, name)

        def __setattr__(self, name: str, value: Any) -> None:
            if name in vars(self) or name in _TORCHS_OWN or not self._is_the_rules(name):
                super().__setattr__(name, value)
            else:
                setattr(self._methods, name, value)

        def __getstate__(self) -> dict[str, Any]:
            self._match_betas()
            own = {k: v for k, v in vars(self._methods).items() if k not in _BASES_OWN}
            return {**super().__getstate__(), "_arguments": self._arguments, "_attributes": own}

        def __setstate__(self, state: dict[str, Any]) -> None:
            super().__setstate__(state)
            if "_arguments" in state:  # `load_state_dict` calls this too, without them
                self._make_methods(vars(self).pop("_attributes", {}))
            self._last_betas = {}
            self._match_betas()

        def __reduce__(self) -> str | tuple[Any, ...]:
            if type(self) is Adapted:
                return _blank, (rule,), self.__getstate__()
            return object.__new__, (type(self),), self.__getstate__()

    Adapted.__name__ = Adapted.__qualname__ = rule.__name__
    Adapted.__doc__ = rule.__doc__
    return Adapted
