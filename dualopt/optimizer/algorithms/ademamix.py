"""AdEMAMix."""

from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.optimizer.algorithms.adam import BETAS_AND_EPSILON, MOMENTS, corrected_root, moments
from dualopt.optimizer.base import Clip, Optimizer, Parameters
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.lr.source import Rate
from dualopt.optimizer.rules import Fields, Updated, Value, exp, log, minimum, where
from dualopt.options import Choice, Number


@checked
class AdEMAMix(Optimizer):
    """AdamW with a second, slow average `s = beta3 * s + (1 - beta3) * g`.

    `p = p * (1 - lr * weight_decay) - lr * (m / c1 + alpha * s) / (sqrt(v / c2) + epsilon)`.
    With `optim_bits=8`, `s` stays 32-bit: it would add up thousands of rounding errors.

    Args:
        alpha_warmup: Over how many steps `alpha` rises from 0.
        beta3_warmup: Over how many steps the half-life of `s` rises from that of `m`.
        decouple: If False, `weight_decay * p` is added to the gradient instead.
        fixed_decay: Whether the decoupled decay is `weight_decay` alone, without the rate.

    >>> w = dualopt.Parameter([1.0])
    >>> _ = optimizer.AdEMAMix(0.25, beta3=0.9, parameters=[w]).minimize(w * w)
    >>> round(w.item(), 4)
    0.625
    """

    hyperparameters = {
        **BETAS_AND_EPSILON,
        "beta3": Number(at_least=0, below=1),
        "alpha": Number(at_least=0),
        "alpha_warmup": Number(0.0, at_least=0),
        "beta3_warmup": Number(0.0, at_least=0),
        "weight_decay": Number(0.0, at_least=0),
        "decouple": Choice(True),
        "fixed_decay": Choice(False),
    }
    accumulators = {
        **MOMENTS,
        "moment2": Accumulator(nonnegative=True, min_bits=16),
        "slow_moment": Accumulator(exact=True),
    }

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.999,
        beta3: float | Tensor = 0.9999,
        alpha: float | Tensor = 5.0,
        epsilon: float | Tensor = 1e-8,
        parameters: Parameters = None,
        weight_decay: float | Tensor = 0.0,
        alpha_warmup: float = 0,
        beta3_warmup: float = 0,
        decouple: bool = True,
        fixed_decay: bool = False,
        grad_clip: Clip = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        options |= {"beta1": beta1, "beta2": beta2, "beta3": beta3, "epsilon": epsilon}
        options |= {"alpha": alpha, "alpha_warmup": alpha_warmup, "beta3_warmup": beta3_warmup}
        options |= {"decouple": decouple, "fixed_decay": fixed_decay}
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, **options)

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        if hyper.decouple:
            p = p * (1 - (1 if hyper.fixed_decay else hyper.lr) * hyper.weight_decay)
        elif hyper.fixed_decay:
            raise ValueError("fixed_decay=True scales the decoupled decay: it needs decouple=True")
        else:
            g = g + hyper.weight_decay * p
        alpha = hyper.alpha * minimum(1, hyper.step / hyper.alpha_warmup)
        done = hyper.step / hyper.beta3_warmup
        rising = exp(1 / ((1 - done) / log(hyper.beta1) + done / log(hyper.beta3)))
        beta3 = where(done < 1, minimum(rising, hyper.beta3), hyper.beta3)
        slow = state.slow_moment + (1 - beta3) * (g - state.slow_moment)
        new = {**moments(g, state, hyper), "slow_moment": slow}
        mix = 1 / (1 - hyper.beta1**hyper.step) * new["moment1"] + alpha * slow
        return p - hyper.lr * mix / corrected_root(new["moment2"], hyper), new
