"""Sharing work among threads: one native call takes tasks in order, on as many threads as come.

A task is a run of pieces, and a piece is some blocks of one tensor. A task starts once every task
of the earlier launches is finished. No thread waits for another to *arrive*, so a worker that wakes
late, or never, costs nothing. Python sees a signal only between calls, so an interrupt finds the
launches all done or not begun.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from dualopt.kernels.cpu import blas, threads
from dualopt.kernels.cpu.compiler import Code, compile_function
from dualopt.kernels.cpu.target import Target
from dualopt.kernels.launch import Words

_DRIVER = """
%Piece = type { ptr, ptr, i64, i64 }  ; kernel, entry, first block, end block
%Task = type { ptr, ptr, i64 }        ; first piece, end piece, tasks to wait for
%Job = type { ptr, i64, ptr }         ; tasks, their count, the call that pauses; then two counters

define void @drive(ptr %run) nounwind {
entry:
  %job = load %Job, ptr %run
  %tasks = extractvalue %Job %job, 0
  %count = extractvalue %Job %job, 1
  %pause = extractvalue %Job %job, 2
  %taken = getelementptr i64, ptr %run, i64 3
  %finished = getelementptr i64, ptr %run, i64 4
  br label %take
take:
  %ticket = atomicrmw add ptr %taken, i64 1 monotonic
  %got = icmp slt i64 %ticket, %count
  %at = getelementptr %Task, ptr %tasks, i64 %ticket
  br i1 %got, label %begin, label %leave
begin:
  %task = load %Task, ptr %at
  %first = extractvalue %Task %task, 0
  %end = extractvalue %Task %task, 1
  %earlier = extractvalue %Task %task, 2
  call void @await(ptr %finished, i64 %earlier, ptr %pause)
  br label %work
work:
  %cursor = phi ptr [ %first, %begin ], [ %next, %work ]
  %piece = load %Piece, ptr %cursor
  %kernel = extractvalue %Piece %piece, 0
  %words = extractvalue %Piece %piece, 1
  %from = extractvalue %Piece %piece, 2
  %to = extractvalue %Piece %piece, 3
  call void %kernel(ptr %words, i64 %from, i64 %to)
  %next = getelementptr %Piece, ptr %cursor, i64 1
  %more = icmp ne ptr %next, %end
  br i1 %more, label %work, label %finish
finish:
  atomicrmw add ptr %finished, i64 1 release
  br label %take
leave:
  call void @await(ptr %finished, i64 %count, ptr %pause)
  ret void
}

define private void @await(ptr %finished, i64 %wanted, ptr %pause) nounwind {
entry:
  br label %look
look:
  %done = load atomic i64, ptr %finished acquire, align 8
  %ready = icmp sge i64 %done, %wanted
  br i1 %ready, label %go, label %wait
wait:
  call i32 %pause()
  br label %look
go:
  ret void
}
"""

_Run = ctypes.c_int64 * 5


@cache
def _driver(target: Target) -> tuple[int, Callable[[object], None]]:
    code = compile_function(_DRIVER, "drive", target)
    return code.address, code.function(ctypes.CFUNCTYPE(None, ctypes.c_void_p))


@cache
def _pause() -> int:
    """Return the address of the system's call that lets another thread run."""
    if sys.platform == "win32":
        return ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value or 0
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0


class Tasks:
    """Launches, each as its pieces and the positions among them at which a task starts.

    Args:
        useful_helpers: How many workers the work is long enough for.
        owners: The entries and the code that the pieces point into.
    """

    def __init__(
        self,
        launches: Sequence[tuple[Words, Words]],
        useful_helpers: int,
        target: Target,
        owners: Sequence[Words | Code],
    ) -> None:
        tasks: list[tuple[int, int, int]] = []
        for pieces, starts in launches:
            bounds = (pieces.ctypes.data + 32 * np.append(starts, len(pieces))).tolist()
            earlier = len(tasks)
            tasks.extend((bounds[k], bounds[k + 1], earlier) for k in range(len(starts)))
        self._tasks, self._kept_alive = np.array(tasks, np.int64), (launches, owners)
        self._address, self._drive = _driver(target)
        self._job = bytes(_Run(self._tasks.ctypes.data, len(tasks), _pause()))
        self._useful_helpers = useful_helpers

    def run(self) -> None:
        """Do the tasks, and return when they are done."""
        # Each run counts afresh, so a worker that comes after the end finds no task to take.
        run = _Run.from_buffer_copy(self._job)
        try:
            if self._useful_helpers > 0:
                helpers = min(self._useful_helpers, threads.get_num_threads() - 1)
                if helpers and not blas.run_on_workers(self._address, run, 1 + helpers):
                    threads.share(partial(self._drive, run), helpers)
        finally:  # once a worker may have begun, even an interrupt must wait for the end
            self._drive(run)
