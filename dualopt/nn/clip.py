"""Gradient clips. An optimizer applies its `grad_clip` inside the update, and leaves `p.grad`."""

import math
import numbers
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

from dualopt.kernels.ir.trace import Value, clip, isfinite, where


class GradientClip(ABC):
    """A way to bound gradients, by run-time limits and perhaps a norm."""

    norm_over: ClassVar[Literal["tensor", "all"] | None] = None

    @property
    @abstractmethod
    def limits(self) -> tuple[float, float]:
        """The lower and the upper limit."""

    @staticmethod
    @abstractmethod
    def clipped(g: Value, low: Value, high: Value, norm: Value) -> Value:
        """Return a gradient's element, clipped."""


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


@dataclass(frozen=True)
class ClipGradByGlobalNorm(_NormClip):
    """Scales gradients by `clip_norm / max(norm, clip_norm)`, with the norm of them all.

    An optimizer's clip spans all of its groups that do not set a clip of their own.
    """

    norm_over = "all"
