"""Resilient propagation."""

from typing import Any

from dualopt.eager.arguments import checked
from dualopt.optimizer.base import Clip, Optimizer, Parameters
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.lr.source import Rate
from dualopt.optimizer.rules import Fields, Updated, Value, clip, sign, where
from dualopt.options import Number


@checked
class Rprop(Optimizer):
    """Each element has a step size, and moves by it against its gradient's sign.

    A size grows by `etas[1]` while that sign stays. When the sign flips, the size shrinks by
    `etas[0]` and the element rests for a step. It is meant for full batches.

    Args:
        learning_rate: The sizes' first value. A parameter's later steps do not read the rate.
        learning_rate_range: The bounds of a size; in a group, "min_step" and "max_step".
        etas: In a group, "eta_minus" and "eta_plus".

    >>> w = dualopt.Parameter([1.0])
    >>> _ = optimizer.Rprop(0.25, parameters=[w]).minimize(w * w)
    >>> round(w.item(), 4)
    0.75
    """

    hyperparameters = {
        "min_step": Number(above=0),
        "max_step": Number(above=0),
        "eta_minus": Number(above=0, below=1),
        "eta_plus": Number(above=1),
    }
    accumulators = {
        "previous": Accumulator(min_bits=8),
        "step_size": Accumulator(initial="lr", nonnegative=True, min_bits=8),
    }

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        learning_rate_range: tuple[float, float] = (1e-5, 50),
        parameters: Parameters = None,
        etas: tuple[float, float] = (0.5, 1.2),
        grad_clip: Clip = None,
        multi_precision: bool = False,
        name: str | None = None,
        **options: Any,
    ) -> None:
        for option, pair in (("learning_rate_range", learning_rate_range), ("etas", etas)):
            if not isinstance(pair, tuple | list) or len(pair) != 2 or pair[0] > pair[1]:
                raise ValueError(f"{option} must be a pair in ascending order, got {pair!r}")
        options |= dict(zip(self.hyperparameters, (*learning_rate_range, *etas), strict=False))
        options |= {"grad_clip": grad_clip, "multi_precision": multi_precision, "name": name}
        super().__init__(learning_rate, parameters, **options)

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        agreement = sign(g) * sign(state.previous)
        eta = where(agreement > 0, hyper.eta_plus, where(agreement < 0, hyper.eta_minus, 1.0))
        size = clip(state.step_size * eta, hyper.min_step, hyper.max_step)
        g = where(agreement < 0, 0, g)
        return p - sign(g) * size, {"previous": g, "step_size": size}
