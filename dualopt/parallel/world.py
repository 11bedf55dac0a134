"""The job's MPI ranks: the collectives that we use, and how a job ends when one rank goes wrong.

Each collective begins with `meet`, a barrier at which the ranks compare what they are about to do.
Ranks that have diverged therefore get an error, where MPI alone would hang or mix up their data.
"""

import atexit
import os
import sys
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from itertools import zip_longest
from types import TracebackType
from typing import Any, TypeVar

import numpy as np

from dualopt.kernels.device import Device, HostArray
from dualopt.kernels.launch import Array
from dualopt.options import one_of

BUCKET_BYTES = 32 << 20
"""The most that one call hands to MPI."""

_ENDING = "its end"
_Item = TypeVar("_Item")


def _load_mpi() -> Any:
    try:
        import_module("mpi4py")
    except ImportError:
        raise ImportError(
            "training on several ranks needs mpi4py: pip install 'dualopt[dist]'. "
            "If this machine has no MPI, also pip install mpich."
        ) from None
    try:
        return import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            "mpi4py found no MPI library. Load your cluster's, or pip install mpich."
        ) from error


def _is_cuda_aware() -> bool:
    """Return whether the user says that MPI takes device pointers.

    Asking MPI would not do: `MPIX_Query_cuda_support` may tell only how the library was built.
    """
    name = "DUALOPT_CUDA_AWARE_MPI"
    return one_of(name, os.environ.get(name, "0"), "0", "1") == "1"


def _difference(doings: Sequence[tuple[str, Sequence[str]]]) -> str:
    (first, about), rank = doings[0], next(r for r, d in enumerate(doings) if d != doings[0])
    if first != doings[rank][0]:
        return (
            f"rank 0 is at {first}, but rank {rank} is at {doings[rank][0]}. "
            "All ranks must make the same calls in the same order."
        )
    pairs = zip_longest(about, doings[rank][1], fillvalue="nothing more")
    own, other = next(pair for pair in pairs if pair[0] != pair[1])
    return f"the ranks differ at {first}: rank 0 has {own}, but rank {rank} has {other}"


class World:
    """All ranks of the job, on a communicator that the user's own MPI calls never meet."""

    def __init__(self) -> None:
        self._mpi = _load_mpi()
        self._comm = self._mpi.COMM_WORLD.Dup()
        self.rank: int = self._comm.rank
        self.size: int = self._comm.size
        self._cuda_aware = _is_cuda_aware()
        if self.size > 1:
            self._earlier_hook, sys.excepthook = sys.excepthook, self._end_job
            atexit.register(self._leave)

    def _end_job(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        try:
            error.add_note(f"This was raised on rank {self.rank} of {self.size}, and ends the job.")
            self._earlier_hook(kind, error, traceback)
            sys.stdout.flush()
            sys.stderr.flush()
            time.sleep(0.5)  # an abort drops what the launcher has not yet passed on
        finally:
            self._comm.Abort(1)

    def _leave(self) -> None:
        """At exit, wait for all ranks, so that any that makes another collective gets an error."""
        while not self._mpi.Is_finalized() and self._compare(_ENDING, ()):
            pass

    def _compare(self, doing: str, about: Sequence[str]) -> str | None:
        digest = zlib.crc32("\n".join([doing, *about]).encode())
        if (self.table(np.array([digest])) == digest).all():
            return None
        return _difference(self._comm.allgather((doing, list(about))))

    def meet(self, doing: str, about: Sequence[str] = ()) -> None:
        """Wait for all ranks, and raise on each unless all do the same to the same things."""
        if difference := self._compare(doing, about):
            raise RuntimeError(difference)

    def table(self, own: HostArray) -> HostArray:
        """All-gather: return all ranks' arrays, stacked. Call `meet` first."""
        stacked = np.empty((self.size, *own.shape), own.dtype)
        self._comm.Allgather(own, stacked)
        return stacked

    def poll(self, doing: str, item: _Item) -> list[_Item]:
        """Return a small Python value from each rank."""
        self.meet(doing)
        return list(self._comm.allgather(item))

    def merge(self, own: HostArray, doing: str) -> HostArray:
        """Return an array with all ranks' items. Each rank gives an item's value, or zero."""
        self.meet(doing, [f"{own.nbytes} bytes"])
        whole = np.empty_like(own)
        word = np.uint8 if own.nbytes % 8 else np.uint64
        source, target = (array.reshape(-1).view(word) for array in (own, whole))
        for piece in _pieces(source.size, source.itemsize):
            self._comm.Allreduce(source[piece], target[piece], self._mpi.BOR)
        return whole

    def broadcast(self, host: HostArray) -> None:
        """Overwrite a C-contiguous array with rank 0's. Call `meet` first."""
        raw = host.reshape(-1).view(np.uint8)
        for piece in _pieces(raw.size, 1):
            self._comm.Bcast(raw[piece])

    @contextmanager
    def _reachable(self, device: Device, raw: Array, *, reads: bool, writes: bool) -> Iterator[Any]:
        """Yield an array of bytes as MPI can reach it."""
        if device.is_host:
            yield raw
        elif self._cuda_aware:
            device.wait()
            yield self._mpi.buffer.fromaddress(device.address(raw), raw.nbytes)
        else:
            host = device.download(raw) if reads else np.empty(raw.shape, raw.dtype)
            yield host
            if writes:
                device.write(raw, host)

    def trade(self, device: Device, sent: Array, received: Array, counts: Sequence[int]) -> None:
        """All-to-all: send rank `r` the `counts[r]` bytes of slot `r`, and receive there."""
        starts = range(0, sent.size, sent.size // self.size)
        others = np.arange(self.size) != self.rank
        with (
            self._reachable(device, sent, reads=True, writes=False) as source,
            self._reachable(device, received, reads=False, writes=True) as target,
        ):
            self._comm.Alltoallv(
                [source, (others * counts, starts), self._mpi.BYTE],
                [target, (others * counts[self.rank], starts), self._mpi.BYTE],
            )

    def gather(self, device: Device, slots: Array, counts: Sequence[int]) -> None:
        """All-gather: fill the first `counts[r]` bytes of each slot `r` from rank `r`."""
        starts = range(0, slots.size, slots.size // self.size)
        with self._reachable(device, slots, reads=True, writes=True) as both:
            self._comm.Allgatherv(self._mpi.IN_PLACE, [both, (counts, starts), self._mpi.BYTE])


def _pieces(size: int, itemsize: int) -> Iterator[slice]:
    step = BUCKET_BYTES // itemsize
    return (slice(at, at + step) for at in range(0, size, step))


@cache
def world() -> World:
    """Return the job's ranks, starting MPI on first use. Without a launcher there is one."""
    return World()
