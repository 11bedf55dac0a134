"""A user's own rule as a torch optimizer."""

from dataclasses import replace
from typing import Any

import torch

from dualopt import optimizer
from dualopt.optimizer.base import custody_of
from dualopt.optimizer.declarations import SHARED_OPTIONS
from dualopt.optimizer.step.engine import Engine
from dualopt.options import refuse
from dualopt.torch.adapter import Optimizer

_CLASSES: dict[type[optimizer.Optimizer], type[Optimizer]] = {}


def from_rule(rule: type[optimizer.Optimizer]) -> type[Optimizer]:
    """Return the torch optimizer class of a `dualopt.optimizer.Optimizer` subclass.

    It takes `(params, lr=1e-3, **options)`. The options are the rule's own keyword arguments and
    those of `dualopt.torch.Optimizer`. A group may set the rule's hyperparameters.
    """
    if not (isinstance(rule, type) and issubclass(rule, optimizer.Optimizer)):
        raise TypeError(f"from_rule takes a subclass of dualopt.optimizer.Optimizer, got {rule!r}")
    if rule not in _CLASSES:
        _CLASSES[rule] = _adapted(rule)
    return _CLASSES[rule]


def _blank(rule: type[optimizer.Optimizer]) -> Optimizer:
    """Return an instance for pickle to fill, which cannot find the class by its name."""
    return object.__new__(from_rule(rule))


def _adapted(rule: type[optimizer.Optimizer]) -> type[Optimizer]:
    names = list(dict.fromkeys([*rule.hyperparameters, "weight_decay"]))

    class Adapted(Optimizer):
        _renamed = {name: name for name in names}

        def __init__(self, params: Any, lr: Any = 1e-3, **options: Any) -> None:
            refuse("grad_clip", options.get("grad_clip"), "use max_grad_norm")
            refuse(
                "accumulate_steps",
                "accumulate_steps" in options,
                "torch adds gradients up in p.grad",
            )
            ours = {k: options.pop(k) for k in (*SHARED_OPTIONS, "max_grad_norm") if k in options}
            self._arguments = options
            found = self._new_engine({}).groups.defaults
            defaults = {name: found[name] for name in names} | {
                "lr": lr,
                "maximize": ours.pop("maximize", False),
            }
            if "weight_decay" not in rule.hyperparameters:  # a number keeps state dicts plain
                defaults["weight_decay"] = options.get(
                    "weight_decay", found["weight_decay"] and found["weight_decay"].coeff
                )
            super().__init__(params, defaults, ours)

        def _new_engine(self, options: dict[str, Any]) -> Engine:
            # Only the user's constructor knows what the rule's methods read from their instance.
            methods = rule(1.0, **self._arguments, **options)
            own = custody_of(methods).engine
            definition = replace(own.definition, methods=methods)
            return Engine(definition, own.groups, own.rate, torch.initial_seed())

        def __getstate__(self) -> dict[str, Any]:
            return {**super().__getstate__(), "_arguments": self._arguments}

        def __reduce__(self) -> str | tuple[Any, ...]:
            if type(self) is Adapted:
                return _blank, (rule,), self.__getstate__()
            return object.__new__, (type(self),), self.__getstate__()

    Adapted.__name__ = Adapted.__qualname__ = rule.__name__
    Adapted.__doc__ = rule.__doc__
    return Adapted
