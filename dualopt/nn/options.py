"""Checks of the options that several layers take."""

import numbers
from typing import Any

from dualopt.eager.shapes import as_int


def positive(name: str, value: Any) -> int:
    """Return an integer of at least 1."""
    if (number := as_int(value, name)) < 1:
        raise ValueError(f"{name} must be at least 1, got {value!r}")
    return int(number)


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
