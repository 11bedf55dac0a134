"""A module's inputs: what they were bound as, the check of each batch, and the carried states."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dualopt.eager.ops.creation import constant, full, host_array
from dualopt.eager.tensor import Tensor
from dualopt.io import DataBatch, DataDesc
from dualopt.kernels.dtypes import FLOAT32, FLOAT64, FLOATS, DType
from dualopt.module.samples import joined, resized


def described(shapes: Any, what: str) -> dict[str, DataDesc]:
    """Return `DataDesc`s by name, from them or from `(name, shape)` pairs."""
    if not isinstance(shapes, list | tuple) or not all(
        isinstance(item, list | tuple) and len(item) == 2 for item in shapes
    ):
        raise TypeError(
            f"{what} must be a list of (name, shape) pairs or DataDescs, got {shapes!r}"
        )
    descs = (item if isinstance(item, DataDesc) else DataDesc(*item) for item in shapes)
    return {desc.name: desc for desc in descs}


def _array(given: Any) -> Any:
    return given.detach() if isinstance(given, Tensor) else host_array(given)


class Inputs:
    """The data, or the labels, of a module.

    Args:
        wide: Whether the network has float64 parameters. If not, float64 inputs become float32.
    """

    def __init__(self, kind: str, names: Sequence[str], wide: bool) -> None:
        self._kind, self._names, self._wide = kind, names, wide
        self.descs: list[DataDesc] = []

    def ordered(self, descs: Mapping[str, DataDesc]) -> list[DataDesc]:
        """Return descriptions in the order of the names, if they have those names."""
        if descs and set(descs) != set(self._names):
            raise ValueError(
                f"the {self._kind} is named {list(descs)}, but the module's {self._kind}_names are "
                f"{list(self._names)}"
            )
        return [descs[name] for name in self._names if descs]

    def _dtype(self, name: str, wanted: DType | None, given: DType) -> DType:
        if wanted is not None and given in FLOATS and wanted not in FLOATS:
            raise TypeError(f"{name!r} was bound as {wanted.name}, but the batch has {given.name}")
        dtype = given if wanted is None else wanted
        return FLOAT32 if dtype == FLOAT64 and not self._wide else dtype

    def read(self, given: Sequence[Any] | None, provided: Any) -> list[tuple[DataDesc, Any]]:
        """Return a batch's arrays in the order of the names, each with what it is to become."""
        if not given or not self._names:
            return []
        if len(given) != len(self._names):
            raise ValueError(
                f"the batch has {len(given)} {self._kind} arrays, but the module's "
                f"{self._kind}_names are {list(self._names)}"
            )
        own = described(provided or [], f"provide_{self._kind}")
        self.ordered(own)
        arrays, bound = (
            dict(zip(own or self._names, given, strict=True)),
            dict(zip(self._names, self.descs, strict=False)),
        )
        laid_out = {item.name for item in provided or [] if isinstance(item, DataDesc)}
        read = []
        for name in self._names:
            array = _array(arrays[name])
            desc = own[name] if name in laid_out else bound.get(name, DataDesc(name, array.shape))
            expected = own.get(name, desc).shape
            if len(expected) != array.ndim or (name in own and expected != tuple(array.shape)):
                raise ValueError(
                    f"{name!r} has shape {tuple(array.shape)}, but is described as {expected}"
                )
            wanted = desc.dtype if desc.dtype is not None else bound.get(name, desc).dtype
            dtype = self._dtype(name, wanted, array.dtype)
            read.append((DataDesc(name, array.shape, dtype, desc.layout), array))
        return read


def count_samples(descs: Sequence[DataDesc]) -> tuple[int, int]:
    """Return how many samples the inputs agree on, and their axis in the first that has any."""
    axes = [(desc, desc.batch_axis) for desc in descs if desc.batch_axis is not None]
    samples = {desc.name: desc.shape[axis] for desc, axis in axes}
    if len(set(samples.values())) != 1:
        raise ValueError(
            "all inputs must have the same number of samples (the N axis of their layouts), got "
            f"{samples}"
        )
    return next(iter(samples.values())), axes[0][1]


class States:
    """The inputs that keep their values from batch to batch. They start as zeros."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.descs: dict[str, DataDesc] = {}
        self._values: dict[str, Tensor | float] = dict.fromkeys(names, 0.0)

    def _checked(self, name: str, given: Any) -> tuple[DataDesc, Tensor]:
        known = self.descs.get(name)
        axis = 0 if known is None else known.batch_axis
        parts = given if isinstance(given, list | tuple) else [given]
        tensors = [p.detach().clone() if isinstance(p, Tensor) else constant(p) for p in parts]
        value = tensors[0] if axis is None else joined(tensors, axis)
        if known is None:
            return DataDesc(name, value.shape, value.dtype), value
        others = ([n for at, n in enumerate(s) if at != axis] for s in (value._shape, known.shape))
        if next(others) != next(others) or value.ndim != len(known.shape):
            raise ValueError(f"state {name!r} was bound as {known.shape}, got {value._shape}")
        return known, value if known.dtype is None else value.astype(known.dtype)

    def set(self, states: Sequence[Any] | None, value: float | None) -> None:
        """Take a tensor, or a list of the replicas', for each state; or one number for all."""
        if (states is None) == (value is None):
            raise ValueError("set_states takes either states or value")
        if states is None:
            if not isinstance(value, numbers.Real):
                raise TypeError(f"value must be a number, got {value!r}")
            self._values = dict.fromkeys(self.names, float(value))
            return
        if not isinstance(states, list | tuple) or len(states) != len(self.names):
            raise ValueError(f"states must be a list with an item for each of {list(self.names)}")
        for name, checked in zip(
            self.names, list(map(self._checked, self.names, states)), strict=True
        ):
            self.descs[name], self._values[name] = checked

    def read(self, samples: int) -> list[tuple[DataDesc, Any]]:
        """Return each state for a batch of so many samples. Samples that it lacks are zeros."""
        read = []
        for name, value in self._values.items():
            if name not in self.descs:
                raise RuntimeError(
                    f"the shape of state {name!r} is unknown: list it in bind's data_shapes, "
                    "or call set_states(states=...)"
                )
            desc = self.descs[name]
            tensor = value if isinstance(value, Tensor) else None
            if tensor is None:
                shape = [samples if at == desc.batch_axis else n for at, n in enumerate(desc.shape)]
                tensor = full(shape, value, desc.dtype)
            elif desc.batch_axis is not None:
                tensor = resized(tensor, desc.batch_axis, samples)
            read.append((DataDesc(name, tensor.shape, tensor.dtype, desc.layout), tensor))
        return read


def shapes_in(batch: DataBatch, module: Any, like: Sequence[DataDesc]) -> tuple[Any, Any]:
    """Return the descriptions that a batch provides, or else its shapes, laid out `like` others."""
    layouts = {desc.name: (desc.dtype, desc.layout) for desc in like}

    def found(names: Sequence[str], arrays: Sequence[Any] | None) -> list[DataDesc]:
        pairs = zip(names, arrays or (), strict=False)
        return [DataDesc(name, np.shape(array), *layouts.get(name, ())) for name, array in pairs]

    return (
        batch.provide_data or found(module.data_names, batch.data),
        batch.provide_label or found(module.label_names, batch.label),
    )
