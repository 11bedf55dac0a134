"""What a worker process does: it answers each task with a batch or an error, until told to end.

Its main thread only computes. One thread reads tasks and another writes results, so the loader
never waits for a worker that is waiting for it.
"""

import gc
import os
import pickle
import random
import signal
import sys
import time
import traceback
from _thread import get_ident, start_new_thread
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from dualopt.eager.dispatch import EAGER, mode
from dualopt.eager.generator import seed
from dualopt.eager.ops.creation import set_default_dtype
from dualopt.eager.tensor import Tensor
from dualopt.io import channel
from dualopt.io.collation import with_leaves
from dualopt.io.fetching import Fetcher, Recipe, Task
from dualopt.io.worker_info import WorkerInfo, become
from dualopt.kernels.codecs.noise import derive
from dualopt.kernels.cpu.threads import set_num_threads
from dualopt.kernels.places import set_device

GRACE = 2.0
"""How many seconds a worker has to end by itself."""


@dataclass(frozen=True)
class Setup:
    """What all of a loader's workers start from."""

    recipe: Recipe
    count: int
    key: int
    init_fn: Callable[[int], Any] | None
    shares_memory: bool
    default_dtype: str

    def is_like(self, other: "Setup") -> bool:
        """Return whether workers would make the same batches for both, but for the key."""
        own, theirs = self.recipe, other.recipe
        return own.dataset is theirs.dataset and self._options() == other._options()

    def _options(self) -> tuple[Any, ...]:
        return self.recipe[1:], self.count, self.init_fn, self.default_dtype


def _rebuilt(kind: type[Exception], args: tuple[Any, ...]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    return error


@dataclass
class _Unconstructed:
    """Unpickles as a copy of an error, made without its `__init__`."""

    error: BaseException

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self.error), self.error.args), vars(self.error)


class Failure(NamedTuple):
    """An error in a worker. Not every exception survives pickling, so it has the text too."""

    pickled: bytes
    text: str

    @staticmethod
    def of(error: BaseException) -> "Failure":
        """Return the failure of an error that has just been caught."""
        pickled, survives = b"", False
        with suppress(Exception):  # unpickling calls the class with `args`, which may not fit it
            survives = str(pickle.loads(pickle.dumps(error))) == str(error)
        with suppress(Exception):
            pickled = pickle.dumps(error if survives else _Unconstructed(error))
        return Failure(pickled, "".join(traceback.format_exception(error)).rstrip())

    def as_error(self, worker: int) -> Exception:
        """Return the error to raise in the main process, of its own type if that can be."""
        error: Exception = RuntimeError("a DataLoader's worker raised an error")
        with suppress(Exception):
            error = pickle.loads(self.pickled)
        error.add_note(f"In the DataLoader's worker {worker}:\n{self.text}")
        return error


class _Ending:
    """SIGTERM's handler. It unwinds the main thread once, so that a dataset's cleanup runs."""

    has_begun = False

    def __call__(self, number: int, frame: object) -> None:
        if not self.has_begun:
            self.has_begun = True
            sys.exit(128 + number)


def _read(connection: Connection, tasks: SimpleQueue[bytes], main_thread: int) -> None:
    """Pass tasks on. Once the loader hangs up or dies, end the process, even in a slow sample."""
    with suppress(EOFError, OSError):
        while True:
            tasks.put(channel.receive(connection)[0])
    for _ in range(100):  # a signal that comes just before a blocking call does not interrupt it
        signal.pthread_kill(main_thread, signal.SIGTERM)
        time.sleep(GRACE / 100)
    os._exit(1)


def _write(connection: Connection, results: SimpleQueue[channel.Message]) -> None:
    try:
        while True:
            channel.send(connection, results.get())
    except ConnectionError:
        return
    except Exception:  # the loader would wait for the rest of the message
        traceback.print_exc()
        os._exit(1)


def _prepare(setup: Setup, number: int) -> None:
    set_device("cpu")
    set_num_threads(1)
    set_default_dtype(setup.default_dtype)
    mode.set(EAGER)
    become(WorkerInfo(number, setup.count, setup.recipe.dataset, setup.key % 2**32))
    own = derive(~setup.key % 2**64, number)
    seed(own)
    random.seed(own)
    np.random.seed(divmod(own, 2**32))
    if setup.init_fn is not None:
        setup.init_fn(number)


def _as_array(leaf: Any) -> Any:
    return leaf.numpy() if isinstance(leaf, Tensor) else leaf


def _answer(setup: Setup, number: int, tasks: SimpleQueue[bytes], put: Callable[..., None]) -> None:
    try:
        _prepare(setup, number)
        while True:
            task: Task = pickle.loads(tasks.get())
            if task.number == number + 1:  # this worker's first of a pass
                fetch = Fetcher(setup.recipe)
            put(channel.packed(with_leaves(fetch(task), _as_array), shares=setup.shares_memory))
    except Exception as error:
        put(channel.packed(Failure.of(error)))
    while True:
        tasks.get()


def serve(setup: Setup, number: int, connection: Connection, loaders_end: Connection) -> None:
    """Be a worker. Ctrl-C is for the main process, which then ends its workers."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, _Ending())
    signal.set_wakeup_fd(-1)
    gc.freeze()  # the main process's garbage may hold a GPU's memory, which a child must not free
    loaders_end.close()
    tasks, results = SimpleQueue[bytes](), SimpleQueue[channel.Message]()
    # `Thread.start` waits for the thread, and is not safe from the SIGTERM that it may send.
    start_new_thread(_write, (connection, results))
    start_new_thread(_read, (connection, tasks, get_ident()))
    _answer(setup, number, tasks, results.put)
