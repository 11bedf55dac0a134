"""RAdam."""

from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.optimizer.algorithms.adam import BETAS_AND_EPSILON, MOMENTS, moments
from dualopt.optimizer.base import Clip, Decay, Optimizer, Parameters
from dualopt.optimizer.lr.source import Rate
from dualopt.optimizer.rules import Fields, Updated, Value, sqrt, where


@checked
class RAdam(Optimizer):
    """Rectified Adam: `p -= lr * (m / c1) * r * sqrt(c2) / (sqrt(v) + epsilon)`.

    `r` corrects for the few samples behind `v`, whose effective number is `rho`. Until `rho > 5`
    the step is `lr * m / c1`.

    >>> w = dualopt.Parameter([1.0])
    >>> _ = optimizer.RAdam(0.25, parameters=[w]).minimize(w * w)
    >>> round(w.item(), 4)
    0.5
    """

    hyperparameters = BETAS_AND_EPSILON
    accumulators = MOMENTS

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

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        new, faded = moments(g, state, hyper), hyper.beta2**hyper.step
        limit = 2 / (1 - hyper.beta2) - 1
        rho = limit - 2 * hyper.step * faded / (1 - faded)
        r = sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
        scale = where(rho > 5, r * sqrt(1 - faded) / (sqrt(new["moment2"]) + hyper.epsilon), 1)
        return p - hyper.lr / (1 - hyper.beta1**hyper.step) * new["moment1"] * scale, new
