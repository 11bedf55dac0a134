"""Passes over a program's instructions. None of them changes a bit of any result."""

from collections.abc import Iterable, Sequence

from dualopt.eager.tensor import Tensor
from dualopt.graph.program import Instruction


def prune(instructions: Sequence[Instruction], fetches: Iterable[Tensor]) -> list[Instruction]:
    """Keep what a fetch or a write needs."""
    needed = set(fetches)
    kept = []
    for instruction in reversed(instructions):
        if instruction.result is None or instruction.result in needed:
            kept.append(instruction)
            needed.update(instruction.needs)
    return kept[::-1]
