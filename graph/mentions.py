"""What a user's function can get at, as far as its code names it."""

import dis
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from dualopt.eager.shapes import FreeDim
from dualopt.eager.tensor import Tensor


class Mentions(NamedTuple):
    """What a search from a function has found."""

    items: list[Any]
    """Each value that it came to, as often as it did, in a fixed order."""
    names: list[str]
    """The attributes that the code may read."""


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _of_function(function: FunctionType, names: set[str]) -> Iterator[Any]:
    """Yield a function's outer values, and add the attributes that it mentions to `names`."""
    for step in _instructions(function.__code__):
        if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"):
            yield function.__globals__.get(step.argval)
        elif step.opcode in (*dis.hasname, *dis.hasconst) and isinstance(step.argval, str):
            names.add(step.argval)  # a constant may be meant for getattr()
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the name is bound only later
            yield cell.cell_contents
    yield from (function.__defaults__, function.__kwdefaults__)


def _attributes(item: Any, names: set[str]) -> Iterator[Any]:
    """Yield an object's attributes of these names, without running any code of its own."""
    spaces = [*map(vars, (item if isinstance(item, type) else type(item)).__mro__)]
    with suppress(AttributeError):
        spaces.append(object.__getattribute__(item, "__dict__"))
    for value in (space[name] for space in spaces for name in sorted(names & space.keys())):
        if isinstance(value, MemberDescriptorType):
            with suppress(AttributeError, TypeError):  # the slot is empty, or `item` is its class
                yield value.__get__(item)
        elif not isinstance(item, ModuleType) or not callable(value):  # not all of a library
            yield value


def _parts(item: Any, names: set[str]) -> list[Any]:
    """Return what code can get from an item."""
    if isinstance(item, partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    if isinstance(item, property):
        return [item.fget]
    if isinstance(item, FunctionType):
        is_ours = str(item.__globals__.get("__name__")).partition(".")[0] == "dualopt"
        return [getattr(item, "__wrapped__", None)] if is_ours else [*_of_function(item, names)]
    if isinstance(item, list | tuple | set | deque | dict):
        return list(item.values() if isinstance(item, dict) else item)
    if item is None or isinstance(item, Tensor | FreeDim | str | int | float):
        return []
    return list(_attributes(item, names))


def mentions(function: Callable[..., Any]) -> Mentions:
    """Search a function's globals, closure and attributes, and those of what it may call."""
    names, known, items = {"__call__"}, 0, list[Any]()
    while known < len(names):
        known, seen, items = len(names), set[int](), [function]
        for item in items:
            if id(item) not in seen:
                seen.add(id(item))
                items += _parts(item, names)
    return Mentions(items, sorted(names))
