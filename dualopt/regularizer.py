"""Weight decay that is added to the gradient, after clipping and before the update rule."""

import math
import numbers
from abc import ABC, abstractmethod
from dataclasses import dataclass

from dualopt.kernels.ir.trace import Value, sign

__all__ = ["L1Decay", "L2Decay"]


@dataclass(frozen=True)
class Regularizer(ABC):
    """A penalty on a parameter, whose gradient is `coeff * slope(p)`."""

    coeff: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.coeff, numbers.Real) or not 0 <= self.coeff < math.inf:
            raise ValueError(f"a weight decay must be a number of at least 0, got {self.coeff!r}")

    @staticmethod
    @abstractmethod
    def slope(p: Value) -> Value:
        """Return the penalty's gradient for a coefficient of 1."""


@dataclass(frozen=True)
class L1Decay(Regularizer):
    """Adds `coeff * sign(p)` to the gradient."""

    @staticmethod
    def slope(p: Value) -> Value:
        return sign(p)


@dataclass(frozen=True)
class L2Decay(Regularizer):
    """Adds `coeff * p` to the gradient. A plain number as `weight_decay` means the same."""

    @staticmethod
    def slope(p: Value) -> Value:
        return p
