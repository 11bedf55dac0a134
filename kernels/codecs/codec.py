"""What a codec is. It is traced like a rule, so it fuses with any rule on any device."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Protocol, Self

from dualopt.kernels.dtypes import DType
from dualopt.kernels.ir.nodes import Store
from dualopt.kernels.ir.trace import Operand, Value
from dualopt.kernels.launch import count_blocks


class ArraySpec(NamedTuple):
    """An array with an item for each element, pair or block of a tensor, or one for all of it."""

    dtype: DType
    per: Literal["element", "pair", "block", "block of a row", "tensor"] = "element"
    leading: tuple[int, ...] = ()
    """The axes that come before those."""

    def shape(self, of_tensor: tuple[int, ...]) -> tuple[int, ...]:
        """Return the array's shape for a tensor of some shape."""
        if self.per == "pair":
            return (*self.leading, -(-math.prod(of_tensor) // 2))
        if self.per == "block":
            return (*self.leading, count_blocks(math.prod(of_tensor)))
        if self.per == "block of a row":
            return (*self.leading, of_tensor[0], count_blocks(math.prod(of_tensor[1:])))
        return (*self.leading, *(of_tensor if self.per == "element" else ()))


class Codec(Protocol):
    """A way to read an element from its slots, and to write it back."""

    def read(self) -> Value:
        """Return the element's value."""

    def write(self, value: Operand) -> list[Store]:
        """Return the stores that keep `value` as the element."""


class StateCodec(Codec, Protocol):
    """A codec that owns its arrays. Each lies in the slot `name` plus the array's suffix."""

    @property
    def name(self) -> str:
        """The slot of the main array, whose suffix is empty."""

    @property
    def arrays(self) -> Mapping[str, ArraySpec]:
        """The arrays, by suffix."""

    @property
    def is_exact(self) -> bool:
        """Whether a value reads back as it was written."""

    @property
    def by_rows(self) -> bool:
        """Whether its blocks start anew with each row, so that its kernels must too."""

    def constant(self, value: float) -> Mapping[str, Any]:
        """Return, by suffix, what broadcasts to each array of a tensor that is full of `value`."""

    def named(self, name: str) -> Self:
        """Return the same codec in other slots."""

    def at(self, page: Operand, noise: Callable[[], Value]) -> Self:
        """Return the codec of one of several tensors that lie end to end in the arrays.

        A codec that rounds at random calls `noise` for 32 random bits.
        """

    def rounded(self, value: Value) -> Value:
        """Return what `value` will read as, once it is written."""
