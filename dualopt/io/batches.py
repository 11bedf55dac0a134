"""Batches for a `Module`: their descriptions, and an iterator over arrays in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import EAGER, in_mode
from dualopt.eager.ops.creation import host_array
from dualopt.eager.ops.random import randperm
from dualopt.eager.shapes import as_shape
from dualopt.kernels.cpu.device import CPU
from dualopt.kernels.device import HostArray
from dualopt.kernels.dtypes import DType, DTypeLike, as_dtype
from dualopt.kernels.places import making_on
from dualopt.options import one_of, positive


class _Pair(NamedTuple):
    name: str
    shape: tuple[int, ...]


class DataDesc(_Pair):
    """The pair `(name, shape)` of an input, with its dtype and layout as attributes.

    Args:
        dtype: With None, that of the first batch.
        layout: A letter for each axis, of which "N" marks the samples. An input without one goes
            whole to each replica.

    >>> dualopt.io.DataDesc("words", (35, 8), "int64", "TN").batch_axis
    1
    """

    dtype: DType | None
    layout: str

    def __new__(
        cls, name: str, shape: Sequence[int], dtype: DTypeLike | None = None, layout: str = "NCHW"
    ) -> Self:
        if not isinstance(name, str) or not isinstance(layout, str):
            raise TypeError(f"name and layout must be strings, got {name!r} and {layout!r}")
        desc = super().__new__(cls, name, as_shape(shape))
        desc.dtype, desc.layout = None if dtype is None else as_dtype(dtype), layout
        if layout.find("N") >= len(desc.shape):
            raise ValueError(
                f"{name!r} has shape {desc.shape}, and no axis for the N of {layout!r}"
            )
        return desc

    @property
    def batch_axis(self) -> int | None:
        """The axis of the samples, if there is one."""
        return self.layout.index("N") if "N" in self.layout else None

    def __repr__(self) -> str:
        return f"DataDesc[{self.name}, {self.shape}, {self.dtype}, {self.layout}]"


@dataclass(eq=False)
class DataBatch:
    """One batch.

    Args:
        data, label: Lists of NumPy arrays or tensors.
        pad: How many samples at the end only fill the batch up.
        index: Each sample's number in the data set.
        bucket_key: Which of a `BucketingModule`'s networks takes the batch.
        provide_data, provide_label: The arrays' descriptions, where they differ between batches.
    """

    data: Sequence[Any]
    label: Sequence[Any] | None = None
    pad: int | None = None
    index: Any = None
    bucket_key: Any = None
    provide_data: Sequence[Any] | None = None
    provide_label: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        for name, given in (
            ("data", self.data),
            ("label", [] if self.label is None else self.label),
        ):
            if not isinstance(given, list | tuple):
                raise TypeError(f"{name} must be a list of arrays, got {type(given).__name__}")


def _named_arrays(given: Any, name: str) -> dict[str, HostArray]:
    if isinstance(given, list | tuple) and all(hasattr(item, "dtype") for item in given):
        names = [name] if len(given) == 1 else [f"_{at}_{name}" for at in range(len(given))]
        given = dict(zip(names, given, strict=True))
    elif not isinstance(given, Mapping):
        given = {} if given is None else {name: given}
    return {key: host_array(array) for key, array in given.items()}


class NDArrayIter:
    """Batches of arrays that lie in memory. `reset()` starts the next pass.

    Args:
        data, label: An array, a list of arrays, or a dict of them by name.
        shuffle: Whether each pass has a new order, drawn from dualopt's generator.
        last_batch_handle: What becomes of the samples that fill no batch. "pad" fills the batch up
            from the start and sets its `pad`, "discard" leaves them out, and "roll_over" puts
            them first in the next pass.
        layout: As in `DataDesc`, for all the arrays.

    >>> batches = dualopt.io.NDArrayIter(np.arange(5), batch_size=2)
    >>> [(batch.data[0].tolist(), batch.pad) for batch in batches]
    [([0, 1], 0), ([2, 3], 0), ([4, 0], 1)]
    """

    @checked
    def __init__(
        self,
        data: Any,
        label: Any = None,
        batch_size: int = 1,
        shuffle: bool = False,
        last_batch_handle: str = "pad",
        data_name: str = "data",
        label_name: str = "label",
        layout: str = "NCHW",
    ) -> None:
        self._data, self._label = _named_arrays(data, data_name), _named_arrays(label, label_name)
        self.batch_size, self._shuffles = positive("batch_size", batch_size), bool(shuffle)
        self._last = one_of("last_batch_handle", last_batch_handle, "pad", "discard", "roll_over")
        if not self._data or "N" not in layout:
            raise ValueError("an iterator needs at least one data array, and an N in its layout")
        self._axis, self._layout = layout.index("N"), layout
        self.provide_data, self.provide_label = map(self._described, (self._data, self._label))
        samples = {k: a.shape[self._axis] for k, a in (*self._data.items(), *self._label.items())}
        if len(set(samples.values())) > 1:
            raise ValueError(f"all arrays must have the same number of samples, got {samples}")
        self._samples = next(iter(samples.values()))
        if self._last == "discard" and self._samples < self.batch_size:
            raise ValueError(
                f"{self._samples} samples fill no batch of {batch_size}, so all would go"
            )
        self.hard_reset()

    def _described(self, arrays: Mapping[str, HostArray]) -> list[DataDesc]:
        descs = [DataDesc(name, a.shape, a.dtype, self._layout) for name, a in arrays.items()]
        shapes = ((*s[: self._axis], self.batch_size, *s[self._axis + 1 :]) for _, s in descs)
        return [DataDesc(d.name, s, d.dtype, d.layout) for d, s in zip(descs, shapes, strict=True)]

    def hard_reset(self) -> None:
        """Start a pass, without the samples that the last one left over."""
        self._left_over: list[int] = []
        self.reset()

    def reset(self) -> None:
        """Start a pass."""
        self._order: HostArray | None = None  # drawn with the first batch, so resets draw nothing
        self._at = 0

    def _new_order(self) -> HostArray:
        order: HostArray = np.arange(self._samples)
        if self._shuffles:
            with in_mode(EAGER), making_on(CPU):
                order = randperm(self._samples).numpy()
        return np.concatenate([np.array(self._left_over, order.dtype), order])

    def __len__(self) -> int:
        samples = self._samples + len(self._left_over) if self._order is None else len(self._order)
        return -(-samples // self.batch_size) if self._last == "pad" else samples // self.batch_size

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> DataBatch:
        if self._order is None:
            self._order = self._new_order()
        index = self._order[self._at : self._at + self.batch_size]
        pad = self.batch_size - len(index)
        if not len(index) or (pad and self._last != "pad"):
            self._left_over = index.tolist() if self._last == "roll_over" else []
            raise StopIteration
        self._at += self.batch_size
        index = np.concatenate([index, np.resize(self._order, pad)])
        data, label = (
            [a.take(index, self._axis) for a in x.values()] for x in (self._data, self._label)
        )
        return DataBatch(data, label, pad, index, None, self.provide_data, self.provide_label)

    next = __next__

    def state_dict(self) -> dict[str, Any]:
        """Return what one pass hands to the next."""
        return {"left_over": list(self._left_over)}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Start a pass from what `state_dict` returned."""
        samples = state_dict.get("left_over") if isinstance(state_dict, Mapping) else None
        if not isinstance(samples, list) or any(
            sample not in range(self._samples) for sample in samples
        ):
            raise ValueError(f"this is no state of an iterator over {self._samples} samples")
        self._left_over = list(samples)
        self.reset()
