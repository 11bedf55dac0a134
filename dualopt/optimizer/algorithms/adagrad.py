"""Adagrad."""

from typing import Any

from dualopt.eager.arguments import checked
from dualopt.optimizer.base import Clip, Decay, Optimizer, Parameters
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.lr.source import Rate
from dualopt.optimizer.rules import Fields, Updated, Value, sqrt
from dualopt.options import Number


@checked
class Adagrad(Optimizer):
    """A rate for each element: `s += g * g`, then `p -= lr * g / (sqrt(s) + epsilon)`.

    Args:
        initial_accumulator_value: The first value of `s`.
        lr_decay: A keyword that makes the rate `lr / (1 + (t - 1) * lr_decay)`.

    >>> w = dualopt.Parameter([1.0])
    >>> _ = optimizer.Adagrad(0.25, 0.0, [w]).minimize(w * w)
    >>> w.item()
    0.75
    """

    hyperparameters = {
        "epsilon": Number(at_least=0),
        "lr_decay": Number(0.0, at_least=0),
        "initial_accumulator_value": Number(at_least=0),
    }
    accumulators = {"sum": Accumulator(initial="initial_accumulator_value", nonnegative=True)}

    def __init__(
        self,
        learning_rate: Rate,
        epsilon: float = 1e-6,
        parameters: Parameters = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
        initial_accumulator_value: float = 0.0,
        **options: Any,
    ) -> None:
        options |= {"epsilon": epsilon, "initial_accumulator_value": initial_accumulator_value}
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, **options)

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        total = state.sum + g * g
        rate = hyper.lr / (1 + (hyper.step - 1) * hyper.lr_decay)
        return p - rate * g / (sqrt(total) + hyper.epsilon), {"sum": total}
