"""Lion."""

from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.optimizer.base import Clip, Optimizer, Parameters
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.lr.source import Rate
from dualopt.optimizer.rules import Fields, Updated, Value, sign
from dualopt.options import Number


@checked
class Lion(Optimizer):
    """Steps of one size: `p = p * (1 - lr * weight_decay) - lr * sign(c)`.

    Here `c = beta1 * m + (1 - beta1) * g`, after which `m = beta2 * m + (1 - beta2) * g`.

    >>> w = dualopt.Parameter([1.0])
    >>> _ = optimizer.Lion(0.25, parameters=[w]).minimize(w * w)
    >>> round(w.item(), 4)
    0.75
    """

    hyperparameters = {
        "beta1": Number(at_least=0, at_most=1),
        "beta2": Number(at_least=0, at_most=1),
        "weight_decay": Number(0.0, at_least=0),
    }
    accumulators = {"moment": Accumulator(min_bits=8, keeps_sign=True)}

    def __init__(
        self,
        learning_rate: Rate = 1e-4,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.99,
        parameters: Parameters = None,
        weight_decay: float | Tensor = 0.0,
        grad_clip: Clip = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        options |= {"beta1": beta1, "beta2": beta2}
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, **options)

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        direction = sign(hyper.beta1 * state.moment + (1 - hyper.beta1) * g)
        m = hyper.beta2 * state.moment + (1 - hyper.beta2) * g
        return p * (1 - hyper.lr * hyper.weight_decay) - hyper.lr * direction, {"moment": m}
