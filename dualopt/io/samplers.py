"""Samplers: the order in which a dataset's indices come, and their grouping into batches."""

import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from importlib.util import find_spec
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np

from dualopt.eager.arguments import checked
from dualopt.io.datasets import IterableDataset, index_list
from dualopt.io.draws import host_generator
from dualopt.options import count, positive
from dualopt.parallel.world import world

_Item = TypeVar("_Item")


def _sized(name: str, dataset: Any) -> Any:
    if isinstance(dataset, IterableDataset):
        raise TypeError(f"{name} is an IterableDataset, which has no indices to sample")
    if isinstance(dataset, type):
        raise TypeError(f"{name} is the class {dataset.__name__}: pass an instance of it")
    if not isinstance(dataset, Sized):
        raise TypeError(f"{name} must define __len__, which {type(dataset).__name__} does not")
    return dataset


def in_batches(items: Iterable[_Item], size: int, drop_last: bool) -> Iterator[list[_Item]]:
    """Yield lists of `size` items, and a shorter one at the end unless `drop_last`."""
    remaining = iter(items)
    while len(batch := list(islice(remaining, size))) == size:
        yield batch
    if batch and not drop_last:
        yield batch


class Sampler(Generic[_Item]):
    """An order of indices. A subclass defines `__iter__`, and `__len__` for `len(loader)`."""

    def __init__(self, data_source: Any = None) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[_Item]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__(self)")


class SequenceSampler(Sampler[int]):
    """A dataset's indices, in order."""

    def __init__(self, data_source: Sized) -> None:
        super().__init__(_sized("data_source", data_source))

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


@checked
class RandomSampler(Sampler[int]):
    """A dataset's indices, in a new random order for each pass.

    Args:
        replacement: Whether each index is drawn on its own, so that it may come again.
        num_samples: How many indices a pass has. By default, as many as the dataset has samples.
        generator: An iterator of indices, which a pass takes in place of random ones.

    >>> sorted(dualopt.io.RandomSampler(range(4)))
    [0, 1, 2, 3]
    """

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Iterator[int] | None = None,
    ) -> None:
        super().__init__(_sized("data_source", data_source))
        if generator is not None and not isinstance(generator, Iterator):
            raise TypeError(
                f"generator must be an iterator of indices, got {type(generator).__name__}. "
                "To fix the random order, call dualopt.seed."
            )
        self.replacement, self.generator = bool(replacement), generator
        self._num_samples = None if num_samples is None else positive("num_samples", num_samples)
        self._available()

    def _available(self) -> int:
        if not (size := len(self.data_source)):
            raise ValueError("the dataset is empty, so there is nothing to draw")
        if self.num_samples > size and not self.replacement:
            raise ValueError(
                f"num_samples is {self.num_samples}, but the dataset has only {size} samples. "
                "Pass replacement=True to draw some again."
            )
        return size

    @property
    def num_samples(self) -> int:
        """How many indices a pass has."""
        return self._num_samples or len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        if self.generator is not None:
            return islice(self.generator, len(self))
        drawn = host_generator().choice(self._available(), len(self), self.replacement)
        return iter(list[int](drawn.tolist()))

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """Given indices, in a new random order for each pass."""

    def __init__(self, indices: Sequence[int]) -> None:
        super().__init__()
        self.indices = index_list("indices", indices)
        if not len(self):
            raise ValueError("indices is empty")

    def __iter__(self) -> Iterator[int]:
        return (self.indices[at] for at in host_generator().permutation(len(self)).tolist())

    def __len__(self) -> int:
        return len(self.indices)


@checked
class WeightedRandomSampler(Sampler[int]):
    """Indices, of which `i` is drawn with the probability `weights[i] / sum(weights)`.

    Args:
        weights: A vector, or a matrix, of whose rows each gives `num_samples` indices in turn.
        replacement: Whether an index may come again. If not, its weight drops out once it is drawn.

    >>> list(dualopt.io.WeightedRandomSampler([0, 2.5, 0], 3))
    [1, 1, 1]
    """

    def __init__(self, weights: Any, num_samples: int, replacement: bool = True) -> None:
        super().__init__()
        self.weights, self.replacement = weights, bool(replacement)
        self.num_samples = positive("num_samples", num_samples)
        self._probabilities()

    def _probabilities(self) -> Any:
        weights = np.asarray(self.weights, np.float64)
        if weights.ndim not in (1, 2) or not weights.size:
            raise ValueError(f"weights must be a vector or a matrix, got shape {[*weights.shape]}")
        if (bad := ~np.isfinite(weights) | (weights < 0)).any():
            raise ValueError(f"weights must be finite and not negative, got {weights[bad][0]}")
        rows = np.atleast_2d(weights)
        needed = 1 if self.replacement else self.num_samples
        if (found := np.count_nonzero(rows, axis=1).min()) < needed:
            raise ValueError(
                f"at least {needed} of the weights must be above 0 with "
                f"replacement={self.replacement}, but {found} are"
            )
        rows = rows / rows.max(1, keepdims=True)  # their sum could overflow
        return rows / rows.sum(1, keepdims=True)

    def __iter__(self) -> Iterator[int]:
        rows, draw = self._probabilities(), host_generator().choice
        drawn = [draw(len(row), self.num_samples, self.replacement, row) for row in rows]
        return iter(list[int](np.concatenate(drawn).tolist()))

    def __len__(self) -> int:
        return self.num_samples * math.prod(np.shape(self.weights)[:-1])


