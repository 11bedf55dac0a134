"""Gradient clips. An optimizer applies its `grad_clip` inside the update, and leaves `p.grad`."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from dualopt.eager import leaves
from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import apply
from dualopt.eager.op import Inferred
from dualopt.eager.ops.elementwise import elementwise
from dualopt.eager.ops.global_norm import global_norm
from dualopt.eager.shapes import Spec
from dualopt.eager.sparse import from_rows, is_outdated, rows_among
from dualopt.eager.tensor import Scalar, Tensor
from dualopt.kernels.dtypes import FLOAT64, FLOATS
from dualopt.kernels.ir.trace import Value, clip, isfinite, where

Pair: TypeAlias = tuple[Tensor, Tensor | None]


def listed_pairs(params_grads: Any) -> list[Pair]:
    """Return the `(parameter, gradient)` pairs that the user gave."""
    if isinstance(params_grads, Tensor) or not isinstance(params_grads, Iterable):
        raise TypeError(
            "params_grads must be a list of (parameter, gradient) pairs, "
            f"got {type(params_grads).__name__}"
        )
    pairs = []
    for at, pair in enumerate(params_grads):
        match pair:
            case [Tensor(), Tensor() as gradient] if is_outdated(gradient):
                raise ValueError(
                    f"params_grads[{at}] has a sparse gradient from before a clip or unscale_, "
                    "which left its result only in the parameter's grad. Pass (p, p.grad)."
                )
            case [Tensor() as parameter, (Tensor() | None) as gradient]:
                pairs.append((parameter, gradient))
            case _:
                parts = pair if isinstance(pair, list | tuple) else [pair]
                raise TypeError(
                    f"params_grads[{at}] must be a (parameter, gradient) pair of tensors, "
                    f"got ({', '.join(type(part).__name__ for part in parts)})"
                )
    return pairs


class GradientClip(ABC):
    """Bounds gradients by a lower and an upper limit, and perhaps by a norm."""

    norm_over: ClassVar[Literal["tensor", "all"] | None] = None

    @property
    @abstractmethod
    def limits(self) -> tuple[float, float]:
        """The lower and the upper limit."""

    @staticmethod
    @abstractmethod
    def clipped(g: Value, low: Value, high: Value, norm: Value) -> Value:
        """Return a gradient's element, clipped."""

    def __call__(self, params_grads: Iterable[Pair]) -> list[Pair]:
        """Return the `(parameter, gradient)` pairs with new, clipped gradients.

        The values are those that `grad_clip=` gives the update rule, rounded to each gradient's
        dtype. A parameter with `need_clip=False` keeps its gradient and does not count in a norm.
        Pairs without a gradient are left out. A sparse gradient stays sparse. As in Paddle, a
        global clip also leaves its result in `p.grad`, if that is the gradient that it was given.

        >>> w = dualopt.Parameter([0.0, 0.0])
        >>> clip = nn.ClipGradByGlobalNorm(2.5)
        >>> clip([(w, dualopt.to_tensor([3.0, 4.0]))])[0][1].tolist()
        [1.5, 2.0]
        """
        pairs = [(p, g) for p, g in listed_pairs(params_grads) if g is not None]
        chosen = {at: g for at, (p, g) in enumerate(pairs) if getattr(p, "need_clip", True)}
        keeps_zero = self.limits[0] <= 0 <= self.limits[1]
        sparse = rows_among([g for _, g in pairs]) if keeps_zero else {}
        chosen |= {at: rows.values for at, rows in sparse.items() if at in chosen}
        low, high = (Scalar(np.float64(limit)) for limit in self.limits)
        op = _BY_NORM if self.norm_over else _BY_VALUE
        norm: Tensor = high  # a clip by value does not read it
        if chosen and self.norm_over == "all":
            norm = global_norm(*chosen.values())
        for at, g in chosen.items():
            if self.norm_over == "tensor":
                norm = global_norm(g)
            (parameter, whole), new = pairs[at], apply(op, g, low, high, norm)
            if at in sparse:
                new = from_rows(sparse[at]._replace(values=new), whole._shape)
            pairs[at] = parameter, new
            if self.norm_over == "all" and leaves.gradients([parameter])[0] is whole:
                leaves.set_grad(parameter, new)
        return list(pairs)


@dataclass(frozen=True)
class ClipGradByValue(GradientClip):
    """Holds each element of a gradient between `min`, which is `-max` by default, and `max`."""

    max: float
    min: float | None = None

    def __post_init__(self) -> None:
        given = (self.max, self.max if self.min is None else self.min)
        if not all(isinstance(x, numbers.Real) for x in given) or not self.limits[0] <= self.max:
            raise ValueError(f"ClipGradByValue needs min <= max, got {self!r}")

    @property
    def limits(self) -> tuple[float, float]:
        return -self.max if self.min is None else self.min, self.max

    @staticmethod
    def clipped(g: Value, low: Value, high: Value, norm: Value) -> Value:
        return clip(g, low, high)


@dataclass(frozen=True)
class _NormClip(GradientClip):
    clip_norm: float

    def __post_init__(self) -> None:
        if not isinstance(self.clip_norm, numbers.Real) or not self.clip_norm > 0:
            raise ValueError(f"clip_norm must be a number above 0, got {self.clip_norm!r}")

    @property
    def limits(self) -> tuple[float, float]:
        return 0.0, self.clip_norm

    @staticmethod
    def clipped(g: Value, low: Value, high: Value, norm: Value) -> Value:
        # Dividing by an infinite norm would hide the fault behind a gradient of zeros.
        return g * where(isfinite(norm), where(norm > high, high / norm, 1.0), math.nan)


@dataclass(frozen=True)
class ClipGradByNorm(_NormClip):
    """Scales each gradient by `clip_norm / max(norm, clip_norm)`, with that gradient's norm."""

    norm_over = "tensor"


@checked
@dataclass(frozen=True)
class ClipGradByGlobalNorm(_NormClip):
    """Scales gradients by `clip_norm / max(norm, clip_norm)`, with the norm of them all.

    An optimizer's clip spans all of its groups that do not set a clip of their own.

    Args:
        group_name, auto_skip_clip: Paddle's. Each clip has a norm of its own whatever its name, and
            gradients within the limit always keep their bits, so neither changes a result.
    """

    group_name: str = field(default="default_group", repr=False, compare=False)
    auto_skip_clip: bool = field(default=False, repr=False, compare=False)
    norm_over = "all"


def _infer(g: Spec, *numbers: Spec) -> Inferred:
    if g.dtype not in FLOATS:
        raise TypeError(f"a gradient to clip must hold floats, got {g.dtype.name}")
    if any(number.shape or number.dtype != FLOAT64 for number in numbers):
        raise ValueError("the limits and the norm must be float64 scalars")
    return g.shape, g.dtype


_BY_VALUE = elementwise("clip_by_value", _infer, ClipGradByValue.clipped)
_BY_NORM = elementwise("clip_by_norm", _infer, _NormClip.clipped)
