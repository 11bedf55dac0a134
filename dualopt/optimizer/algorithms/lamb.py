"""Lamb."""

from collections.abc import Callable, Mapping
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.optimizer.algorithms.adam import BETAS_AND_EPSILON, MOMENTS, corrected_root, moments
from dualopt.optimizer.base import Clip, Optimizer, Parameters
from dualopt.optimizer.lr.source import Rate
from dualopt.optimizer.rules import Fields, Updated, Value, norm, where
from dualopt.options import Choice, Number, callback


@checked
class Lamb(Optimizer):
    """Adam with a trust ratio for each tensor: `p -= lr * r * norm(p) / norm(r)`.

    Here `r = (m / c1) / (sqrt(v / c2) + epsilon) + lamb_weight_decay * p`. The ratio is 1 where a
    norm is 0. The norms cost one more pass, which only reads.

    Args:
        exclude_from_weight_decay_fn: Given a parameter, returns whether it is spared the decay.
        always_adapt: Whether a parameter without decay gets the ratio too.

    >>> w = dualopt.Parameter([1.0])
    >>> _ = optimizer.Lamb(0.25, parameters=[w]).minimize(w * w)
    >>> round(w.item(), 4)
    0.75
    """

    hyperparameters = {
        **BETAS_AND_EPSILON,
        "lamb_weight_decay": Number(at_least=0),
        "always_adapt": Choice(False),
    }
    accumulators = MOMENTS
    _spared: Callable[[Any], bool] | None = None

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        lamb_weight_decay: float = 0.01,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.999,
        epsilon: float | Tensor = 1e-6,
        parameters: Parameters = None,
        grad_clip: Clip = None,
        exclude_from_weight_decay_fn: Callable[[Any], bool] | None = None,
        multi_precision: bool = False,
        always_adapt: bool = False,
        name: str | None = None,
        **options: Any,
    ) -> None:
        self._spared = callback("exclude_from_weight_decay_fn", exclude_from_weight_decay_fn)
        options |= {"beta1": beta1, "beta2": beta2, "epsilon": epsilon}
        options |= {"lamb_weight_decay": lamb_weight_decay, "always_adapt": always_adapt}
        options |= {"grad_clip": grad_clip, "multi_precision": multi_precision, "name": name}
        super().__init__(learning_rate, parameters, **options)

    def multipliers(self, parameter: Tensor) -> Mapping[str, float]:
        return {"lamb_weight_decay": 0.0} if self._spared and self._spared(parameter) else {}

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        new = moments(g, state, hyper)
        m = 1 / (1 - hyper.beta1**hyper.step) * new["moment1"]
        r = m / corrected_root(new["moment2"], hyper) + hyper.lamb_weight_decay * p
        adapts = (
            (norm(p) > 0) & (norm(r) > 0) & ((hyper.lamb_weight_decay > 0) | hyper.always_adapt)
        )
        return p - hyper.lr * where(adapts, norm(p) / norm(r), 1.0) * r, new
