"""What the codecs share that keep a code for each value, and a few numbers for each block."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np

from dualopt.kernels.codecs.codec import ArraySpec
from dualopt.kernels.dtypes import DType
from dualopt.kernels.ir.access import load, size, store, word
from dualopt.kernels.ir.nodes import BLOCK, ROW_SIZE, Level, Slot, Store
from dualopt.kernels.ir.trace import Operand, Value, quotient


@dataclass(frozen=True)
class Blockwise(ABC):
    """Values of `dtype`, as codes in the slot `name` and the blocks' numbers in one beside it.

    Attributes:
        noise: 32 random bits. Without them a value goes to the nearest code.
        page: Which of several tensors that lie end to end in the slots is meant.
        by_rows: Whether blocks start anew with each row.
    """

    name: str
    dtype: DType
    _: KW_ONLY
    noise: Value | None = None
    page: Operand = 0
    by_rows: bool = False

    is_exact = False

    @abstractmethod
    def _stored(self) -> tuple[Value, ...]:
        """Return the loads of the element's code and of its block's numbers."""

    @abstractmethod
    def _encode(self, value: Operand) -> tuple[Value, ...]:
        """Return what to store in those places."""

    @abstractmethod
    def _decode(self, code: Value, *block: Value) -> Value:
        """Return the value that they stand for."""

    def _for_blocks(self, dtype: DType, count: int) -> ArraySpec:
        return ArraySpec(dtype, "block of a row" if self.by_rows else "block", (count,))

    def _column(self, numbers: Sequence[Any]) -> Any:
        return np.array(numbers).reshape((-1, 1, 1) if self.by_rows else (-1, 1))

    def _of_block(self, suffix: str, dtype: DType, count: int) -> list[Value]:
        blocks, slot = (size() + (BLOCK - 1)) // BLOCK, Slot(self.name + suffix, dtype)
        if self.by_rows:
            rows = quotient(size(), word(ROW_SIZE))
            blocks = rows * ((word(ROW_SIZE) + (BLOCK - 1)) // BLOCK)
        return [load(slot, Level.BLOCK, blocks * (count * self.page + k)) for k in range(count)]

    def named(self, name: str) -> Self:
        """Return the same codec in other slots."""
        return replace(self, name=name)

    def at(self, page: Operand, noise: Callable[[], Value]) -> Self:
        """Return the codec of one of several tensors, which rounds at random."""
        return replace(self, noise=noise(), page=page)

    def read(self) -> Value:
        """Return the element's value."""
        return self._decode(*self._stored())

    def rounded(self, value: Operand) -> Value:
        """Return what `value` will read as, once it is written."""
        return self._decode(*self._encode(value))

    def write(self, value: Operand) -> list[Store]:
        """Return the stores of the element's code and of its block's numbers."""
        return [store(*pair) for pair in zip(self._stored(), self._encode(value), strict=True)]
