"""Room for the numbers that rules report. It belongs to a plan, and is not saved."""

from collections.abc import Sequence

import numpy as np

from dualopt.eager.tensor import Tensor
from dualopt.kernels.launch import Array, Column, Words
from dualopt.optimizer.step.entries import Entries
from dualopt.optimizer.step.owners import PerMember
from dualopt.optimizer.step.slots import report_slot


class Reports:
    """Each report of each parameter of a plan. It is NaN until the plan has updated that one."""

    def __init__(self, entries: Entries) -> None:
        self._device = entries.device
        self._arrays: list[tuple[Sequence[str], Words, Array]] = []

    def columns(self, names: Sequence[str], positions: Words) -> dict[str, Column]:
        """Make room for the reports of the members at these positions, and return the addresses."""
        if not names:
            return {}
        array = self._device.upload(np.full((len(names), len(positions)), np.nan))
        self._arrays.append((names, positions, array))
        own = 8 * np.arange(len(positions))
        return {report_slot(k).name: self._device.address(row) + own for k, row in enumerate(array)}

    @property
    def tables(self) -> list[PerMember]:
        """The numbers, where they lie."""
        return [PerMember(array, positions) for _, positions, array in self._arrays]

    def taken(self) -> dict[str, dict[int, Tensor]]:
        """Return a copy of each number, by the report's name and the member's position."""
        found: dict[str, dict[int, Tensor]] = {}
        for names, positions, array in self._arrays:
            for name, row in zip(names, self._device.copy(array), strict=True):
                own = {int(at): Tensor(row[k, ...], self._device) for k, at in enumerate(positions)}
                found.setdefault(name, {}).update(own)
        return found
