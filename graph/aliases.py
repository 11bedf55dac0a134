"""Gradients that share memory in eager mode, but not after a recorded branch or loop.

A `.grad` that a block may replace is a copy after it. That shows only if the user holds the tensor
that it was copied from, and then writes to one of the two and reads the other.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from dualopt.eager.tensor import Memory, Tensor


class Aliases:
    """The copies of those gradients that the user has read from a `.grad`, or put in one."""

    def __init__(self) -> None:
        self._copies: dict[Memory, list[Memory]] = {}
        self._originals: dict[Memory, set[Memory]] = defaultdict(set)
        self._others: dict[Memory, dict[Memory, int]] = defaultdict(dict)
        """For each memory, those that eager mode may have in its place, and since when."""

    def expose(self, gradient: Tensor) -> None:
        """Note that the user holds a gradient."""
        self._copies.setdefault(gradient._memory, [])
        self._originals[gradient._memory].add(gradient._memory)

    def copied(self, copy: Tensor, sources: Iterable[Tensor], since: int) -> None:
        """Note that a gradient is a copy of one of some others."""
        own = copy._memory
        for original in {m for x in sources for m in self._originals.get(x._memory, ())}:
            for other in (original, *self._copies[original]):
                if other is not own:
                    self._others[own][other] = self._others[other][own] = since
            self._copies[original].append(own)
            self._originals[own].add(original)

    def check(self, tensors: Iterable[Tensor], written: Mapping[Memory, int]) -> None:
        """Raise if one of these tensors has missed a write that eager mode would show in it."""
        for tensor in tensors if self._others else ():
            others = self._others.get(tensor._memory, {})
            if any(written.get(other, 0) > since for other, since in others.items()):
                raise RuntimeError(
                    "a .grad that a branch or a loop may replace is a copy after it, so a write to "
                    "it, or to a tensor that it shared memory with, does not reach the other. Read "
                    ".grad again after the cond or while_loop, and set it to a clone()."
                )