@checked
class BatchSampler(Sampler[list[int]]):
    """Lists of `batch_size` indices, from either a dataset or another sampler.

    Args:
        shuffle: Whether a dataset's indices come in a new random order for each pass.
        drop_last: Whether a last, shorter batch is left out.

    >>> list(dualopt.io.BatchSampler(range(5), batch_size=2))
    [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        dataset: Sized | None = None,
        sampler: Iterable[int] | None = None,
        shuffle: bool = False,
        batch_size: int = 1,
        drop_last: bool = False,
    ) -> None:
        if (dataset is None) == (sampler is None):
            raise ValueError("a BatchSampler takes exactly one of dataset and sampler")
        if isinstance(dataset, Sampler):  # its length alone would count, and not its order
            raise TypeError(f"pass the {type(dataset).__name__} as sampler=, not as the dataset")
        if sampler is None:
            sampler = (RandomSampler if shuffle else SequenceSampler)(_sized("dataset", dataset))
        elif shuffle:
            raise ValueError("shuffle=True goes with a dataset: a sampler has its own order")
        elif not isinstance(sampler, Iterable):
            raise TypeError(f"sampler must be iterable, got {type(sampler).__name__}")
        super().__init__(dataset)
        self.sampler: Any = sampler
        self.batch_size = positive("batch_size", batch_size)
        self.shuffle, self.drop_last = bool(shuffle), bool(drop_last)

    def __iter__(self) -> Iterator[list[int]]:
        return in_batches(iter(self.sampler), self.batch_size, self.drop_last)

    def _batches_of(self, samples: int) -> int:
        return samples // self.batch_size if self.drop_last else -(-samples // self.batch_size)

    def __len__(self) -> int:
        return self._batches_of(len(self.sampler))


@checked
class DistributedBatchSampler(BatchSampler):
    """One rank's batches: its part of each batch of `batch_size * num_replicas` indices.

    The first indices are repeated to give all ranks equally many. The order is Paddle's.

    Args:
        num_replicas, rank: By default, those of `dualopt.distributed`.
        shuffle: Whether each pass has a new order. All ranks must agree on it, so it follows from
            `seed` and the number of the pass, and not from `dualopt.seed`.

    >>> list(dualopt.io.DistributedBatchSampler(range(7), 2, num_replicas=2, rank=1))
    [[2, 3], [6, 0]]
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
        *,
        seed: int = 0,
    ) -> None:
        super().__init__(dataset, None, False, batch_size, drop_last)
        self.dataset, self.shuffle, self.epoch = dataset, bool(shuffle), 0
        self.seed = count("seed", seed, 0)
        if num_replicas is None or rank is None:
            own, size = (world().rank, world().size) if find_spec("mpi4py") else (0, 1)
            num_replicas = size if num_replicas is None else num_replicas
            rank = own if rank is None else rank
        self.nranks, self.local_rank = (
            positive("num_replicas", num_replicas),
            count("rank", rank, 0),
        )
        if self.local_rank >= self.nranks:
            raise ValueError(f"rank must be below num_replicas, {self.nranks}, got {rank}")

    @property
    def num_samples(self) -> int:
        """How many indices each rank gets in a pass, before `drop_last`."""
        return -(-len(self.dataset) // self.nranks)

    @property
    def total_size(self) -> int:
        """How many all ranks get together."""
        return self.num_samples * self.nranks

    def set_epoch(self, epoch: int) -> None:
        """Give the next pass its number, as on resuming. Each shuffled pass counts one on."""
        self.epoch = count("epoch", epoch, 0)

    def __iter__(self) -> Iterator[list[int]]:
        order = np.resize(np.arange(len(self.dataset)), self.total_size)
        if self.shuffle:  # RandomState's numbers are the same in every release of NumPy
            words = [*divmod(self.seed % 2**64, 2**32), self.epoch]
            np.random.RandomState(words if self.seed else self.epoch).shuffle(order)
            self.epoch += 1
        full, rest = np.split(order, [order.size - order.size % (self.batch_size * self.nranks)])
        own = full.reshape(-1, self.nranks, self.batch_size)[:, self.local_rank].ravel().tolist()
        own += np.split(rest, self.nranks)[self.local_rank].tolist()
        return in_batches(own, self.batch_size, self.drop_last)

    def __len__(self) -> int:
        return self._batches_of(self.num_samples)
