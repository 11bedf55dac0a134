"""The stochastic average gradient."""

from typing import Any

from dualopt.eager.arguments import checked
from dualopt.optimizer.base import Clip, Decay, Optimizer, Parameters
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.lr.source import Rate
from dualopt.optimizer.rules import Fields, Updated, Value, exp, log, maximum, minimum, where
from dualopt.options import Choice, Number


@checked
class ASGD(Optimizer):
    """Descent along the mean of the last `batch_num` gradients. It is not PyTorch's averaged SGD.

    With `n = batch_num` and `i = (t - 1) % n`: `d = d - y[i] + g`, `y[i] = g`, and
    `p -= lr * d / min(t, n)`. The history `y` takes `n` times a parameter's memory, but a step
    touches only row `i`.

    >>> w = dualopt.Parameter([1.0])
    >>> _ = optimizer.ASGD(0.25, 4, [w]).minimize(w * w)
    >>> w.item()
    0.5
    """

    hyperparameters = {"batch_num": Choice(1, at_least=1)}
    accumulators = {
        "d": Accumulator(exact=True, sum_of="y"),
        "y": Accumulator(history="batch_num"),
    }

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        batch_num: int = 1,
        parameters: Parameters = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        multi_precision: bool = False,
        name: str | None = None,
        **options: Any,
    ) -> None:
        options |= {"batch_num": batch_num, "multi_precision": multi_precision}
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, **options)

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        d = state.d - state.y + state.as_stored("y", g)  # what is added now is taken away later
        return p - hyper.lr / minimum(hyper.step, hyper.batch_num) * d, {"d": d, "y": g}


class TorchASGD(Optimizer):
    """PyTorch's ASGD: a decaying rate `eta`, and `ax`, the weights' mean from step `t0` on."""

    hyperparameters = {"lambd": Number(), "alpha": Number(), "t0": Number()}
    accumulators = {
        "eta": Accumulator(initial="lr", scalar=True),
        "mu": Accumulator(initial=1.0, scalar=True),
        "ax": Accumulator(exact=True),
    }

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        p = p * (1 - hyper.lambd * state.eta) - state.eta * g
        return p, {
            "ax": where(state.mu == 1, p, state.ax + (p - state.ax) * state.mu),
            "eta": hyper.lr * exp(-hyper.alpha * log(1 + hyper.lambd * hyper.lr * hyper.step)),
            "mu": 1 / maximum(hyper.step - hyper.t0, 1),
        }
