"""Checking a step's gradients against their parameters, and finding their addresses."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

import numpy as np

from dualopt.eager.ops.lookups import bind_row_sums
from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Array, Words
from dualopt.optimizer.step.entries import Entries


class Located(NamedTuple):
    """Gradients of another library, which has checked that each lies as its parameter does."""

    addresses: list[int]
    scaling: tuple[int, ...] = ()
    """The addresses of that library's loss scale and overflow flag, if it scales."""


Gradients: TypeAlias = list[Array] | Located


class RowArrays(NamedTuple):
    """A sparse gradient: distinct ids, and a row for each. An id beyond the table has none."""

    ids: Array
    values: Array

    def dense(self, device: Device, shape: tuple[int, ...]) -> Array:
        """Return the gradient as a new array of its parameter's shape."""
        whole, width = device.empty(shape, self.values.dtype), self.values.shape[1]
        if whole.size:
            table = whole.reshape(-1, width)
            bind_row_sums(device, table, self.values, self.ids, to=table.shape)()
        return whole


SparseRows: TypeAlias = Mapping[Tensor, RowArrays]
"""Some parameters' sparse gradients. What `Gradients` has in their places is not read."""
ALL_DENSE: SparseRows = MappingProxyType({})


def some_of(gradients: Gradients, indices: Sequence[int]) -> Gradients:
    """Return the gradients at these indices."""
    if isinstance(gradients, list):
        return [gradients[at] for at in indices]
    return gradients._replace(addresses=[gradients.addresses[at] for at in indices])


def misfit_error() -> ValueError:
    """Return the error for gradients that the kernels would misread."""
    return ValueError(
        "the gradients no longer have their parameters' dtypes and device. After "
        "converting a model, compute its gradients, or record its program, again."
    )


class Selection:
    """The parameters that have a gradient in one step, and most often in the next.

    Args:
        planned: The positions of all the entries' members, in ascending order.
    """

    def __init__(self, entries: Entries, parameters: Sequence[Tensor], planned: Words) -> None:
        self._device, self._count = entries.device, len(planned)
        self._entries = [entries.by_parameter[parameter] for parameter in parameters]
        self._locate = self._device.locator([entry.dense for entry in self._entries])
        positions = [entry.target.member.position for entry in self._entries]
        self._positions = None if positions == planned.tolist() else planned.searchsorted(positions)

    def addresses(
        self, gradients: Gradients, rows: SparseRows, copies: list[Array]
    ) -> list[int] | Words:
        """Return each entry's gradient's address, or 0 for none, which the kernels skip.

        The addresses of an outside scaling follow. A strided gradient is copied,
        and the copy is appended to `copies`.
        """
        found: list[int] | Words | None
        scaling: tuple[int, ...] = ()
        if rows and isinstance(gradients, list):  # `Lists` has their addresses
            pairs = zip(self._entries, gradients, strict=True)
            gradients = [
                own.dense if own.target.member.parameter in rows else g for own, g in pairs
            ]
        if not isinstance(gradients, list):
            found, scaling = gradients
        elif (found := self._locate(gradients)) is None:
            found = self._checked(gradients, copies)
        if self._positions is None:
            return [*found, *scaling] if scaling else found
        spread = np.zeros(self._count + len(scaling), np.int64)
        spread[self._positions], spread[self._count :] = found, scaling
        return spread

    def _checked(self, gradients: list[Array], copies: list[Array]) -> list[int]:
        for (target, dense, _), gradient in zip(self._entries, gradients, strict=True):
            if gradient.dtype != dense.dtype:
                raise misfit_error()
            if gradient.shape != dense.shape:
                raise ValueError(
                    f"the gradient of {target.member.key!r} has shape {gradient.shape}, "
                    f"but the parameter has {dense.shape}"
                )
        found = self._device.addresses(gradients)
        if 0 in found:
            for at in [at for at, address in enumerate(found) if not address]:
                copies.append(self._device.copy(gradients[at]))
                found[at] = self._device.address(copies[-1]) or 1  # empty, but not missing
        return found
