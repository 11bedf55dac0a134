"""RMSProp."""

from typing import Any

from dualopt.eager.arguments import checked
from dualopt.optimizer.base import Clip, Decay, Optimizer, Parameters
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.lr.source import Rate
from dualopt.optimizer.rules import Fields, Updated, Value, maximum, sqrt
from dualopt.options import Choice, Number


def variance(g: Value, state: Fields, hyper: Fields) -> tuple[Value, dict[str, Value]]:
    """Return what the gradient is divided by the root of, and the running means behind it."""
    new = {"mean_square": hyper.rho * state.mean_square + (1 - hyper.rho) * (g * g)}
    if not hyper.centered:
        return new["mean_square"], new
    new["mean"] = hyper.rho * state.mean + (1 - hyper.rho) * g
    # Rounding can leave the difference of two nearly equal means below zero.
    return maximum(new["mean_square"] - new["mean"] ** 2, 0), new


@checked
class RMSProp(Optimizer):
    """RMSProp: `u = momentum * u + lr * g / sqrt(s + epsilon)`, then `p -= u`.

    `s` is the running mean of `g * g`, at the rate `rho`. While `momentum` has always been 0, `u`
    is not stored.

    Args:
        centered: Whether to take the square of the running mean of `g` from `s`.

    >>> w = dualopt.Parameter([1.0])
    >>> _ = optimizer.RMSProp(0.25, 0.75, 0.0, parameters=[w]).minimize(w * w)
    >>> round(w.item(), 4)
    0.5
    """

    hyperparameters = {
        "rho": Number(at_least=0, at_most=1),
        "epsilon": Number(at_least=0),
        "momentum": Number(at_least=0, optional=True),
        "centered": Choice(False),
    }
    accumulators = {
        # Centering subtracts these two, and their rounding to 8 bits could leave nothing.
        "mean_square": Accumulator(nonnegative=True, exact="centered"),
        "mean": Accumulator(exact=True),
        "velocity": Accumulator(),
    }

    def __init__(
        self,
        learning_rate: Rate,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        momentum: float = 0.0,
        centered: bool = False,
        parameters: Parameters = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        options |= {"rho": rho, "epsilon": epsilon, "momentum": momentum, "centered": centered}
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, **options)

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        spread, new = variance(g, state, hyper)
        step = hyper.lr * g / sqrt(spread + hyper.epsilon)
        if hyper.momentum is not None:
            step = new["velocity"] = hyper.momentum * state.velocity + step
        return p - step, new


class TorchRMSProp(RMSProp):
    """PyTorch's form: `epsilon` is added to the root, and the velocity does not hold the rate."""

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        spread, new = variance(g, state, hyper)
        step = g / (sqrt(spread) + hyper.epsilon)
        if hyper.momentum is not None:
            step = new["velocity"] = hyper.momentum * state.velocity + step
        return p - hyper.lr * step, new
