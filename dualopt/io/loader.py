"""The loader: it takes a sampler's indices to batches of tensors, here or in worker processes."""

import itertools
import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, Self

from dualopt.eager.arguments import checked
from dualopt.eager.capturing import refuse_in_capture
from dualopt.eager.ops.creation import get_default_dtype
from dualopt.eager.tensor import Tensor
from dualopt.graph.variable import Variable
from dualopt.io.collation import on_device, with_leaves
from dualopt.io.datasets import IterableDataset, index_list, indexed
from dualopt.io.draws import new_key, own_stream
from dualopt.io.fetching import End, Fetcher, Recipe, Task, eagerly
from dualopt.io.pool import Pool
from dualopt.io.samplers import BatchSampler, RandomSampler, SequenceSampler
from dualopt.io.worker import Setup
from dualopt.kernels.places import PlaceLike, device_at
from dualopt.options import callback, count, one_of, positive, rate


def _one_place(places: Any) -> PlaceLike | None:
    listed = places if isinstance(places, list | tuple) else [places]
    if len(listed) != 1:
        raise ValueError(
            f"places must be one device, got {len(listed)}. For several, give each rank a loader "
            "with a DistributedBatchSampler."
        )
    return None if listed[0] is None else device_at(listed[0]).place


def _feed_names(feed_list: Any) -> list[str]:
    if not isinstance(feed_list, list | tuple) or not all(
        isinstance(x, Variable) for x in feed_list
    ):
        raise TypeError(
            f"feed_list must be a list of variables from static.data, got {feed_list!r:.80}. "
            "Pass batch_size and the other options by keyword."
        )
    return [x.name for x in feed_list]


def _listed_indices(indices: Any) -> list[Any]:
    if not isinstance(indices, Iterable):
        raise TypeError(
            f"batch_sampler must give lists of indices, got {indices!r}. "
            "Wrap a sampler in BatchSampler(sampler=..., batch_size=...)."
        )
    if not (listed := indices.tolist() if isinstance(indices, Tensor) else list(indices)):
        raise ValueError("batch_sampler gave a batch with no indices")
    index_list("a batch from batch_sampler", listed)
    return listed


