"""Adamax."""

from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.optimizer.algorithms.adam import BETAS_AND_EPSILON
from dualopt.optimizer.base import Clip, Decay, Optimizer, Parameters
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.lr.source import Rate
from dualopt.optimizer.rules import Fields, Updated, Value, maximum


@checked
class Adamax(Optimizer):
    """Adam under the maximum norm: `p -= lr * (m / c1) / u`.

    Here `u = max(beta2 * u + epsilon, abs(g))`, and `m` and `c1` are as in `Adam`.

    >>> w = dualopt.Parameter([1.0])
    >>> _ = optimizer.Adamax(0.25, parameters=[w]).minimize(w * w)
    >>> round(w.item(), 4)
    0.75
    """

    hyperparameters = BETAS_AND_EPSILON
    accumulators = {
        "moment": Accumulator(min_bits=8),
        "inf_norm": Accumulator(nonnegative=True, min_bits=8),
    }

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.999,
        epsilon: float | Tensor = 1e-8,
        parameters: Parameters = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        options |= {"beta1": beta1, "beta2": beta2, "epsilon": epsilon}
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, **options)

    def _inf_norm(self, decayed: Value, g: Value, epsilon: Value) -> Value:
        return maximum(decayed + epsilon, abs(g))

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        m = hyper.beta1 * state.moment + (1 - hyper.beta1) * g
        u = self._inf_norm(hyper.beta2 * state.inf_norm, g, hyper.epsilon)
        return p - hyper.lr / (1 - hyper.beta1**hyper.step) * m / u, {"moment": m, "inf_norm": u}


class TorchAdamax(Adamax):
    """PyTorch's form: `u = max(beta2 * u, abs(g) + epsilon)`."""

    def _inf_norm(self, decayed: Value, g: Value, epsilon: Value) -> Value:
        return maximum(decayed, abs(g) + epsilon)
