"""Stochastic gradient descent, plain and with momentum."""

from typing import Any

from dualopt.optimizer.declarations import Accumulator, Choice, Number
from dualopt.optimizer.engine import Rate
from dualopt.optimizer.optimizer import Clip, Decay, Optimizer, Parameters
from dualopt.optimizer.rules import Fields, Updated, Value


class SGD(Optimizer):
    """Gradient descent: `p -= lr * g`. `Optimizer` describes the arguments.

    >>> w = dualopt.Parameter([1.0])
    >>> _ = optimizer.SGD(0.25, [w]).minimize(w * w)
    >>> w.item()
    0.5
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        parameters: Parameters = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        multi_precision: bool = False,
        name: str | None = None,
        **options: Any,
    ) -> None:
        options |= {"multi_precision": multi_precision}
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, **options)

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        return p - hyper.lr * g, {}


class Momentum(Optimizer):
    """Descent with a velocity: `u = momentum * u + g`, then `p -= lr * u`.

    Args:
        use_nesterov: Whether to step by `lr * (g + momentum * u)` instead.
        rescale_grad: Multiplies `g`, as it is after clipping and decay.
        use_multi_tensor: Either value gives one launch for all tensors.

    >>> w = dualopt.Parameter([1.0])
    >>> _ = optimizer.Momentum(0.25, 0.5, [w], use_nesterov=True).minimize(w * w)
    >>> w.item()
    0.25
    """

    hyperparameters = {
        "momentum": Number(at_least=0),
        "use_nesterov": Choice(False),
        "rescale_grad": Number(),
    }
    accumulators = {"velocity": Accumulator()}

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        momentum: float = 0.9,
        parameters: Parameters = None,
        use_nesterov: bool = False,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        multi_precision: bool = False,
        rescale_grad: float = 1.0,
        use_multi_tensor: bool = False,
        name: str | None = None,
        **options: Any,
    ) -> None:
        options |= {"momentum": momentum, "use_nesterov": use_nesterov}
        options |= {"rescale_grad": rescale_grad, "multi_precision": multi_precision}
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, **options)

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        g = g * hyper.rescale_grad
        velocity = hyper.momentum * state.velocity + g
        direction = g + hyper.momentum * velocity if hyper.use_nesterov else velocity
        return p - hyper.lr * direction, {"velocity": velocity}
