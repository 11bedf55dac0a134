"""A function is recorded again after its rule has returned, when a loop's variable has moved on."""

from contextlib import suppress
from functools import partial
from types import CellType, FunctionType
from typing import Any


def _is_local(function: FunctionType) -> bool:
    """A decorated function of a module has a closure too, but no rule can rebind that."""
    return "<locals>" in function.__qualname__


def as_of_now(value: Any, cells: dict[int, CellType] | None = None) -> Any:
    """Return a function whose closure keeps its present bindings, and any other value as it is.

    Args:
        cells: The copies made so far, by their originals' ids. A function may refer to itself.
    """
    copies = {} if cells is None else cells
    kept = partial(as_of_now, cells=copies)

    def copied(cell: CellType) -> CellType:
        if id(cell) not in copies:
            copies[id(cell)] = copy = CellType()
            with suppress(ValueError):  # the variable is not bound yet
                copy.cell_contents = kept(cell.cell_contents)
        return copies[id(cell)]

    if type(value) is partial:
        named = {name: kept(x) for name, x in value.keywords.items()}
        return partial(kept(value.func), *map(kept, value.args), **named)
    if not (isinstance(value, FunctionType) and value.__closure__ and _is_local(value)):
        return value
    closure = tuple(map(copied, value.__closure__))
    twin = FunctionType(
        value.__code__, value.__globals__, value.__name__, value.__defaults__, closure
    )
    twin.__kwdefaults__, twin.__dict__ = value.__kwdefaults__, value.__dict__
    return twin
