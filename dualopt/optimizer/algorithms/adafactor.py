"""Adafactor."""

from typing import Any

import numpy as np

from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.optimizer.base import Clip, Optimizer, Parameters
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.lr.source import Rate
from dualopt.optimizer.rules import (
    Fields,
    Updated,
    Value,
    maximum,
    mean,
    minimum,
    ndim,
    rsqrt,
    shape,
    sqrt,
    where,
)
from dualopt.options import Number


@checked
class Adafactor(Optimizer):
    """A second moment of one number for each row and column, as in `torch.optim.Adafactor`.

    `R` and `C` move by the share `t**beta2_decay` towards the row and column means of `g * g`, over
    the last two axes, and `V = R * C / max(mean(R), e1)`. A vector keeps its whole `V`. With
    `u = g / max(sqrt(V), e1)`, a step is `max(e2, rms(p)) * min(lr, 1 / sqrt(t))` times
    `u / max(1, rms(u) / d)`, after `p *= 1 - lr * weight_decay`.

    Args:
        epsilon: `(e1, e2)`; in a group, "epsilon1" and "epsilon2". For `e1`, None or a group's 0
            is the machine epsilon of the arithmetic: float64's for float64, and else float32's.

    >>> w = dualopt.Parameter([[2.0, 2.0]])
    >>> _ = optimizer.Adafactor(0.25, parameters=[w]).minimize((w * w).sum())
    >>> w.tolist()
    [[1.5, 1.5]]
    """

    hyperparameters = {
        "beta2_decay": Number(at_most=0),
        "epsilon1": Number(at_least=0),
        "epsilon2": Number(at_least=0),
        "d": Number(at_least=1),
        "weight_decay": Number(0.0, at_least=0),
    }
    accumulators = {
        "row_variance": Accumulator(per="row"),
        "column_variance": Accumulator(per="column"),
        "variance": Accumulator(nonnegative=True),
    }

    def __init__(
        self,
        learning_rate: Rate = 0.01,
        beta2_decay: float = -0.8,
        epsilon: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        parameters: Parameters = None,
        weight_decay: float | Tensor = 0.0,
        grad_clip: Clip = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(epsilon, tuple | list) or len(epsilon) != 2:
            raise ValueError(f"epsilon must be a pair such as (None, 1e-3), got {epsilon!r}")
        first = 0.0 if epsilon[0] is None else Number(above=0).checked("epsilon[0]", epsilon[0])
        options = {"epsilon1": first, "epsilon2": epsilon[1]} | options
        options |= {"beta2_decay": beta2_decay, "d": d}
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, **options)

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        epsilon = where(hyper.epsilon1 > 0, hyper.epsilon1, float(np.finfo(p.dtype).eps))
        share = hyper.step**hyper.beta2_decay
        if ndim() < 2 or 0 in shape():
            new = {"variance": state.variance + share * (g * g - state.variance)}
            scale = rsqrt(new["variance"])
        else:
            rows = state.row_variance + share * (mean(g * g, axis=-1) - state.row_variance)
            columns = state.column_variance + share * (mean(g * g, axis=-2) - state.column_variance)
            new = {"row_variance": rows, "column_variance": columns}
            # A root for each row and column, and none for each element.
            scale = sqrt(maximum(mean(rows, axis=-2), epsilon)) * rsqrt(rows) * rsqrt(columns)
        u = g * minimum(1 / epsilon, scale)
        rate = maximum(hyper.epsilon2, sqrt(mean(p * p))) * minimum(hyper.lr, rsqrt(hyper.step))
        rate = rate / maximum(1, sqrt(mean(u * u)) / hyper.d)
        return p * (1 - hyper.lr * hyper.weight_decay) - rate * u, new
