"""Prodigy."""

import math
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.optimizer.algorithms.adam import BETAS_AND_EPSILON, MOMENTS
from dualopt.optimizer.base import Clip, Optimizer, Parameters
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.lr.source import Rate
from dualopt.optimizer.rules import (
    Fields,
    Updated,
    Value,
    maximum,
    minimum,
    overall,
    report,
    sqrt,
    where,
)
from dualopt.options import Choice, Number


@checked
class Prodigy(Optimizer):
    """AdamW at the rate `h = d * lr`, where `d` estimates the distance to the solution.

    `m` and `v` average `d * g` and its square, and `p -= h * m / (sqrt(v) + d * epsilon)`. With
    `w = h * d / d0`, `s = beta3 * s + w * g` and `N = beta3 * N + sum(w * g * (p0 - p))`, `d` rises
    to `d_coef * N / sum(abs(s))`. Both sums go over all parameters whose rate is above 0, and
    nothing moves while all `s` are 0. `opt.reported()` has "d". All groups share `d`, so give
    them the same betas, `d0`, `d_coef` and `growth_rate`.

    Args:
        learning_rate: Leave it at 1, or give a schedule that peaks at 1.
        beta3: None, or a group's 0, stands for `sqrt(beta2)`.
        decouple: Whether `p *= 1 - h * weight_decay`; if False, the decay joins the gradient.
        use_bias_correction: Whether `h` has Adam's factor `sqrt(c2) / c1`.
        safeguard_warmup: Whether `s` has `d` in place of `h`, so that a low rate cannot swell `d`.
        d0: The first `d`.
        growth_rate: The most by which a step multiplies `d`, once it has left `d0`.

    >>> w = dualopt.Parameter([1.0])
    >>> opt = optimizer.Prodigy(parameters=[w])
    >>> for _ in range(200):
    ...     _ = opt.minimize(w * w)
    ...     opt.clear_grad()
    >>> abs(w.item()) < 0.01
    True
    """

    hyperparameters = {
        **BETAS_AND_EPSILON,
        "epsilon": Number(above=0),
        "beta3": Number(0.0, at_least=0, at_most=1),
        "weight_decay": Number(0.0, at_least=0),
        "decouple": Choice(True),
        "use_bias_correction": Choice(False),
        "safeguard_warmup": Choice(False),
        "d0": Number(above=0),
        "d_coef": Number(above=0),
        "growth_rate": Number(at_least=1, at_most=math.inf),
    }
    accumulators = {
        **MOMENTS,
        "s": Accumulator(exact=True),
        "p0": Accumulator(initial="parameter"),
        "d": Accumulator(per="optimizer", initial="d0"),
        "d_max": Accumulator(per="optimizer", initial="d0"),
        "d_numerator": Accumulator(per="optimizer"),
        "k": Accumulator(per="optimizer"),
    }

    def __init__(
        self,
        learning_rate: Rate = 1.0,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.999,
        beta3: float | Tensor | None = None,
        epsilon: float | Tensor = 1e-8,
        parameters: Parameters = None,
        weight_decay: float | Tensor = 0.0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        grad_clip: Clip = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        if beta3 is not None:
            options["beta3"] = Number(above=0, at_most=1).checked("beta3", beta3)
        options |= {"beta1": beta1, "beta2": beta2, "epsilon": epsilon, "decouple": decouple}
        options |= {"d0": d0, "d_coef": d_coef, "growth_rate": growth_rate}
        options |= {"use_bias_correction": use_bias_correction}
        options |= {"safeguard_warmup": safeguard_warmup}
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, **options)

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        d, k, h = state.d, state.k + 1, state.d * hyper.lr
        if hyper.use_bias_correction:
            h = h * sqrt(1 - hyper.beta2**k) / (1 - hyper.beta1**k)
        if not hyper.decouple:
            g = g + hyper.weight_decay * p
        beta3 = where(hyper.beta3 > 0, hyper.beta3, sqrt(hyper.beta2))
        active = where(hyper.lr > 0, 1.0, 0.0)  # at a rate of 0, the averages rest too
        b1, b2, b3 = (where(hyper.lr > 0, beta, 1) for beta in (hyper.beta1, hyper.beta2, beta3))
        m = b1 * state.moment1 + (1 - b1) * d * g
        v = b2 * state.moment2 + (1 - b2) * d * d * g * g
        s = b3 * state.s + d / hyper.d0 * (active * d if hyper.safeguard_warmup else h) * g

        numerator = beta3 * state.d_numerator + overall(d / hyper.d0 * h * g * (state.p0 - p))
        denominator = overall(active * abs(s))
        d_max = maximum(state.d_max, hyper.d_coef * numerator / denominator)
        grown = where(d == hyper.d0, d_max, minimum(d_max, d * hyper.growth_rate))
        shared = {"d": grown, "d_max": d_max, "d_numerator": numerator, "k": k}
        new = {name: where(denominator == 0, state[name], x) for name, x in shared.items()}
        report("d", new["d"])

        h = where(denominator == 0, 0, h)
        p = p * (1 - h * hyper.weight_decay) if hyper.decouple else p
        h = where(hyper.beta1 > 0, h, h * new["d"] / d)  # without momentum, `g` gets the new `d`
        p = p - h * m / (sqrt(v) + new["d"] * hyper.epsilon)
        return p, {"moment1": m, "moment2": v, "s": s, **new}
