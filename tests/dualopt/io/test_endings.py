"""However a pass ends, its workers end too, and the cause is raised in the main process."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from dualopt import io
from dualopt.io import pool
from tests.dualopt.io.test_loader import Calls, any_workers, listed

pytestmark = pytest.mark.host_only


@pytest.fixture(autouse=True)
def _nothing_is_left():
    gc.disable()  # workers must not wait for a collection
    before = os.listdir("/dev/fd"), multiprocessing.active_children()
    yield
    gc.enable()
    assert multiprocessing.active_children() == before[1]
    assert len(os.listdir("/dev/fd")) <= len(before[0])


def failing(fail, workers=2, **options):
    return io.DataLoader(
        Calls(lambda at: fail() if at == 3 else at), num_workers=workers, **options
    )


def raising(error):
    def fail(*_):
        raise error

    return fail


@any_workers
def test_an_error_comes_after_the_batches_before_it_and_names_its_sample(workers):
    batches = iter(failing(lambda: {}["label"], workers))
    assert [next(batches).item() for _ in range(3)] == [0, 1, 2]
    with pytest.raises(KeyError, match="sample 3") as caught:
        next(batches)
    assert not workers or '{}["label"]' in caught.value.__notes__[-1]
    with pytest.raises(RuntimeError, match="an error has ended this pass"):
        next(batches)


class TwoArgumentsError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


class RowError(Exception):
    def __init__(self, row):
        super().__init__(f"row {row}")


@pytest.mark.parametrize(
    ("loader", "kind", "cause"),
    [
        (failing(raising(TwoArgumentsError("bad", "row"))), TwoArgumentsError, "^bad row"),
        (failing(raising(RowError(3))), RowError, "^row 3"),
        (failing(raising(ValueError(threading.Lock()))), RuntimeError, "ValueError: <unlocked"),
        (failing(raising(StopIteration)), RuntimeError, "raised StopIteration"),
        (failing(raising(StopIteration), 0), RuntimeError, "raised StopIteration"),
        (failing(threading.Lock, batch_size=None), TypeError, "cannot pickle"),
        (failing(int, worker_init_fn=raising(OSError("no disk"))), OSError, "no disk"),
        (
            failing(lambda: sys.exit(3)),
            RuntimeError,
            r"worker 1 \(process \d+\) exited with code 3",
        ),
        (failing(lambda: signal.raise_signal(signal.SIGKILL)), RuntimeError, "signal 9.*memory"),
        (failing(signal.pause, timeout=0.05), TimeoutError, "within timeout=0.05 s"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_in_a_worker_is_raised(loader, kind, cause):
    with pytest.raises(kind, match=cause):
        list(loader)


@pytest.mark.parametrize("persists", [False, True])
def test_a_break_ends_workers_with_unsent_batches_and_the_next_pass_is_whole(persists):
    data = Calls(lambda at: np.full(200_000, at))
    options = {"num_workers": 2, "persistent_workers": persists, "use_shared_memory": persists}
    loader = io.DataLoader(data, **options)
    for _ in loader:
        workers = [process._popen for process in multiprocessing.active_children()]
        break
    assert [worker.returncode for worker in workers] == [128 + signal.SIGTERM] * 2
    assert [(a[0, 0].item(), b[0, 0].item()) for a, b in zip(loader, loader, strict=True)] == [
        (at, at) for at in range(6)
    ]
    assert len(multiprocessing.active_children()) == 2 * persists


def test_a_streams_cleanup_runs_in_the_middle_of_a_slow_sample(tmp_path):
    class Slow(io.IterableDataset):
        def __iter__(self):
            try:
                yield 1
                time.sleep(1000)
            finally:
                (tmp_path / "closed").touch()

    assert next(iter(io.DataLoader(Slow(), num_workers=1))).item() == 1
    assert (tmp_path / "closed").exists()


def test_a_worker_that_will_not_end_is_killed(monkeypatch):
    monkeypatch.setattr(pool, "GRACE", 0.01)
    loader = failing(int, 1, worker_init_fn=lambda _: signal.signal(signal.SIGTERM, signal.SIG_IGN))
    batches = iter(loader)
    next(batches)
    worker = multiprocessing.active_children()[0]._popen
    batches.close()
    assert worker.returncode == -signal.SIGKILL and not list(batches)


def test_ctrl_c_is_not_lost_while_a_dropped_pass_ends_its_workers():
    class Interrupting(io.IterableDataset):
        def __iter__(self):
            try:
                yield 1
                time.sleep(1000)
            finally:
                os.kill(os.getppid(), signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            next(iter(io.DataLoader(Interrupting(), num_workers=1)))
            time.sleep(30)
    finally:
        signal.signal(signal.SIGINT, before)


def test_long_lists_of_indices_and_large_results_do_not_wait_for_each_other():
    options = {"batch_size": 100_000, "num_workers": 1, "use_shared_memory": False}
    loader = io.DataLoader(io.TensorDataset([np.arange(400_000)]), **options)
    assert listed(x[0] for (x,) in loader) == [0, 100_000, 200_000, 300_000]


SCRIPT = """
import sys, time
from dualopt import io

class Slow(io.Dataset):
    def __len__(self):
        return 9
    def __getitem__(self, at):
        return at if at < 2 else time.sleep(1000)

batches = iter(io.DataLoader(Slow(), num_workers=2))
print(next(batches).item(), next(batches).item(), flush=True)
if sys.argv[1] != "exit":
    next(batches)
"""


@pytest.mark.parametrize("ending", ["ctrl-c", "kill", "exit"])
def test_workers_end_in_silence_with_the_main_process(ending):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SCRIPT, ending], process_group=0, **pipes) as main:
        assert main.stdout.readline() == "0 1\n"
        if ending == "ctrl-c":
            os.killpg(main.pid, signal.SIGINT)  # a terminal signals the whole group
        elif ending == "kill":
            main.kill()
        errors = main.communicate(timeout=60)[1]  # the pipes end only once all workers have
    if ending == "ctrl-c":
        assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")
    else:
        assert not errors
