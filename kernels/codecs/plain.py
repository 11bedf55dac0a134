"""The plain codecs, which keep each value as one item."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from dualopt.kernels.codecs import halves
from dualopt.kernels.codecs.codec import ArraySpec
from dualopt.kernels.dtypes import HALVES, UINT16, DType, compute_dtype
from dualopt.kernels.ir.access import load, size, store
from dualopt.kernels.ir.nodes import Level, Slot, Store
from dualopt.kernels.ir.shaped import array
from dualopt.kernels.ir.trace import Operand, Value, typed


@dataclass(frozen=True)
class _Exact:
    """A codec of one array of `dtype`, as `StateCodec` describes it."""

    name: str
    dtype: DType

    is_exact, by_rows = True, False

    def constant(self, value: float) -> dict[str, float]:
        return {"": value}

    def named(self, name: str) -> Self:
        return replace(self, name=name)

    def rounded(self, value: Value) -> Value:
        return value


@dataclass(frozen=True)
class PerTensor(_Exact):
    """One item for the whole tensor, or an array of them of shape `items`."""

    items: tuple[int, ...] = ()

    @property
    def arrays(self) -> dict[str, ArraySpec]:
        """The one array."""
        return {"": ArraySpec(self.dtype, "tensor", self.items)}

    def at(self, page: Operand, noise: Callable[[], Value]) -> Self:
        """Return itself: it has no pages."""
        return self

    def read(self) -> Value:
        """Return the first item."""
        return load(Slot(self.name, self.dtype), Level.TENSOR)

    def write(self, value: Operand) -> list[Store]:
        """Return the store that keeps `value` as the first item."""
        return [store(self.read(), value)]


@dataclass(frozen=True)
class Plain(_Exact):
    """One item of `dtype` for each element, from `offset` on. Half precision reads as float32."""

    offset: Operand = 0

    @property
    def arrays(self) -> dict[str, ArraySpec]:
        """The one array."""
        return {"": ArraySpec(self.dtype)}

    def at(self, page: Operand, noise: Callable[[], Value]) -> Self:
        """Return the codec of one of several tensors that lie end to end."""
        return replace(self, offset=page * size()) if isinstance(page, Value) or page else self

    @property
    def slot(self) -> Slot:
        """The slot of the array."""
        return Slot(self.name, UINT16 if self.dtype in HALVES else self.dtype)

    def stored(self) -> Value:
        """Return the item as it lies in memory."""
        return load(self.slot, Level.ELEMENT, self.offset)

    def encode(self, value: Operand) -> Value:
        """Return the item that stands for `value`."""
        rounded = typed(value, compute_dtype(self.dtype))
        return halves.narrow(rounded, self.dtype) if self.dtype in HALVES else rounded

    def read(self) -> Value:
        """Return the element's value."""
        return halves.widen(self.stored(), self.dtype) if self.dtype in HALVES else self.stored()

    def write(self, value: Operand) -> list[Store]:
        """Return the store that keeps `value`, rounded."""
        return [store(self.stored(), self.encode(value))]


@dataclass(frozen=True)
class OfShape(PerTensor):
    """An array of shape `items`, which a kernel reads and writes as a value of that shape."""

    def read(self) -> Value:
        """Return an item."""
        return array(self.name, self.dtype, self.items)


def rounded(value: Operand, dtype: DType) -> Value:
    """Return what `value` reads as once it has been stored as `dtype`."""
    item = Plain("", dtype).encode(value)
    return halves.widen(item, dtype) if dtype in HALVES else item
