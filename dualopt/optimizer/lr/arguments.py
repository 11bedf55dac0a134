"""Checks of a schedule's arguments and state. Each returns the value as a plain Python one."""

import numbers
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

from dualopt.eager.tensor import Tensor
from dualopt.optimizer.declarations import Number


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


def word(name: str, value: Any, *allowed: str) -> str:
    """Return one of the allowed words."""
    if value not in allowed:
        raise ValueError(f"{name} must be one of {allowed}, got {value!r}")
    return str(value)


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
