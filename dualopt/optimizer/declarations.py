"""What an optimizer declares beside its rule: its hyperparameters and its accumulators."""

import math
import numbers
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from dualopt.eager.tensor import Tensor
from dualopt.graph.variable import Variable


@dataclass(frozen=True)
class Number:
    """A hyperparameter that the kernel reads at each step, so that changing it compiles nothing.

    Its value is a number, or a one-element tensor that is read at each step.

    Args:
        default: The value where none is given. None makes it required.
        at_least, above, at_most, below: The range that values must lie in.
        optional: Whether the rule gets None for as long as the value has always been 0, so that it
            can leave an accumulator out. The first other value traces the rule again.
    """

    default: float | None = None
    _: KW_ONLY
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    optional: bool = False

    def checked(self, name: str, value: Any) -> float | Tensor:
        """Return a value that the user gave, if it is valid."""
        if isinstance(value, Tensor):
            if isinstance(value, Variable):
                raise ValueError(f"{name} cannot be a program's variable: make it with to_tensor")
            if value.size != 1:
                raise ValueError(f"a tensor as {name} must hold one value, got {value!r}")
            self.checked(name, value.item())
            return value
        if value is None:
            raise ValueError(f"{name} must be a number, got None")
        if isinstance(value, bool) or not isinstance(value, float | numbers.Real):
            raise TypeError(f"{name} must be a number, got {value!r}")
        number = float(value)
        lowest = number >= _or(self.at_least, -math.inf) and number > _or(self.above, -math.inf)
        if not (
            lowest and number <= _or(self.at_most, math.inf) and number < _or(self.below, math.inf)
        ):
            raise ValueError(f"{name} must be in {self._range()}, got {value!r}")
        return number

    def _range(self) -> str:
        low = f"({_or(self.above, -math.inf):g}" if self.at_least is None else f"[{self.at_least:g}"
        high = f"{_or(self.below, math.inf):g})" if self.at_most is None else f"{self.at_most:g}]"
        return f"{low}, {high}"


def _or(bound: float | None, otherwise: float) -> float:
    return otherwise if bound is None else bound


@dataclass(frozen=True)
class Choice:
    """A flag, a count or a word that is chosen when tracing: the rule gets its Python value.

    Args:
        default: The value where none is given. Every value must have its type.
        at_least, at_most: The range of a count.
    """

    default: bool | int | str
    _: KW_ONLY
    at_least: int | None = None
    at_most: int | None = None

    def checked(self, name: str, value: Any) -> Any:
        """Return a value that the user gave, if it is valid."""
        plain: Any = value.item() if isinstance(value, np.generic) else value
        if type(plain) is not type(self.default):
            error = ValueError if value is None else TypeError
            raise error(f"{name} must be of type {type(self.default).__name__}, got {value!r}")
        if self.at_least is not None and int(plain) < self.at_least:
            raise ValueError(f"{name} must be at least {self.at_least}, got {value!r}")
        if self.at_most is not None and int(plain) > self.at_most:
            raise ValueError(f"{name} must be at most {self.at_most}, got {value!r}")
        return plain


@dataclass(frozen=True, kw_only=True)
class Accumulator:
    """State that a rule keeps for each parameter. One that the rule never touches takes no memory.

    Args:
        initial: Its first value: a number, or the name of a hyperparameter, such as "lr".
        nonnegative: A promise that it is never below zero, which gives 8-bit state one more bit.
        exact: Whether it stays 32-bit under `optim_bits=8`, as one must whose errors never fade.
            It may name the `Choice` that decides.
        scalar: Whether it is one float64 for the whole tensor, not one value for each element.
        history: The name of a `Choice` n. The accumulator then has n rows, of which step t reads
            and writes only row `(t - 1) % n`.
        sum_of: The accumulator with a history whose rows this one adds up. It is added up anew
            when loading rounds those rows to 8 bits.
    """

    initial: float | str = 0.0
    nonnegative: bool = False
    exact: bool | str = False
    scalar: bool = False
    history: str | None = None
    sum_of: str | None = None


RATE = Number(at_least=0)
