"""What L-BFGS remembers: its recent steps and changes of the gradient, which give a direction."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from dualopt.eager.ops.creation import to_tensor
from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Place
from dualopt.kernels.dtypes import DType
from dualopt.options import real

_LEAST_CURVATURE = 1e-10


def dot(x: Tensor, y: Tensor) -> Tensor:
    """Return the inner product of two vectors."""
    return (x * y).sum()


class Form(NamedTuple):
    """What the vector of all trainable parameters is made of."""

    sizes: tuple[tuple[str, int], ...]
    """Each parameter's key and number of elements."""
    dtype: DType
    place: Place


class _Pair(NamedTuple):
    s: Tensor
    y: Tensor
    inverse: float
    """`1 / dot(y, s)`."""


class Move(NamedTuple):
    """The last iteration: from a point with this loss and gradient, by `step * direction`."""

    loss: float
    gradient: Tensor
    direction: Tensor
    step: float


@dataclass(frozen=True)
class Curvature:
    """An estimate of the inverse Hessian. Its tensors are never written, so it may share them."""

    form: Form | None = None
    pairs: tuple[_Pair, ...] = ()
    scale: float = 1.0
    last: Move | None = None

    def at(self, gradient: Tensor, most_pairs: int) -> Self:
        """Return the estimate that has seen the gradient at the end of the last move."""
        if self.last is None:
            return self
        s, y = self.last.direction * self.last.step, gradient - self.last.gradient
        along, square = float(dot(y, s)), float(dot(y, y))
        if not (_LEAST_CURVATURE < along < math.inf and 0 < square < math.inf):
            return self
        pairs = (*self.pairs, _Pair(s, y, 1 / along))[-most_pairs:]
        return replace(self, pairs=pairs, scale=along / square)

    def direction(self, gradient: Tensor) -> Tensor:
        """Return `-H @ gradient`, by the two-loop recursion. It does not wait for the device."""
        d, weights = -gradient, []
        for s, y, inverse in reversed(self.pairs):
            weights.append(dot(s, d) * inverse)
            d = d - y * weights[-1]
        d = d * self.scale
        for s, y, inverse in self.pairs:
            d = d + s * (weights.pop() - dot(y, d) * inverse)
        return d

    def saved(self) -> dict[str, Any]:
        """Return the estimate under Paddle's names, or nothing before the first move."""
        if self.last is None or self.form is None:
            return {}
        return {
            "sizes": dict(self.form.sizes),
            "d": self.last.direction.detach(),
            "alpha": self.last.step,
            "old_yk": [pair.y.detach() for pair in self.pairs],
            "old_sk": [pair.s.detach() for pair in self.pairs],
            "ro": [pair.inverse for pair in self.pairs],
            "H_diag": self.scale,
            "prev_flat_grad": self.last.gradient.detach(),
            "prev_loss": self.last.loss,
        }

    @classmethod
    def loaded(cls, state: Mapping[str, Any], form: Form) -> Self:
        """Return a copy of what `saved` returned, if it fits the parameters."""
        if not state:
            return cls()
        names = {"sizes", "d", "alpha", "old_yk", "old_sk", "ro", "H_diag"}
        names |= {"prev_flat_grad", "prev_loss"}
        if set(state) != names:
            raise ValueError(
                f"the state lacks {sorted(names - set(state))}, and has "
                f"{[name for name in state if name not in names]} that LBFGS does not"
            )
        if not isinstance(state["sizes"], Mapping) or (*state["sizes"].items(),) != form.sizes:
            raise ValueError(
                f"the state was saved for parameters of sizes {state['sizes']!r:.200}, but the "
                f"trainable ones have {dict(form.sizes)!r:.200}"
            )
        total = sum(size for _, size in form.sizes)

        def vector(name: str, value: Any) -> Tensor:
            if list(getattr(value, "shape", ())) != [total]:
                raise ValueError(f"the state's {name} must hold vectors of {total} elements")
            return to_tensor(value, form.dtype, form.place)

        lists = state["old_sk"], state["old_yk"], state["ro"]
        if not all(isinstance(x, list | tuple) and len(x) == len(lists[0]) for x in lists):
            raise ValueError("the state's old_sk, old_yk and ro must be lists of one length")
        pairs = tuple(
            _Pair(vector("old_sk", s), vector("old_yk", y), real("ro", inverse, above=0))
            for s, y, inverse in zip(*lists, strict=True)
        )
        last = Move(
            real("prev_loss", state["prev_loss"]),
            vector("prev_flat_grad", state["prev_flat_grad"]),
            vector("d", state["d"]),
            real("alpha", state["alpha"], at_least=0),
        )
        return cls(form, pairs, real("H_diag", state["H_diag"], at_least=0), last)
