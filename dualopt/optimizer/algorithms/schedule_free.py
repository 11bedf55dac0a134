"""Schedule-free AdamW."""

from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.optimizer.algorithms.adam import BETAS_AND_EPSILON, corrected_root
from dualopt.optimizer.base import Clip, Optimizer, Parameters
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.lr.source import Rate
from dualopt.optimizer.rules import Fields, Updated, Value, maximum, minimum, where
from dualopt.options import Number


@checked
class ScheduleFreeAdamW(Optimizer):
    """AdamW that averages its iterates in place of a decaying rate. Evaluate in `opt.averaged()`.

    `z -= lr * (g / (sqrt(v / c2) + epsilon) + weight_decay * p)`, and `x` is a weighted mean of
    all `z` so far. The parameter holds `beta1 * x + (1 - beta1) * z`, where gradients are taken,
    and `averaged()` swaps `x` in.

    Args:
        warmup_steps: Over how many steps the rate rises from 0.
        r, weight_lr_power: Step `t` has the weight `t**r * top**weight_lr_power` in the mean,
            where `top` is the largest rate so far.

    >>> w = dualopt.Parameter([1.0])
    >>> opt = optimizer.ScheduleFreeAdamW(0.25, 0.5, parameters=[w])
    >>> for _ in range(2):
    ...     _ = opt.minimize(w)
    ...     opt.clear_grad()
    >>> with opt.averaged():
    ...     print(round(w.item(), 4))
    0.625
    """

    hyperparameters = {
        **BETAS_AND_EPSILON,
        "beta1": Number(above=0, at_most=1),
        "weight_decay": Number(0.0, at_least=0),
        "warmup_steps": Number(0.0, at_least=0),
        "r": Number(0.0),
        "weight_lr_power": Number(2.0, at_least=0),
    }
    accumulators = {
        "z": Accumulator(initial="parameter"),
        "moment2": Accumulator(nonnegative=True),
        "lr_max": Accumulator(scalar=True),
        "weight_sum": Accumulator(scalar=True),
    }

    def __init__(
        self,
        learning_rate: Rate = 0.0025,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.999,
        epsilon: float | Tensor = 1e-8,
        parameters: Parameters = None,
        weight_decay: float | Tensor = 0.0,
        warmup_steps: float = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        grad_clip: Clip = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        options |= {"beta1": beta1, "beta2": beta2, "epsilon": epsilon}
        options |= {"warmup_steps": warmup_steps, "r": r, "weight_lr_power": weight_lr_power}
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, **options)

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        lr = hyper.lr * minimum(1, hyper.step / hyper.warmup_steps)
        lr_max = maximum(state.lr_max, lr)
        weight = hyper.step**hyper.r * lr_max**hyper.weight_lr_power
        weight_sum = state.weight_sum + weight
        share = where(weight_sum > 0, weight / weight_sum, 0)
        v = hyper.beta2 * state.moment2 + (1 - hyper.beta2) * (g * g)
        u = g / corrected_root(v, hyper) + hyper.weight_decay * p
        new = {"z": state.z - lr * u, "moment2": v, "lr_max": lr_max, "weight_sum": weight_sum}
        return p + share * (state.z - p) - lr * (1 - hyper.beta1 * (1 - share)) * u, new

    def evaluation_weights(self, p: Value, state: Fields, hyper: Fields) -> Value:
        x: Value = p + (1 - 1 / hyper.beta1) * (state.z - p)
        return x
