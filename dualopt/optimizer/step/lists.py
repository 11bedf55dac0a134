"""A plan's sparse gradients as lists of rows, and the words by which kernels find those."""

import numpy as np

from dualopt.kernels import listed_rows
from dualopt.kernels.copies import as_bits
from dualopt.kernels.dtypes import INT64
from dualopt.kernels.ir.access import WHOLE_SIZE
from dualopt.kernels.ir.nodes import ROW_SIZE
from dualopt.kernels.launch import Array, Column, Launch, Live, Words
from dualopt.optimizer.step.entries import Entries
from dualopt.optimizer.step.gradients import SparseRows, misfit_error
from dualopt.optimizer.step.signature import Sparsity, Target

_SLOTS = (listed_rows.IDS.name, listed_rows.VALUES, listed_rows.COUNT.name)


class Lists:
    """Some live words for each parameter whose gradient is sparse, after all the others.

    Args:
        planned: The positions of all the entries' members, in ascending order.
        first: How many live words come before.
    """

    def __init__(self, entries: Entries, planned: Words, first: int) -> None:
        self._device, self._entries = entries.device, entries
        self._sparse: dict[int, tuple[Target, Sparsity]] = {
            target.member.position: (target, target.sparsity)
            for target, _, _ in entries.by_parameter.values()
            if target.sparsity is not None
        }
        self.count = len(self._sparse)
        self._gradients = {at: int(planned.searchsorted(at)) for at in self._sparse}
        self._words = {at: first + len(_SLOTS) * k for k, at in enumerate(self._sparse)}
        self.tables: dict[int, Array] = {
            at: self._device.zeros(target.shard.tensor._data.shape, target.signature.gradient_dtype)
            for at, (target, _) in self._sparse.items()
            if not target.signature.sparse
        }
        """The dense gradient of each parameter that is updated whole. Between steps it is zero."""
        self._empty: dict[int, tuple[Array, Array]] = {
            at: (
                self._device.zeros((1,), INT64),
                self._device.zeros((1, own.width), target.signature.gradient_dtype),
            )
            for at, (target, own) in self._sparse.items()
        }
        """What kernels read in the place of a list with no rows."""

    def sizes(self, positions: Words) -> Words:
        """Return how many values there is room for in the lists of these members."""
        found = (self._sparse[at][1] for at in positions.tolist())
        return np.array([own.capacity * own.width for own in found], np.int64)

    def columns(self, positions: Words) -> dict[str, Column]:
        """Return the words of the lists of these members."""
        first = np.array([self._words[at] for at in positions.tolist()])
        columns: dict[str, Column] = {name: Live(first + k) for k, name in enumerate(_SLOTS)}
        widths = [self._sparse[at][1].width for at in positions.tolist()]
        return columns | {ROW_SIZE.name: np.array(widths, np.int64)}

    def spreading(self, *, undo: bool = False) -> list[Launch]:
        """Return the launches that fill the rows of `tables`, or that clear them."""
        launches = []
        for at, table in self.tables.items():
            own, kernel = np.array([at]), listed_rows.spreading(as_bits(table).dtype, undo=undo)
            where = {listed_rows.TABLE: self._device.address(table), WHOLE_SIZE.name: table.size}
            launches.append(Launch(kernel, self.sizes(own), {**self.columns(own), **where}))
        return launches

    def completed(self, live: list[int] | Words, rows: SparseRows) -> list[int]:
        """Return a step's live words with those of its sparse gradients."""
        words = live if isinstance(live, list) else live.tolist()
        words = [*words, *[0] * (len(_SLOTS) * self.count)]
        for parameter, arrays in rows.items():
            target = self._entries.by_parameter[parameter].target
            if arrays.values.dtype != target.signature.gradient_dtype:
                raise misfit_error()
            at, count = target.member.position, len(arrays.ids) if arrays.values.size else 0
            ids, values = self._device.starts(list(arrays if count else self._empty[at]))
            words[self._words[at] : self._words[at] + len(_SLOTS)] = ids, values, count
            table = self.tables.get(at)
            words[self._gradients[at]] = (
                values if table is None else self._device.address(table) or 1
            )
        return words
