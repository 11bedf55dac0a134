"""Splitting a batch's samples among replicas, and concatenating what they return."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

from dualopt.eager.ops.creation import constant, to_tensor, zeros
from dualopt.eager.ops.slicing import concat
from dualopt.eager.ops.transfer import to
from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import DType
from dualopt.kernels.places import making_on


def samples_along(axis: int, span: slice) -> tuple[slice, ...]:
    """Return the index of some samples."""
    return (*[slice(None)] * axis, span)


def part(array: Any, axis: int | None, span: slice, dtype: DType, device: Device) -> Tensor:
    """Return a copy of some samples of an array or tensor, or of all if it has no such axis."""
    samples = array if axis is None else array[samples_along(axis, span)]
    if isinstance(samples, Tensor) and samples._device is device:
        return to_tensor(samples, dtype)
    return constant(samples, dtype, device.place)


def resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Return a tensor cut short along an axis, or filled up with zeros."""
    shape = tensor.shape
    if size <= shape[axis]:
        return tensor if size == shape[axis] else tensor[samples_along(axis, slice(size))]
    shape[axis] = size - shape[axis]
    with making_on(tensor._device):
        return concat([tensor, zeros(shape, tensor.dtype)], axis)


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Return tensors end to end, on the device of the first."""
    return parts[0] if len(parts) == 1 else concat([to(p, parts[0].place) for p in parts], axis)


def total(terms: Sequence[Tensor]) -> Tensor:
    """Return the sum of tensors, on the device of the first."""
    return reduce(lambda so_far, term: so_far + to(term, so_far.place), terms)


@dataclass(frozen=True)
class Deal:
    """Which samples of one batch each replica has.

    Attributes:
        size, real: The batch's samples with its padding, and without.
        axis: The axis of the samples in the first input.
    """

    spans: Sequence[slice]
    size: int
    real: int
    axis: int

    @classmethod
    def of(cls, size: int, real: int, dealt: int, axis: int, loads: Sequence[float]) -> "Deal":
        """Split the first `dealt` samples in proportion to the loads."""
        ends = [int(dealt * load / sum(loads) + 0.5) for load in accumulate(loads)]
        return cls([slice(*pair) for pair in pairwise([0, *ends[:-1], dealt])], size, real, axis)

    @property
    def samples(self) -> list[int]:
        """Each replica's number of samples."""
        return [span.stop - span.start for span in self.spans]

    def axis_of(self, parts: Sequence[Tensor]) -> int:
        """Return the axis of the samples in an output of the replicas that have samples."""
        sizes = [p._shape[self.axis : self.axis + 1] for p in parts]
        return self.axis if sizes == [(samples,) for samples in self.samples if samples] else 0

    def whole(self, parts: Sequence[Tensor], samples: int, axis: int | None = None) -> Tensor:
        """Join the busy replicas' parts, cut or filled to so many samples. Scalars are averaged."""
        dealt = self.spans[-1].stop
        if not parts[0].ndim:
            shares = (own / dealt for own in self.samples if own)
            terms = [p * share for p, share in zip(parts, shares, strict=True)]
            return total(terms)
        axis = self.axis_of(parts) if axis is None else axis
        whole = joined(parts, axis)
        return resized(whole, axis, whole._shape[axis] * samples // dealt)

    def like(self, whole: Any, parts: Sequence[Tensor]) -> list[Tensor]:
        """Undo `whole`: cut an array or tensor into tensors like the replicas' parts."""
        if tuple(whole.shape) != (wanted := self.whole(parts, self.size)._shape):
            raise ValueError(f"the gradient has shape {tuple(whole.shape)}, but needs {wanted}")
        if not parts[0].ndim:
            shares = (own / self.spans[-1].stop for own in self.samples if own)
            pairs = zip(parts, shares, strict=True)
            return [part(whole, None, slice(0), p.dtype, p._device) * share for p, share in pairs]
        axis = self.axis_of(parts)
        bounds = pairwise(accumulate((p._shape[axis] for p in parts), initial=0))
        pieces = zip(parts, bounds, strict=True)
        return [part(whole, axis, slice(*span), p.dtype, p._device) for p, span in pieces]