@checked
class DataLoader:
    """Batches of a dataset as tensors. Each `for` loop over it, or over `loader()`, is one pass.

    The order, and dualopt's random numbers inside the dataset, follow `dualopt.seed`. Unless the
    dataset is a stream, they are the same with any number of workers.

    Args:
        dataset: An `IterableDataset`, or anything with `__getitem__` and `__len__`.
        feed_list, return_list: With `return_list=False`, a batch is `[{name: tensor}]` by the names
            of the variables in `feed_list`, which `Executor.run` takes as its `feed`.
        places: The device of the batches. By default, the current one when a pass begins.
        batch_sampler: Lists of indices, in place of `batch_size`, `shuffle` and `drop_last`.
        batch_size: With None, samples are passed on one by one, without a new axis.
        collate_fn: Makes a batch of a list of samples, in place of `default_collate_fn`. The arrays
            in its result become tensors.
        num_workers: How many processes make batches. With 0, this one does when they are asked for.
        use_buffer_reader, reader_buffer_size: Paddle's queue on the device. There is none here, and
            they change no result.
        prefetch_factor: How many batches each worker makes ahead.
        use_shared_memory: Whether large arrays come from workers in memory, not through a socket.
        timeout: How many seconds to wait for a worker's batch before raising. 0 waits for ever.
        worker_init_fn: Is called with the worker's number as each starts.
        persistent_workers: Whether workers that have finished a pass stay for the next.
        start_method: That of `multiprocessing`. By default "fork" on Linux, and else "spawn".

    >>> dataset = dualopt.io.TensorDataset([dualopt.ones([5, 3]), dualopt.arange(5)])
    >>> [(x.shape, y.tolist()) for x, y in dualopt.io.DataLoader(dataset, batch_size=3)]
    [([3, 3], [0, 1, 2]), ([2, 3], [3, 4])]
    """

    def __init__(
        self,
        dataset: Any,
        feed_list: Sequence[Tensor] | None = None,
        places: PlaceLike | Sequence[PlaceLike] | None = None,
        return_list: bool = True,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        batch_size: int | None = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        num_workers: int = 0,
        use_buffer_reader: bool = True,
        reader_buffer_size: int = 2,
        prefetch_factor: int = 2,
        use_shared_memory: bool = True,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
        persistent_workers: bool = False,
        *,
        start_method: str | None = None,
    ) -> None:
        is_stream = isinstance(dataset, IterableDataset)
        self.dataset = dataset if is_stream else indexed("dataset", dataset)
        names = None if feed_list is None else _feed_names(feed_list)
        if not return_list and names is None:
            raise ValueError("return_list=False needs feed_list, for the names of a batch's fields")
        self._names, self._place = None if return_list else names, _one_place(places)
        self.batch_size = None if batch_size is None else positive("batch_size", batch_size)
        self.drop_last, self.collate_fn = bool(drop_last), callback("collate_fn", collate_fn)
        if is_stream and (shuffle or batch_sampler is not None):
            raise ValueError(
                "an IterableDataset has its own order, so it takes neither shuffle nor "
                "batch_sampler. Shuffle in its __iter__."
            )
        if batch_sampler is not None:
            if batch_size not in (1, None) or shuffle or drop_last:
                raise ValueError("give batch_size, shuffle and drop_last to the batch_sampler")
            if not isinstance(batch_sampler, Iterable):
                raise TypeError(f"batch_sampler must be iterable, got {batch_sampler!r:.80}")
            self.batch_size = None
        elif batch_size is None and drop_last:
            raise ValueError("drop_last=True needs a batch_size")
        elif self.batch_size is not None and not is_stream:
            batch_sampler = BatchSampler(dataset, None, shuffle, self.batch_size, drop_last)
        self.batch_sampler: Any = batch_sampler
        self._sampler = None
        if batch_sampler is None and not is_stream:
            self._sampler = (RandomSampler if shuffle else SequenceSampler)(dataset)
        self.num_workers = count("num_workers", num_workers, 0)
        positive("reader_buffer_size", reader_buffer_size)
        self.prefetch_factor = positive("prefetch_factor", prefetch_factor)
        self.use_shared_memory, self.timeout = bool(use_shared_memory), rate("timeout", timeout)
        self.worker_init_fn = callback("worker_init_fn", worker_init_fn)
        self._persists, self._idle = bool(persistent_workers), list[Pool]()
        if start_method is not None:
            one_of("start_method", start_method, *multiprocessing.get_all_start_methods())
        self._start_method = start_method

    def _order(self) -> Any:
        return self._sampler if self.batch_sampler is None else self.batch_sampler

    def __len__(self) -> int:
        if (order := self._order()) is None:
            raise TypeError("a DataLoader over an IterableDataset has no length")
        return len(order)

    def __bool__(self) -> bool:
        return not isinstance(self._order(), Sized) or len(self) > 0

    def _tasks(self, key: int) -> Iterator[Task]:
        if (order := self._order()) is None:
            return (Task(key, number) for number in itertools.count(1))
        # Workers read ahead. A sampler's draws must not come between the model's any sooner.
        with (scope := eagerly(own_stream(key, 0))):
            remaining = iter(order)

        def tasks() -> Iterator[Task]:
            for number in itertools.count(1):
                with scope:
                    if (indices := next(remaining, End)) is End:
                        return
                    indices = _listed_indices(indices) if is_batched else indices
                yield Task(key, number, indices)

        is_batched = self.batch_sampler is not None
        return tasks()

    def _pool(self, recipe: Recipe, key: int) -> Pool:
        options = self.worker_init_fn, self.use_shared_memory, get_default_dtype()
        setup = Setup(recipe, self.num_workers, key, *options)
        while self._idle:
            if (pool := self._idle.pop()).serves(setup):
                return pool
        return Pool(setup, self._start_method)

    def _as_feed(self, batch: Any) -> Any:
        if (names := self._names) is None:
            return batch
        if isinstance(batch, dict) and set(names) <= set(batch):
            return [{name: batch[name] for name in names}]
        fields = batch if isinstance(batch, list | tuple) else [batch]
        if isinstance(batch, dict) or len(fields) != len(names):
            found = (
                f"the keys {list(batch)}" if isinstance(batch, dict) else f"{len(fields)} fields"
            )
            raise ValueError(f"feed_list has the variables {names}, but a batch has {found}")
        return [dict(zip(names, fields, strict=True))]

    def __iter__(self) -> "_Pass":
        key, device = new_key(), device_at(self._place)
        is_batched = self.batch_sampler is not None or self.batch_size is not None
        size = self.batch_size or 1
        recipe = Recipe(self.dataset, self.collate_fn, is_batched, size, self.drop_last)
        tasks = self._tasks(key)

        def deliver(batch: Any) -> Any:
            with eagerly():
                return self._as_feed(with_leaves(batch, lambda leaf: on_device(leaf, device)))

        if not self.num_workers:
            made = map(Fetcher(recipe), tasks)
            return _Pass(self, itertools.takewhile(lambda x: not isinstance(x, End), made), deliver)
        pool = self._pool(recipe, key)
        try:
            batches = pool.batches(tasks, self.prefetch_factor, self.timeout)
        except BaseException:
            pool.close()
            raise
        return _Pass(self, batches, deliver, pool)

    __call__ = __iter__

    def _keep(self, pool: Pool) -> None:
        if self._persists and not self._idle:
            self._idle.append(pool)
        else:
            pool.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": []}


class _Pass:
    """One pass over a loader. Its workers end with it, unless it is complete and they persist."""

    def __init__(
        self,
        loader: DataLoader,
        batches: Iterator[Any],
        deliver: Callable[[Any], Any],
        pool: Pool | None = None,
    ) -> None:
        self._loader, self._batches, self._deliver, self._pool = loader, batches, deliver, pool
        self._failed = False

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        refuse_in_capture("taking a batch", "Take it outside, and pass it in.")
        if self._failed:
            raise RuntimeError("an error has ended this pass over the DataLoader. Begin another.")
        try:
            if (batch := next(self._batches, End)) is not End:
                return self._deliver(batch)
        except BaseException:
            self._failed = True
            self.close()
            raise
        pool, self._pool = self._pool, None
        if pool is not None:
            self._loader._keep(pool)
        self.close()
        raise StopIteration

    def close(self) -> None:
        """End the pass and its workers now."""
        self._batches = iter(())
        if self._pool is not None:
            self._pool.close()
