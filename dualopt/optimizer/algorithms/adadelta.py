"""Adadelta."""

from typing import Any

from dualopt.eager.arguments import checked
from dualopt.optimizer.base import Clip, Decay, Optimizer, Parameters
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.lr.source import Rate
from dualopt.optimizer.rules import Fields, Updated, Value, sqrt
from dualopt.options import Number


@checked
class Adadelta(Optimizer):
    """Steps scaled by earlier steps: `D = g * sqrt((u + epsilon) / (s + epsilon))`, `p -= lr * D`.

    `s` and `u` are running means, at the rate `rho`, of `g * g` and of the earlier `D * D`.

    >>> w = dualopt.Parameter([1.0])
    >>> _ = optimizer.Adadelta(0.5, 1.0, 0.25, [w]).minimize(w * w)
    >>> round(w.item(), 4)
    0.5
    """

    hyperparameters = {"epsilon": Number(at_least=0), "rho": Number(at_least=0, at_most=1)}
    # Each step sets the size of the next, so noise in their ratio compounds.
    accumulators = {
        "mean_square": Accumulator(nonnegative=True, min_bits=16),
        "mean_square_step": Accumulator(nonnegative=True, min_bits=16),
    }

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        epsilon: float = 1e-6,
        rho: float = 0.95,
        parameters: Parameters = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        options |= {"epsilon": epsilon, "rho": rho}
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, **options)

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        squares = hyper.rho * state.mean_square + (1 - hyper.rho) * (g * g)
        step = g * sqrt((state.mean_square_step + hyper.epsilon) / (squares + hyper.epsilon))
        steps = hyper.rho * state.mean_square_step + (1 - hyper.rho) * (step * step)
        return p - hyper.lr * step, {"mean_square": squares, "mean_square_step": steps}
