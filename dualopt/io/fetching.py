"""Making batches from a dataset, in the same way in a worker and in the main process."""

from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from dualopt.eager.autocast import casting
from dualopt.eager.dispatch import EAGER, in_mode
from dualopt.eager.tracking import is_grad_enabled, tracked
from dualopt.io.collation import default_collate_fn
from dualopt.io.datasets import IterableDataset, rows_at_once
from dualopt.io.draws import own_stream
from dualopt.io.samplers import in_batches
from dualopt.kernels.settings import Scope


def eagerly(*others: Scope) -> Scope:
    """Return the scope in which data is prepared, whatever the training loop is in."""
    scopes = (in_mode(EAGER), casting(None), *others)
    return Scope(*(change for scope in scopes for change in scope.changes()))


class Task(NamedTuple):
    """A request for one batch."""

    key: int
    """The random key of the pass."""
    number: int
    """The batch's place in the pass, from 1."""
    indices: Any = None


class End:
    """What a stream gives once it has no more batches."""


class Recipe(NamedTuple):
    """What a batch is made from, and how.

    Attributes:
        is_batched: If not, a task has one index, and its sample is passed on alone.
        batch_size, drop_last: For a stream. Otherwise the sampler has seen to them.
    """

    dataset: Any
    collate_fn: Callable[[Any], Any] | None
    is_batched: bool
    batch_size: int
    drop_last: bool

    @property
    def is_stream(self) -> bool:
        """Whether the dataset has no indices."""
        return isinstance(self.dataset, IterableDataset)

    def collated(self, samples: Any) -> Any:
        """Return the batch for a list of samples, or for the one that is passed on alone."""
        if self.collate_fn is not None:
            return self.collate_fn(samples)
        return default_collate_fn(samples) if self.is_batched else samples


class Fetcher:
    """Does the tasks of one pass, in order. It keeps its place in a stream."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._stream: Iterator[Any] | None = None

    def __call__(self, task: Task) -> Any:
        """Return a task's batch, or an `End`."""
        try:
            return self._next(task) if self._recipe.is_stream else self._looked_up(task)
        except StopIteration as error:  # the training loop would take it for the end of the data
            raise RuntimeError("the dataset or collate_fn raised StopIteration") from error

    def _sample(self, index: Any) -> Any:
        try:
            return self._recipe.dataset[index]
        except Exception as error:
            error.add_note(f"This was raised for the dataset's sample {index!r:.80}.")
            raise

    def _looked_up(self, task: Task) -> Any:
        with eagerly(own_stream(task.key, task.number)):
            if not self._recipe.is_batched:
                return self._recipe.collated(self._sample(task.indices))
            if self._recipe.collate_fn is None:
                batch = rows_at_once(self._recipe.dataset, task.indices)
                if batch is not None:
                    return batch
            return self._recipe.collated([self._sample(index) for index in task.indices])

    def _next(self, task: Task) -> Any:
        if self._stream is None:
            scope = eagerly(own_stream(task.key, task.number), tracked(is_grad_enabled()))
            self._stream = _resumed_in(scope, _streamed(self._recipe))
        return next(self._stream, End())


def _streamed(recipe: Recipe) -> Generator[Any, None, None]:
    for samples in in_batches(recipe.dataset, recipe.batch_size, recipe.drop_last):
        yield recipe.collated(samples if recipe.is_batched else samples[0])


def _resumed_in(scope: Scope, batches: Generator[Any, None, None]) -> Iterator[Any]:
    """Pass batches on. A block that a stream yields from holds for it, and not for the loop."""
    try:
        while True:
            with scope:
                batch = next(batches, End)
                scope = Scope(*((setting, setting.get()) for setting, _ in scope.changes()))
            if batch is End:
                return
            yield batch
    finally:
        with scope:
            batches.close()
