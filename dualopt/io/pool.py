"""A loader's workers, seen from the main process: starting them, feeding them and ending them."""

import math
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

from dualopt.io import channel
from dualopt.io.fetching import End, Task
from dualopt.io.worker import GRACE, Failure, Setup, serve
from dualopt.kernels.caller import users_frame
from dualopt.kernels.interrupts import uninterrupted

_POLL, _RESENT_AFTER = 0.2, 0.02  # seconds


class _Worker(NamedTuple):
    process: BaseProcess
    connection: Connection


def _end(workers: list[_Worker]) -> None:
    with uninterrupted():
        for worker in workers:
            channel.hang_up(worker.connection)
        deadline = time.monotonic() + GRACE
        for worker in workers:
            worker.process.join(max(deadline - time.monotonic(), 0))
            worker.process.kill()
            worker.process.join()
            worker.process.close()
        workers.clear()


def _end_dropped(workers: list[_Worker]) -> None:
    try:
        _end(workers)
    except KeyboardInterrupt:  # Python ignores what a finalizer raises, so Ctrl-C must come again
        threading.Timer(
            _RESENT_AFTER, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]
        ).start()


def _death(number: int, process: BaseProcess) -> RuntimeError:
    process.join(GRACE)
    how = f"exited with code {process.exitcode}"
    if process.exitcode is not None and process.exitcode < 0:
        how = f"was killed by signal {-process.exitcode} ({signal.strsignal(-process.exitcode)})"
    hint = "Use num_workers=0 to debug the dataset."
    if process.exitcode == -signal.SIGKILL:
        hint = "The system may have run out of memory: try fewer workers or smaller batches."
    return RuntimeError(f"the DataLoader's worker {number} (process {process.pid}) {how}. {hint}")


class Pool:
    """Running workers. They end with `close`, with the last reference, or with the process."""

    def __init__(self, setup: Setup, start_method: str | None) -> None:
        default = "fork" if sys.platform == "linux" else "spawn"
        context: Any = multiprocessing.get_context(start_method or default)
        self._setup, self._workers, self._owner = setup, list[_Worker](), os.getpid()
        # Unlike `weakref.finalize`, this does nothing in a forked child. At exit it runs before
        # multiprocessing waits for its children, which it would do without a limit.
        Finalize(self, _end_dropped, [self._workers], exitpriority=0)
        try:
            for number in range(setup.count):
                with uninterrupted():
                    self._start(context, number)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the workers now."""
        if self._owner == os.getpid():
            _end(self._workers)

    def _start(self, context: Any, number: int) -> None:
        own, theirs = context.Pipe()
        with theirs:
            process = context.Process(
                target=serve,
                args=(self._setup, number, theirs, own),
                name=f"DataLoader worker {number}",
                daemon=True,
            )
            process.start()
        self._workers.append(_Worker(process, own))

    def serves(self, setup: Setup) -> bool:
        """Return whether these workers can do another pass for a loader that is now set up so."""
        return self._owner == os.getpid() and self._setup.is_like(setup)

    def _send(self, number: int, task: Task) -> None:
        with suppress(ConnectionError):  # a dead worker is reported when its batch is due
            channel.send(self._workers[number].connection, channel.packed(task))

    def _receive(self, number: int, timeout: float) -> Any:
        process, connection = self._workers[number]
        deadline = time.monotonic() + (timeout or math.inf)
        # The end of the connection is not enough: the worker's own children may hold it open.
        while not connection.poll(min(_POLL, max(deadline - time.monotonic(), 0))):
            if not process.is_alive():
                raise _death(number, process)
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"the DataLoader's worker {number} gave no batch within timeout={timeout:g} s"
                )
        try:
            pickled, buffers = channel.receive(connection)
        except (EOFError, OSError):
            raise _death(number, process) from None
        result = pickle.loads(pickled, buffers=buffers)
        if isinstance(result, Failure):
            raise result.as_error(number)
        return result

    def batches(self, tasks: Iterator[Task], ahead: int, timeout: float) -> Iterator[Any]:
        """Hand out the first tasks, `ahead` to each worker, and return the batches in order."""
        due: deque[int] = deque()

        def hand_out(number: int) -> None:
            if (task := next(tasks, None)) is not None:
                self._send(number, task)
                due.append(number)

        def results() -> Iterator[Any]:
            while due:
                if not isinstance(batch := self._receive(number := due.popleft(), timeout), End):
                    hand_out(number)
                    yield batch

        for number in [*range(len(self._workers))] * ahead:
            hand_out(number)
        is_split = self._setup.recipe.is_stream and self._setup.count > 1
        return _watched_for_copies(results()) if is_split else results()


def _watched_for_copies(batches: Iterator[Any]) -> Iterator[Any]:
    """Pass on a stream's batches, with a warning if the first two workers began alike."""
    first = b""
    for at, batch in enumerate(batches):
        if at == 0:
            first = pickle.dumps(batch)
        elif at == 1 and pickle.dumps(batch) == first:
            warnings.warn(
                "two workers gave the same first batch. Each worker iterates over a copy of an "
                "IterableDataset, which must choose its share with get_worker_info().",
                stacklevel=users_frame()[1],
            )
        yield batch
