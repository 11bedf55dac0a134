"""A user's own rule as a torch optimizer."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from dualopt import optimizer
from dualopt.optimizer.base import custody_of
from dualopt.optimizer.declarations import SHARED_OPTIONS, YIELDING_OPTIONS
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


def is_adapted(kind: type) -> bool:
    """Return whether `from_rule` made a class."""
    return kind in _CLASSES.values()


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

    def averaged(self) -> Any:
        assert self._adapter is not None
        return Optimizer.averaged(self._adapter())

    def grad_norm(self) -> Any:
        assert self._adapter is not None
        return Optimizer.grad_norm(self._adapter())

    def reported(self) -> Any:
        assert self._adapter is not None
        return Optimizer.reported(self._adapter())


_BASES_OWN = {*vars(optimizer.Optimizer(1.0)), "_adapter"}
_TORCHS_OWN = {"defaults", "state", "grad_scale", "found_inf", *dir(Optimizer)}


def _forwarded(name: str) -> property:
    """Return what stands for a method of ours, whose name a rule may have taken for its own."""
    return property(
        lambda self: getattr(self._methods, name),
        lambda self, value: setattr(self._methods, name, value),
    )


def _adapted(rule: type[optimizer.Optimizer]) -> type[Optimizer]:
    names = list(dict.fromkeys([*rule.hyperparameters, "weight_decay"]))
    betas = [name for name in ("beta1", "beta2") if name in names]
    betas = betas if "beta1" in betas and "betas" not in names else []
    bases = (_UnderTorch,) if rule is optimizer.Optimizer else (rule, _UnderTorch)
    beneath: Any = type(rule.__name__, bases, {})
    listed = inspect.signature(rule.__init__).parameters
    takes_any = any(own.kind is own.VAR_KEYWORD for own in listed.values())
    # The constructor gets these first, since it may mean something else by them.
    offered = [name for name in YIELDING_OPTIONS if takes_any or name in listed]

    class Adapted(Optimizer):
        _rule = rule
        _renamed = {name: name for name in names}
        _derived = ("betas",) if betas else ()
        averaged: Any = _forwarded("averaged")
        grad_norm: Any = _forwarded("grad_norm")
        reported: Any = _forwarded("reported")

        def __init__(self, params: Any, lr: Any = 1e-3, **options: Any) -> None:
            refuse("grad_clip", options.get("grad_clip"), "use max_grad_norm")
            refuse(
                "accumulate_steps",
                "accumulate_steps" in options,
                "torch adds gradients up in p.grad",
            )
            own = (k for k in (*OURS, "maximize") if k not in (*rule.hyperparameters, *offered))
            ours = {k: options.pop(k) for k in own if k in options}
            self._arguments = options
            self._make_methods({})
            found = custody_of(self._methods).engine.groups.defaults
            defaults = {name: found[name] for name in names}
            shared = *SHARED_OPTIONS, *YIELDING_OPTIONS
            ours = {k: found[k] for k in shared if k not in rule.hyperparameters} | ours
            defaults |= {"lr": lr, "maximize": ours.pop("maximize", False)}
            if "weight_decay" not in rule.hyperparameters:  # a number keeps state dicts plain
                defaults["weight_decay"] = options.get(
                    "weight_decay", found["weight_decay"] and found["weight_decay"].coeff
                )
            if betas:  # which `OneCycleLR` and `CyclicLR` look for
                defaults["betas"] = tuple(defaults[name] for name in betas)
            super().__init__(params, defaults, ours)

        @classmethod
        def _argument_names(cls) -> set[str]:
            return {*listed, *(names if takes_any else ())} - {"grad_clip"}

        def _make_methods(self, attributes: Mapping[str, Any]) -> None:
            # Only the user's constructor knows what the rule's methods read from their instance.
            self._methods = beneath._without_parameters(**self._arguments)
            vars(self._methods).update(attributes, _adapter=weakref.ref(self))
            self._last_betas: dict[int, list[Any]] = {}

        def _definition(self) -> tuple[Definition, dict[str, Any], RateSource]:
            own = custody_of(self._methods).engine
            definition = replace(own.definition, methods=self._methods)
            return definition, dict(own.groups.defaults), own.rate

        def _fill(self, group: dict[str, Any]) -> None:
            if betas:
                if "betas" in group:
                    group.update(
                        zip(betas, items("betas", group["betas"], len(betas)), strict=True)
                    )
                group["betas"] = tuple(self._value(group, name) for name in betas)

        def _match(self, number: int, group: dict[str, Any]) -> None:
            """Make a group's "betas" and its `beta1` and `beta2` agree on the later change."""
            if betas:
                single = [self._value(group, name) for name in betas]
                pair = items("betas", group.get("betas", single), len(betas))
                last = self._last_betas.get(number, pair)
                now = [a if b is was else b for a, b, was in zip(single, pair, last, strict=True)]
                group.update(zip(betas, now, strict=True), betas=tuple(now))
                self._last_betas[number] = now

        def _update(self) -> None:
            if betas:
                self._settle()
            self._methods.step()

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
            own = {k: v for k, v in vars(self._methods).items() if k not in _BASES_OWN}
            return {**super().__getstate__(), "_arguments": self._arguments, "_attributes": own}

        def __setstate__(self, state: dict[str, Any]) -> None:
            super().__setstate__(state)
            if "_arguments" in state:  # `load_state_dict` calls this too, without them
                self._make_methods(vars(self).pop("_attributes", {}))
            self._last_betas = {}
            self._settle()

        def __reduce__(self) -> str | tuple[Any, ...]:
            if type(self) is Adapted:
                return _blank, (rule,), self.__getstate__()
            return object.__new__, (type(self),), self.__getstate__()

    Adapted.__name__ = Adapted.__qualname__ = rule.__name__
    Adapted.__doc__ = rule.__doc__
    return Adapted
