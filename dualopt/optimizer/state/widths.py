"""How many bits each accumulator is kept in: what `optim_bits` asks for, and what can be had."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.definition import Definition

Widths: TypeAlias = tuple[tuple[str, int], ...]
"""The accumulators that have fewer than 32 bits."""


def is_exact(definition: Definition, name: str, options: Mapping[str, Any]) -> bool:
    """Return whether an accumulator keeps all its bits, whatever `optim_bits` says."""
    own, weights = definition.accumulators[name], definition.starts_as_weights(name)
    if own.scalar or own.per != "element" or own.shape is not None or weights:
        return True
    return bool(options[own.exact] if isinstance(own.exact, str) else own.exact)


def _fewest(declared: Accumulator, options: Mapping[str, Any]) -> int:
    if isinstance(declared.min_bits, int):
        return declared.min_bits
    return max((bits for choice, bits in declared.min_bits.items() if options[choice]), default=4)


def check_names(definition: Definition, options: Mapping[str, Any]) -> None:
    """Raise unless a dict of `optim_bits` names only accumulators that can have those bits."""
    given, rule = options["optim_bits"], definition.name
    for name, bits in given.items() if isinstance(given, Mapping) else ():
        if name not in definition.accumulators:
            known = list(definition.accumulators)
            raise ValueError(f"optim_bits names {name!r}, but {rule}'s accumulators are {known}")
        if bits < 32 and is_exact(definition, name, options):
            raise ValueError(
                f"optim_bits gives {name!r} {bits} bits, but {rule} needs it in full precision. "
                "Remove it from the dict."
            )


def asked_for(definition: Definition, options: Mapping[str, Any]) -> Widths:
    """Return a group's widths. One number yields to each `min_bits`, and a dict does not."""
    if (given := options["optim_bits"]) == 32:
        return ()
    declared = definition.accumulators
    names = [name for name in declared if not is_exact(definition, name, options)]
    if isinstance(given, Mapping):
        widths = {name: given.get(name, 32) for name in names}
    else:
        widths = {name: max(given, _fewest(declared[name], options)) for name in names}
    return tuple((name, bits) for name, bits in widths.items() if bits < 32)


def has_blocks(widths: Widths) -> bool:
    """Return whether some accumulator is coded block by block."""
    return any(bits < 16 for _, bits in widths)


def without_blocks(widths: Widths) -> Widths:
    """Return the widths for a tensor that cannot be cut into blocks."""
    return tuple((name, bits) for name, bits in widths if bits == 16)


def for_rows_of(size: int, widths: Widths) -> Widths:
    """Return the widths for blocks that start anew with each row, and so with a byte."""
    return tuple((name, max(bits, 8) if size % 2 else bits) for name, bits in widths)
