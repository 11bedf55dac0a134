"""What a dataset can learn about the worker process that it runs in."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class WorkerInfo:
    """One of a loader's workers."""

    id: int
    num_workers: int
    dataset: Any
    seed: int


_own: WorkerInfo | None = None


def become(info: WorkerInfo) -> None:
    """Mark this process as a worker."""
    global _own  # noqa: PLW0603
    _own = info


def get_worker_info() -> WorkerInfo | None:
    """Return None in the main process, and in a `DataLoader`'s worker its description.

    That has `id`, from 0, `num_workers`, the worker's copy of the `dataset`, and a 32-bit `seed`,
    which follows `dualopt.seed` and is the same in all of the loader's workers.

    >>> dualopt.io.get_worker_info() is None
    True
    """
    return _own
