"""Adam, and AdamW with its decoupled decay."""

from collections.abc import Callable, Mapping
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.optimizer.base import Clip, Decay, Optimizer, Parameters
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.lr.source import Rate
from dualopt.optimizer.rules import Fields, Updated, Value, maximum, sqrt
from dualopt.options import Choice, Number, callback, refuse

BETAS_AND_EPSILON = {
    "beta1": Number(at_least=0, below=1),
    "beta2": Number(at_least=0, below=1),
    "epsilon": Number(at_least=0),
}
MOMENTS = {"moment1": Accumulator(relative_to="moment2"), "moment2": Accumulator(nonnegative=True)}


def moments(g: Value, state: Fields, hyper: Fields) -> dict[str, Value]:
    """Return the new running means of the gradient and of its square."""
    return {
        "moment1": hyper.beta1 * state.moment1 + (1 - hyper.beta1) * g,
        "moment2": hyper.beta2 * state.moment2 + (1 - hyper.beta2) * (g * g),
    }


def corrected_root(moment2: Value, hyper: Fields) -> Value:
    """Return `sqrt(v / c2) + epsilon`, with the division done once for the tensor."""
    epsilon: Value = hyper.epsilon
    return sqrt(moment2) * (1 / sqrt(1 - hyper.beta2**hyper.step)) + epsilon


@checked
class Adam(Optimizer):
    """Adam: `p -= lr * (m / c1) / (sqrt(v / c2) + epsilon)`.

    Here `m = beta1 * m + (1 - beta1) * g`, `v = beta2 * v + (1 - beta2) * g * g`,
    `c1 = 1 - beta1**t` and `c2 = 1 - beta2**t`.

    Args:
        amsgrad: Whether to use the running maximum of `v`.
        lazy_mode: Whether a sparse gradient updates only its own rows, and their moments.
        use_multi_tensor: Either value gives one launch for all tensors.

    >>> w = dualopt.Parameter([1.0])
    >>> _ = optimizer.Adam(0.25, parameters=[w]).minimize(w * w)
    >>> round(w.item(), 5)
    0.75
    """

    hyperparameters = {**BETAS_AND_EPSILON, "amsgrad": Choice(False)}
    accumulators = {
        **MOMENTS,
        # A running maximum keeps every upward rounding, of itself and of what it follows.
        "moment2": Accumulator(nonnegative=True, min_bits={"amsgrad": 16}),
        "moment2_max": Accumulator(nonnegative=True, min_bits=16),
    }

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.999,
        epsilon: float | Tensor = 1e-8,
        parameters: Parameters = None,
        weight_decay: Decay | Tensor = None,
        grad_clip: Clip = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        use_multi_tensor: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
        **options: Any,
    ) -> None:
        options |= {"beta1": beta1, "beta2": beta2, "epsilon": epsilon, "amsgrad": amsgrad}
        options |= {"multi_precision": multi_precision, "lazy_mode": bool(lazy_mode)}
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, **options)

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        new = moments(g, state, hyper)
        if hyper.amsgrad:
            new["moment2_max"] = maximum(state.moment2_max, new["moment2"])
        root = corrected_root(new.get("moment2_max", new["moment2"]), hyper)
        return p - hyper.lr / (1 - hyper.beta1**hyper.step) * new["moment1"] / root, new


@checked
class AdamW(Adam):
    """`p *= 1 - lr * weight_decay`, then `Adam`.

    Args:
        weight_decay: A number. A parameter's own regularizer is added to its gradient as well.
        use_lowprecision_moment: Must be False: the moments are never half precision.
        lr_ratio: Given a parameter, returns a multiplier of its rate.
        apply_decay_param_fun: Given a parameter's name, returns whether it decays.

    >>> w = dualopt.Parameter([1.0])
    >>> _ = optimizer.AdamW(0.25, parameters=[w], weight_decay=0.5).minimize(w * w)
    >>> round(w.item(), 5)
    0.625
    """

    hyperparameters = {**Adam.hyperparameters, "weight_decay": Number(0.0, at_least=0)}

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float | Tensor = 0.9,
        beta2: float | Tensor = 0.999,
        epsilon: float | Tensor = 1e-8,
        parameters: Parameters = None,
        weight_decay: float | Tensor = 0.01,
        use_lowprecision_moment: bool = False,
        lr_ratio: Callable[[Any], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: Clip = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
        **options: Any,
    ) -> None:
        refuse("use_lowprecision_moment", use_lowprecision_moment, "half-precision moments stall")
        self._lr_ratio = callback("lr_ratio", lr_ratio)
        self._decays = callback("apply_decay_param_fun", apply_decay_param_fun)
        options |= {"weight_decay": weight_decay, "grad_clip": grad_clip, "lazy_mode": lazy_mode}
        options |= {"multi_precision": multi_precision, "amsgrad": amsgrad, "name": name}
        super().__init__(learning_rate, beta1, beta2, epsilon, parameters, **options)

    def multipliers(self, parameter: Tensor) -> Mapping[str, float]:
        decays = self._decays is None or self._decays(getattr(parameter, "name", ""))
        rate = 1.0 if self._lr_ratio is None else self._lr_ratio(parameter)
        return {"lr": rate, "weight_decay": 1.0 if decays else 0.0}

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        return super().rule(p * (1 - hyper.lr * hyper.weight_decay), g, state, hyper)
