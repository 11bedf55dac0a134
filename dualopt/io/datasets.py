"""Datasets: samples by index or as a stream, and datasets that are made of others."""

import math
import numbers
import operator
import warnings
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, Generic, TypeVar

import numpy as np

from dualopt.eager.tensor import Tensor
from dualopt.graph.variable import Variable
from dualopt.io.draws import host_generator
from dualopt.io.worker_info import get_worker_info
from dualopt.kernels.caller import users_frame
from dualopt.options import count, fraction, refuse

_Sample = TypeVar("_Sample")


class Dataset(Generic[_Sample]):
    """Samples by index. A subclass defines `__getitem__` and `__len__`.

    >>> class Squares(dualopt.io.Dataset):
    ...     def __getitem__(self, index):
    ...         return index, index**2
    ...     def __len__(self):
    ...         return 3
    >>> [y.tolist() for x, y in dualopt.io.DataLoader(Squares(), batch_size=2)]
    [[0, 1], [4]]
    """

    def __getitem__(self, index: Any) -> _Sample:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__(self, index)")


class IterableDataset(Dataset[_Sample]):
    """A stream of samples. A subclass defines `__iter__`.

    Each of a loader's workers iterates over its own copy, and must choose its share of the samples
    with `get_worker_info()`.

    >>> class Count(dualopt.io.IterableDataset):
    ...     def __iter__(self):
    ...         info = dualopt.io.get_worker_info()
    ...         return iter(range(info.id, 5, info.num_workers) if info else range(5))
    >>> [batch.tolist() for batch in dualopt.io.DataLoader(Count(), batch_size=3)]
    [[0, 1, 2], [3, 4]]
    """

    def __iter__(self) -> Iterator[_Sample]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__(self)")

    def __getitem__(self, index: Any) -> _Sample:
        raise TypeError(f"{type(self).__name__} is an IterableDataset, which has no indices")


def indexed(name: str, dataset: Any) -> Any:
    """Return a dataset that the user gave, if it has samples by index."""
    if isinstance(dataset, IterableDataset):
        raise TypeError(
            f"{name} must have samples by index, but {type(dataset).__name__} is an IterableDataset"
        )
    if not hasattr(dataset, "__getitem__") or isinstance(dataset, str | bytes):
        raise TypeError(
            f"{name} must have __getitem__, as a Dataset does, got {type(dataset).__name__}. "
            "For a stream, subclass IterableDataset."
        )
    return dataset


def _parts(name: str, given: Any) -> list[Any]:
    if isinstance(given, Dataset | Tensor | np.ndarray) or not isinstance(given, Iterable):
        raise TypeError(f"{name} must be a list, got a single {type(given).__name__}")
    if not (parts := list(given)):
        raise ValueError(f"{name} is empty")
    return parts


def _check_lengths(name: str, parts: Sequence[Any]) -> None:
    if len(set(lengths := [len(part) for part in parts])) > 1:
        raise ValueError(f"all {name} must have the same number of samples, got {lengths}")


