"""Sparse gradients: a table's gradient, kept as the rows that were looked up.

A sparse gradient is a tensor of the table's shape, so code that knows nothing of rows reads the
right values. Its dense form is computed only if it is read: eager mode waits for the first read,
and a program prunes the op. Once it has been written to, it is a dense gradient like any other.
"""

import weakref
from collections.abc import Container, Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

from dualopt.eager.dispatch import EAGER, apply, apply_all, mode
from dualopt.eager.op import Inferred, Op
from dualopt.eager.ops.indexing import UNTAKE
from dualopt.eager.ops.lookups import bind_sparse_sums
from dualopt.eager.ops.slicing import concat
from dualopt.eager.shapes import Shape, Spec, count
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import INT64
from dualopt.kernels.launch import Array


class Rows(NamedTuple):
    """Distinct ids, and a row of values for each. A spare place has the table's size, and zeros."""

    ids: Tensor
    values: Tensor


def _infer_sums(g: Spec, ids: Spec, **attrs: int) -> list[Inferred]:
    places = count(ids.shape)
    return [((places,), INT64), ((places, g.shape[-1]), g.dtype)]


SPARSE_SUMS = Op("sparse_sums", _infer_sums, bind=bind_sparse_sums, several=True)

_living: dict[int, tuple[Rows, object]] = {}
"""The rows of each sparse gradient, by its `id`, and the weak reference that removes them."""


def _may_have_changed(gradient: Tensor) -> bool:
    return bool(gradient._memory.written) or gradient._memory.is_exported


class _Deferred(Tensor):
    """An eager sparse gradient, which makes its dense array when that is first asked for."""

    __slots__ = ("_dense", "_rows")

    def __init__(self, rows: Rows, shape: Shape) -> None:
        super().__init__(rows.values._data, rows.values._device)
        self._rows, self._shape, self._dense = rows, shape, None

    @property
    def _data(self) -> Array:
        if self._dense is None:
            ids, values = self._rows
            self._dense = EAGER.run(UNTAKE, (values, ids), {"to": self._shape}, None)._data
        return self._dense

    @_data.setter
    def _data(self, array: Array) -> None:
        self._dense = array

    def __reduce__(self) -> tuple[Any, ...]:
        if _may_have_changed(self):
            return Tensor.detach, (self.detach(),)
        return _registered_deferred, (self._rows, self._shape)


_Deferred.__name__ = Tensor.__name__  # what `repr` shows


def _registered(gradient: Tensor, rows: Rows) -> Tensor:
    key, forget = id(gradient), _living.pop
    _living[key] = rows, weakref.ref(gradient, lambda _: forget(key, None))
    return gradient


def _registered_deferred(rows: Rows, shape: Shape) -> Tensor:
    return _registered(_Deferred(rows, shape), rows)


def from_rows(rows: Rows, shape: Shape) -> Tensor:
    """Return the sparse gradient that has these rows, for a table of some shape."""
    if mode.get() is EAGER:
        return _registered_deferred(rows, shape)
    return _registered(apply(UNTAKE, rows.values, rows.ids, to=shape), rows)


_outdated = weakref.WeakValueDictionary[int, Tensor]()


def replaced(gradient: Tensor, rows: Rows) -> Tensor:
    """Return what takes a sparse gradient's place, where a dense one would change in place."""
    _outdated[id(gradient)] = gradient
    return from_rows(rows, gradient._shape)


def is_outdated(gradient: Tensor | None) -> bool:
    """Return whether a gradient has been `replaced`, and so has missed a change."""
    return id(gradient) in _outdated


def of_lookup(g: Tensor, ids: Tensor, shape: Shape, padding: int = -1) -> Tensor:
    """Return a table's sparse gradient, given that of the rows which `ids` looked up."""
    return from_rows(Rows(*apply_all(SPARSE_SUMS, g, ids, size=shape[0], padding=padding)), shape)


def rows_of(gradient: Tensor | None) -> Rows | None:
    """Return a gradient's rows, if it is sparse."""
    if gradient is None or (found := _living.get(id(gradient))) is None:
        return None
    is_dense = _may_have_changed(gradient) or mode.get().last_write(gradient._memory)
    return None if is_dense else found[0]


def rows_among(gradients: Sequence[Tensor | None]) -> dict[int, Rows]:
    """Return the rows of those gradients that are sparse, by their positions."""
    if not _living or _living.keys().isdisjoint(map(id, gradients)):
        return {}
    return {at: rows for at, g in enumerate(gradients) if (rows := rows_of(g)) is not None}


SOMETIMES_DENSE = (
    "a table gets a sparse gradient on one path through a branch or a loop, and a dense one on "
    "another. Look it up with sparse=False"
)


def added(a: Tensor, b: Tensor) -> Tensor:
    """Return the sum of two gradients, which is sparse if both are. The bits are the same."""
    first, second = (rows_of(a), rows_of(b)) if _living else (None, None)
    if first is None or second is None:
        if first is not second:
            dense, sparse = (a, b) if first is None else (b, a)
            mode.get().require(dense, SOMETIMES_DENSE, if_any=[sparse])
        return a + b
    ids, values = map(concat, zip(first, second, strict=True))
    return of_lookup(values, ids, a._shape)


def parts_of(gradient: Tensor) -> Sequence[Tensor]:
    """Return the tensors that hold a gradient: its ids and values, or else itself."""
    return rows_of(gradient) or [gradient]


Held: TypeAlias = tuple[Tensor, ...]
"""The tensors that hold a gradient, or none if there is no gradient."""


def held(gradient: Tensor | None) -> Held:
    """Return what holds a gradient as it is now."""
    return () if gradient is None else tuple(parts_of(gradient))


class Parts:
    """The tensors that hold some gradients, for a program that hands those to eager code."""

    def __init__(self, gradients: Sequence[Tensor]) -> None:
        self._shapes = [g._shape if rows_of(g) else None for g in gradients]
        self.tensors = [part for gradient in gradients for part in parts_of(gradient)]

    def joined(self, values: Iterable[Tensor]) -> list[Tensor]:
        """Return the gradients, given a value for each of `tensors`."""
        rest = iter(values)
        return [
            next(rest) if shape is None else from_rows(Rows(next(rest), next(rest)), shape)
            for shape in self._shapes
        ]

    def present(self, values: Iterable[Tensor], absent: Container[int]) -> list[Tensor | None]:
        """Do as `joined`, with None for a gradient whose tensors are at the `absent` positions."""
        firsts = accumulate((1 if shape is None else 2 for shape in self._shapes), initial=0)
        pairs = zip(self.joined(values), firsts, strict=False)
        return [None if at in absent else gradient for gradient, at in pairs]
