"""Holding calls to the names and keywords of the real CuPy, which imports without a driver."""

import inspect
import re
from functools import cache

import cupy

from tests.cuda.emulator.machine import RefusedError


def find(owner, name):
    """Return an attribute of something of CuPy's."""
    if hasattr(owner, name):
        return getattr(owner, name)
    if name.startswith("_"):
        raise AttributeError(name)
    raise RefusedError(f"CuPy has no {getattr(owner, '__name__', owner)}.{name}")


@cache
def _keywords(function):
    if isinstance(function, cupy.ufunc):
        return {"out", "casting", "dtype"}
    try:
        return set(inspect.signature(function).parameters)
    except ValueError:  # Cython puts the signature on the docstring's first line
        listed = re.match(r"[\w.]+\((.*)\)", function.__doc__)[1]
        return set(re.findall(r"(\w+)(?:: [^=,]+)? ?(?:=|,|$)", listed))


def check_keywords(function, name, given):
    if given and (unknown := set(given) - _keywords(function)):
        raise RefusedError(f"CuPy's {name} takes no {', '.join(sorted(unknown))}")
