"""NAdam."""

from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.optimizer.algorithms.adam import BETAS_AND_EPSILON, MOMENTS, corrected_root, moments
from dualopt.optimizer.base import Clip, Decay, Optimizer, Parameters
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.lr.source import Rate
from dualopt.optimizer.rules import Fields, Updated, Value
from dualopt.options import Number


@checked
class NAdam(Optimizer):
    """Adam with Nesterov's look ahead: `p -= lr * n / (sqrt(v / c2) + epsilon)`.

    Here `n = mu(t + 1) * m / (1 - P * mu(t + 1)) + (1 - mu(t)) * g / (1 - P)`, with
    `mu(t) = beta1 * (1 - 0.96 ** (t * momentum_decay) / 2)`, and `P` the product of `mu` so far.

    >>> w = dualopt.Parameter([1.0])
    >>> _ = optimizer.NAdam(0.25, 0.0, parameters=[w]).minimize(w * w)
    >>> round(w.item(), 4)
    0.75
    """

    hyperparameters = {**BETAS_AND_EPSILON, "momentum_decay": Number(at_least=0)}
    accumulators = {**MOMENTS, "mu_product": Accumulator(initial=1.0, scalar=True)}

    def __init__(
        self,
        learning_rate: Rate = 0.002,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.999,
        epsilon: float | Tensor = 1e-8,
        momentum_decay: float = 0.004,
        parameters: Parameters = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        options |= {"beta1": beta1, "beta2": beta2, "epsilon": epsilon}
        options |= {"momentum_decay": momentum_decay}
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, **options)

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        steps = (hyper.step, hyper.step + 1)
        mu, mu_next = (hyper.beta1 * (1 - 0.96 ** (t * hyper.momentum_decay) / 2) for t in steps)
        new = {**moments(g, state, hyper), "mu_product": state.mu_product * mu}
        ahead = mu_next / (1 - new["mu_product"] * mu_next) * new["moment1"]
        direction = ahead + (1 - mu) / (1 - new["mu_product"]) * g
        return p - hyper.lr * direction / corrected_root(new["moment2"], hyper), new
