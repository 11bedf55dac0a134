"""Stochastic gradient descent, plain and with momentum."""

from typing import Any

from dualopt.eager.arguments import checked
from dualopt.optimizer.base import Clip, Decay, Optimizer, Parameters
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.lr.source import Rate
from dualopt.optimizer.rules import Fields, Updated, Value, where
from dualopt.options import Choice, Number


@checked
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


def _along_velocity(
    p: Value, g: Value, push: Value, state: Fields, hyper: Fields, nesterov: bool
) -> Updated:
    velocity = hyper.momentum * state.velocity + push
    direction = g + hyper.momentum * velocity if nesterov else velocity
    return p - hyper.lr * direction, {"velocity": velocity}


@checked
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
        return _along_velocity(p, g, g, state, hyper, hyper.use_nesterov)


@checked
class MomentumSGD(Optimizer):
    """TVM's momentum: `u = momentum * u + (1 - dampening) * g`, then `p -= lr * u`.

    Args:
        weight_decay: Adds `weight_decay * p` to `g` first.
        nesterov: Whether to step by `lr * (g + momentum * u)` instead.
        options: `parameters`, `grad_clip` and the rest of what `Optimizer` takes.

    >>> w = dualopt.Parameter([1.0])
    >>> _ = optimizer.MomentumSGD(0.25, 0.9, dampening=0.5, parameters=[w]).minimize(w * w)
    >>> round(w.item(), 4)
    0.75
    """

    hyperparameters = {
        "momentum": Number(at_least=0),
        "dampening": Number(at_least=0, at_most=1),
        "nesterov": Choice(False),
    }
    accumulators = {"velocity": Accumulator()}

    def __init__(
        self,
        lr: Rate,
        momentum: float,
        dampening: float = 0,
        weight_decay: Decay = 0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        options |= {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(lr, weight_decay=weight_decay, **options)

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        return _along_velocity(p, g, (1 - hyper.dampening) * g, state, hyper, hyper.nesterov)


class TorchSGD(Optimizer):
    """PyTorch's form of `MomentumSGD`, whose first step is not dampened."""

    hyperparameters = {
        "momentum": Number(0.0, at_least=0, optional=True),
        "dampening": Number(0.0),
        "nesterov": Choice(False),
    }
    accumulators = MomentumSGD.accumulators

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        if hyper.momentum is None:
            return p - hyper.lr * g, {}
        push = where(hyper.step == 1, 1.0, 1 - hyper.dampening) * g
        return _along_velocity(p, g, push, state, hyper, hyper.nesterov)