class TensorDataset(Dataset[tuple[Any, ...]]):
    """Sample `i` is the tuple of row `i` of each of some tensors or arrays, which are not copied.

    >>> dataset = dualopt.io.TensorDataset([dualopt.ones([5, 3]), dualopt.arange(5)])
    >>> len(dataset), dataset[4][1].item()
    (5, 4)
    """

    def __init__(self, tensors: Sequence[Any]) -> None:
        self.tensors = _parts("tensors", tensors)
        for at, x in enumerate(self.tensors):
            if not isinstance(x, Tensor | np.ndarray) or isinstance(x, Variable):
                raise TypeError(
                    f"tensors[{at}] must be a tensor with values or an array, "
                    f"got {type(x).__name__}"
                )
            if not x.ndim:
                raise ValueError(f"tensors[{at}] has no axis for the samples")
        _check_lengths("tensors", self.tensors)

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        if get_worker_info() is not None:
            for x in self.tensors:
                if isinstance(x, Tensor) and not x._device.is_host:
                    raise RuntimeError(
                        f"a worker cannot read a TensorDataset on {x.place.name}. Give it arrays "
                        "or tensors on the CPU, or use num_workers=0."
                    )
        return tuple(x[index] for x in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset[_Sample]):
    """Sample `i` is `dataset[indices[i]]`."""

    def __init__(self, dataset: Dataset[_Sample], indices: Sequence[int]) -> None:
        self.dataset: Dataset[_Sample] = indexed("dataset", dataset)
        self.indices = index_list("indices", indices)

    def __getitem__(self, index: Any) -> _Sample:
        return self.dataset[self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


def index_list(name: str, indices: Any) -> Sequence[Any]:
    """Return indices that the user gave. Those in a tensor become an array's."""
    if isinstance(indices, Tensor):
        indices = indices.numpy()
    if isinstance(indices, np.ndarray) and (indices.ndim != 1 or indices.dtype.kind in "bf"):
        raise TypeError(
            f"{name} must be a vector of integers, got {indices.dtype} of shape "
            f"{list(indices.shape)}. For a mask, pass numpy.flatnonzero(mask)."
        )
    if not isinstance(indices, Sequence | np.ndarray):
        raise TypeError(f"{name} must be a list of indices, got {type(indices).__name__}")
    if len(indices) and isinstance(indices[0], bool | np.bool_):
        raise TypeError(f"{name} must be integers. For a mask, pass numpy.flatnonzero(mask).")
    return indices  # type: ignore[return-value]


class ConcatDataset(Dataset[_Sample]):
    """The samples of several datasets, one dataset after another.

    >>> dualopt.io.ConcatDataset([[10, 11], [12]])[-1]
    12
    """

    def __init__(self, datasets: Iterable[Dataset[_Sample]]) -> None:
        self.datasets = [indexed("each dataset", x) for x in _parts("datasets", datasets)]
        self.cumulative_sizes = list(accumulate(map(len, self.datasets)))

    def __getitem__(self, index: Any) -> _Sample:
        if not -len(self) <= (at := operator.index(index)) < len(self):
            raise IndexError(f"index {at} is out of range for {len(self)} samples")
        part = bisect_right(self.cumulative_sizes, at := at % len(self))
        sample: _Sample = self.datasets[part][at - (self.cumulative_sizes[part - 1] if part else 0)]
        return sample

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ComposeDataset(Dataset[tuple[Any, ...]]):
    """Sample `i` has the fields of sample `i` of each of some datasets, side by side.

    >>> dualopt.io.ComposeDataset([[(1, 2)], [3]])[0]
    (1, 2, 3)
    """

    def __init__(self, datasets: Iterable[Dataset[Any]]) -> None:
        self.datasets = [indexed("each dataset", x) for x in _parts("datasets", datasets)]
        _check_lengths("datasets", self.datasets)

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        samples = [dataset[index] for dataset in self.datasets]
        return tuple(chain(*(x if isinstance(x, list | tuple) else [x] for x in samples)))

    def __len__(self) -> int:
        return len(self.datasets[0])


class ChainDataset(IterableDataset[_Sample]):
    """The samples of several streams, one stream after another."""

    def __init__(self, datasets: Iterable[IterableDataset[_Sample]]) -> None:
        self.datasets = _parts("datasets", datasets)
        if others := [x for x in self.datasets if not isinstance(x, IterableDataset)]:
            raise TypeError(
                f"each dataset must be an IterableDataset, got {type(others[0]).__name__}. "
                "ConcatDataset joins those that have samples by index."
            )

    def __iter__(self) -> Iterator[_Sample]:
        return chain.from_iterable(self.datasets)


def _split_sizes(lengths: list[Any], total: int) -> list[int]:
    are_counts = all(isinstance(x, numbers.Integral) for x in lengths)
    if are_counts and sum(lengths) == total:
        return [count(f"lengths[{at}]", x, 0) for at, x in enumerate(lengths)]
    if not all(isinstance(x, numbers.Real) for x in lengths) or not math.isclose(sum(lengths), 1):
        raise ValueError(
            f"lengths must be integers that add up to the dataset's {total} samples, or fractions "
            f"that add up to 1, got {lengths}"
        )
    shares = [fraction(f"lengths[{at}]", x) for at, x in enumerate(lengths)]
    sizes = [math.floor(total * share / max(math.fsum(shares), 1)) for share in shares]
    wanted = [at for at, share in enumerate(shares) if share]
    for extra in range(total - sum(sizes)):
        sizes[wanted[extra % len(wanted)]] += 1
    if empty := [at for at in wanted if not sizes[at]]:
        warnings.warn(
            f"part {empty[0]} of the split is empty: the dataset has only {total} samples",
            stacklevel=users_frame()[1],
        )
    return sizes


def random_split(
    dataset: Dataset[_Sample], lengths: Sequence[float], generator: None = None
) -> list[Subset[_Sample]]:
    """Return random parts of a dataset that have each of its samples once.

    Args:
        lengths: Each part's number of samples, or its fraction. Fractions are rounded down, and the
            samples that are left go to the first parts.
        generator: Not supported: the split follows `dualopt.seed`.

    >>> [len(part) for part in dualopt.io.random_split(range(11), [0.8, 0.2])]
    [9, 2]
    """
    refuse("generator", generator, "call dualopt.seed before the split")
    total = len(indexed("dataset", dataset))
    sizes = _split_sizes(_parts("lengths", np.asarray(lengths).tolist()), total)
    order = host_generator().permutation(total).tolist()
    return [Subset(dataset, order[a:b]) for a, b in pairwise(accumulate(sizes, initial=0))]


def rows_at_once(dataset: Any, indices: Sequence[Any]) -> list[Any] | None:
    """Return a batch of a `TensorDataset`, or of a subset of one, by one lookup for each field."""
    lookup = type(dataset).__getitem__  # a subclass may transform each sample
    if lookup is Subset.__getitem__:
        return rows_at_once(dataset.dataset, [dataset.indices[at] for at in indices])
    if lookup is not TensorDataset.__getitem__:
        return None
    are_rows = all(type(at) is int or isinstance(at, np.integer) for at in indices)
    are_numbers = all(isinstance(x, Tensor) or x.dtype.kind in "biuf" for x in dataset.tensors)
    return list(dataset[np.array(indices, np.int64)]) if are_rows and are_numbers else None
