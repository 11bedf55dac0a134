"""Decoupled decay for any rule, as PyTorch offers it beside the decay that joins the gradient."""

from typing import Any

from dualopt.optimizer.base import Optimizer
from dualopt.optimizer.rules import Fields, Updated, Value
from dualopt.options import Number


def with_decoupled_decay(kind: type[Optimizer]) -> type[Optimizer]:
    """Return the variant of an optimizer that first does `p *= 1 - lr * decoupled_decay`."""

    def rule(self: Any, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        if hyper.decoupled_decay is not None:
            p = p * (1 - hyper.lr * hyper.decoupled_decay)
        return kind.rule(self, p, g, state, hyper)

    declared = {**kind.hyperparameters, "decoupled_decay": Number(0.0, at_least=0, optional=True)}
    return type(kind.__name__, (kind,), {"hyperparameters": declared, "rule": rule})
