"""SOAP: Adam in the eigenbases of Shampoo's factors."""

import math
from typing import Any

from dualopt import linalg
from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.optimizer.base import Clip, Optimizer, Parameters
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.lr.source import Rate
from dualopt.optimizer.rules import (
    Fields,
    Updated,
    Value,
    lerp,
    matrix,
    norm,
    require,
    shape,
    size,
    sqrt,
    where,
)
from dualopt.options import Choice, Number, real

_MOST_AXES = 5


def _around(x: Tensor, axis: int) -> Tensor:
    """Return a stack of parameters as `[count, before the axis, the axis, after it]`."""
    return x.reshape([x.shape[0], math.prod(shape()[:axis]), shape()[axis], -1])


def _outer_products(axes: list[int], g: Tensor) -> list[Tensor]:
    unfolded = [_around(g, axis).transpose(1, 2).flatten(2) for axis in axes]
    return [x @ x.mT for x in unfolded]


def _rotated(axes: list[int], back: bool, x: Tensor, *bases: Tensor) -> Tensor:
    y, by_axis = x, dict(zip(axes, bases, strict=True))
    for axis, length in enumerate(shape()):  # each round moves the first axis to the end
        y = y.reshape([x.shape[0], length, -1]).mT
        if axis in axes:
            y = y @ (by_axis[axis].mT if back else by_axis[axis])
    return y.reshape(x.shape)


def _eigenvectors(*factors: Tensor) -> list[Tensor]:
    return [linalg.eigh(factor)[1][..., ::-1] for factor in factors]


def _refreshed(axes: list[int], v: Tensor, *squares: Tensor) -> list[Tensor]:
    """Given the factors and then the bases, return `v` and the bases after a power iteration."""
    bases = []
    for axis, factor, basis in zip(axes, squares, squares[len(axes) :], strict=False):
        product = factor @ basis
        order = (basis * product).sum(1, keepdim=True).argsort(descending=True)
        v = _around(v, axis).take_along_axis(order.unsqueeze(-1), 2).reshape(v.shape)
        bases.append(linalg.qr(product.take_along_axis(order, 2))[0])
    return [v, *bases]


def _square(axis: int) -> Accumulator:
    return Accumulator(shape=lambda rows, columns: (shape()[axis], shape()[axis]))


def _optional_beta(name: str, value: Any) -> float | None:
    return None if value is None else real(name, value, at_least=0, below=1)


@checked
class SOAP(Optimizer):
    """Adam on `QL.T @ g @ QR`, where `QL` and `QR` are eigenvectors of `g @ g.T` and `g.T @ g`.

    Those products are running means. A parameter's first step only starts them, and leaves the
    weights alone. After that, `p = (p - lr * sqrt(c2) / c1 * u) * (1 - lr * weight_decay)`, where
    `u = QL @ (QL.T @ m @ QR / (sqrt(v) + epsilon)) @ QR.T`. A parameter of 3 to 5 axes has a basis
    for each, and a vector has none. On a GPU each step waits for the device.

    Args:
        shampoo_beta: The momentum of the products, if it is not `beta2`.
        precondition_frequency: After how many updates one power iteration refreshes the bases.
        max_precondition_dim: An axis longer than this is not rotated, and has no square state.
        correct_bias: If False, `c1 = c2 = 1`.
        normalize_gradient: Whether `u` is divided by its root mean square.

    >>> w = dualopt.Parameter([[1.0, 0.0], [0.0, 2.0]])
    >>> opt = optimizer.SOAP(0.25, parameters=[w], weight_decay=0.0)
    >>> for _ in range(2):
    ...     _ = opt.minimize((w * w).sum())
    ...     opt.clear_grad()
    >>> [round(w[k, k].item(), 4) for k in range(2)]
    [0.75, 1.75]
    """

    hyperparameters = {
        "beta1": Number(0.95, at_least=0, below=1),
        "beta2": Number(0.95, at_least=0, below=1),
        "epsilon": Number(1e-8, at_least=0),
        "weight_decay": Number(0.01, at_least=0),
        "shampoo_beta": Choice(None, check=_optional_beta),
        "precondition_frequency": Choice(10, at_least=1),
        "max_precondition_dim": Choice(10000, at_least=1),
        "correct_bias": Choice(True),
        "normalize_gradient": Choice(False),
    }
    accumulators = {
        # Only the second moment is rotated, so the first cannot be kept relative to it.
        "moment1": Accumulator(min_bits=8),
        "moment2": Accumulator(nonnegative=True, min_bits=8),
        **{f"{kind}{at}": _square(at) for kind in ("factor", "basis") for at in range(_MOST_AXES)},
    }

    def __init__(
        self,
        learning_rate: Rate = 0.003,
        beta1: float | Tensor = 0.95,
        beta2: float | Tensor = 0.95,
        epsilon: float | Tensor = 1e-8,
        parameters: Parameters = None,
        weight_decay: float | Tensor = 0.01,
        grad_clip: Clip = None,
        name: str | None = None,
        *,
        shampoo_beta: float | None = None,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 10000,
        correct_bias: bool = True,
        normalize_gradient: bool = False,
        **options: Any,
    ) -> None:
        options |= {"beta1": beta1, "beta2": beta2, "epsilon": epsilon}
        options |= {"shampoo_beta": shampoo_beta, "precondition_frequency": precondition_frequency}
        options |= {"max_precondition_dim": max_precondition_dim, "correct_bias": correct_bias}
        options |= {"normalize_gradient": normalize_gradient}
        super().__init__(learning_rate, parameters, weight_decay, grad_clip, name, **options)

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        require(len(shape()) <= _MOST_AXES, f"at most {_MOST_AXES} axes")
        lengths = shape() if len(shape()) > 1 and all(shape()) else ()
        axes = [axis for axis, n in enumerate(lengths) if 1 < n <= hyper.max_precondition_dim]
        bases = [state[f"basis{axis}"] for axis in axes]
        first, t = hyper.step == 1, hyper.step - 1

        def rotated(x: Value, back: bool = False) -> Any:
            return matrix(_rotated, axes, back, x, *bases) if axes else x

        m = where(first, 0, lerp(state.moment1, g, 1 - hyper.beta1))
        v = where(first, 0, lerp(state.moment2, rotated(g) ** 2, 1 - hyper.beta2))
        u = rotated(rotated(m) / (sqrt(v) + hyper.epsilon), back=True)
        if hyper.normalize_gradient:
            u /= norm(u) / sqrt(size()) + hyper.epsilon
        if hyper.correct_bias:
            u *= sqrt(1 - hyper.beta2**t) / (1 - hyper.beta1**t)
        p = where(first, p, (p - hyper.lr * u) * (1 - hyper.lr * hyper.weight_decay))
        new = {"moment1": m, "moment2": v}
        if axes:
            beta = hyper.beta2 if hyper.shampoo_beta is None else hyper.shampoo_beta
            products = zip(axes, matrix(_outer_products, axes, g), strict=True)
            factors = [lerp(state[f"factor{axis}"], x, 1 - beta) for axis, x in products]
            kept = v, *matrix(_eigenvectors, *factors, when=first, otherwise=bases)
            due = ~first & (t % hyper.precondition_frequency == 0)
            new["moment2"], *found = matrix(
                _refreshed, axes, v, *factors, *bases, when=due, otherwise=kept
            )
            for axis, factor, basis in zip(axes, factors, found, strict=True):
                new |= {f"factor{axis}": factor, f"basis{axis}": basis}
        return p, new
