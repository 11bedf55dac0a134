"""The validators of options. Each returns the value in its plain form, or names the fault."""

import math
import numbers
from collections.abc import Callable, Hashable, Iterable
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from dualopt.eager.arguments import checked
from dualopt.eager.shapes import as_int
from dualopt.eager.tensor import Tensor
from dualopt.graph.variable import Variable


@checked
@dataclass(frozen=True)
class Number:
    """A hyperparameter that the kernel reads at each step, so that changing it compiles nothing.

    Its value is a number, or a one-element tensor that is read at each step.

    Args:
        default: The value where none is given. None makes it required.
        at_least, above, at_most, below: The range that values must lie in. Infinity is in it only
            with `at_most=math.inf`.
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
            if isinstance(value, list | tuple) and any(isinstance(x, Tensor) for x in value):
                raise TypeError(
                    f"{name} must be a number, got a {type(value).__name__} of tensors. If those "
                    "are an optimizer's parameters, pass them by keyword, as parameters=."
                )
            raise TypeError(f"{name} must be a number, got {value!r}")
        number = float(value)
        lowest = number >= _or(self.at_least, -math.inf) and number > _or(self.above, -math.inf)
        highest = number < _or(self.below, math.inf) or number == self.at_most == math.inf
        if not (lowest and highest and number <= _or(self.at_most, math.inf)):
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
        default: The value where none is given. Without `check`, every value must have its type.
        at_least, at_most: The range of a count.
        check: For any other kind of value, such as a table. Given the name and a value, it raises,
            or returns the value in a hashable form that it accepts too.
    """

    default: Any
    _: KW_ONLY
    at_least: int | None = None
    at_most: int | None = None
    check: Callable[[str, Any], Hashable] | None = None

    def checked(self, name: str, value: Any) -> Any:
        """Return a value that the user gave, if it is valid."""
        if self.check is not None:
            return self.check(name, value)
        plain: Any = value.item() if isinstance(value, np.generic) else value
        if type(plain) is not type(self.default):
            error = ValueError if value is None else TypeError
            raise error(f"{name} must be of type {type(self.default).__name__}, got {value!r}")
        if self.at_least is not None and plain < self.at_least:
            raise ValueError(f"{name} must be at least {self.at_least}, got {value!r}")
        if self.at_most is not None and plain > self.at_most:
            raise ValueError(f"{name} must be at most {self.at_most}, got {value!r}")
        return plain


RATE = Number(at_least=0)


def real(name: str, value: Any, **bounds: Any) -> float:
    """Return a finite number that lies within `bounds`, which are those of `Number`."""
    if isinstance(value, Tensor):
        raise TypeError(f"{name} must be a number, got a tensor: pass its .item()")
    return float(Number(**bounds).checked(name, value))


def rate(name: str, value: Any) -> float:
    """Return a number that is not negative."""
    return real(name, value, at_least=0)


def count(name: str, value: Any, at_least: int = 1) -> int:
    """Return an integer of at least `at_least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < at_least:
        raise ValueError(f"{name} must be at least {at_least}, got {value!r}")
    return int(value)


def positive(name: str, value: Any) -> int:
    """Return a size of at least 1, which may be given as a 0-d array or tensor too."""
    return count(name, as_int(value, name))


def position(name: str, value: Any) -> float:
    """Return an epoch, which may be fractional. An integer stays one."""
    number = real(name, value, at_least=0)
    return int(value) if isinstance(value, numbers.Integral) else number


def each(name: str, values: Any, check: Callable[[str, Any], float]) -> list[float]:
    """Return a list whose items have all passed `check`."""
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of numbers, got {values!r}")
    return [check(f"{name}[{at}]", value) for at, value in enumerate(values)]


def rising(name: str, values: Any) -> list[float]:
    """Return a list of epochs, each later than the one before."""
    epochs = each(name, values, position)
    if any(first >= second for first, second in pairwise(epochs)):
        raise ValueError(f"{name} must be strictly increasing, got {epochs}")
    return epochs


def flag(name: str, value: Any) -> bool:
    """Return True or False."""
    if value not in (False, True):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def function(name: str, value: Callable[[Any], float]) -> Callable[[Any], float]:
    """Return something that can be called."""
    if not callable(value):
        raise TypeError(f"{name} must be a function of one number, got {value!r}")
    return value


def callback(name: str, value: Callable[[Any], Any] | None) -> Callable[[Any], Any] | None:
    """Return a function, or None."""
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function or None, got {value!r}")
    return value


def fraction(name: str, value: Any) -> float:
    """Return a number from 0 to 1."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be in [0, 1], got {value!r}")
    return float(value)


def one_of(name: str, value: Any, *allowed: str) -> str:
    """Return one of some words."""
    if value not in allowed:
        raise ValueError(f"{name} must be one of {list(allowed)}, got {value!r}")
    return str(value)


def refuse(option: str, value: Any, reason: str) -> None:
    """Raise if one of Paddle's options, which we do not have, is turned on."""
    if value:
        raise ValueError(f"{option}={value!r} is not supported: {reason}")
