"""How many threads kernels use, and that those cost nothing while idle."""

import os
import time

import numpy as np
import pytest

import dualopt
from dualopt import optimizer
from dualopt.kernels.cpu import blas, threads
from tests.bits import assert_same_bits
from tests.dualopt.optimizer import runs
from tests.kernels.test_cpu import python_prints


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 3),
        ({"jobs/cpu.max": "200000 100000", "jobs/ours/cpu.max": "400000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_the_default_follows_the_strictest_quota(files, expected, tmp_path, monkeypatch):
    for name, text in {"membership": "1:cpu:/\n0::/jobs/ours\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(threads, "_CGROUPS", tmp_path)
    monkeypatch.setattr(threads, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert threads._default_count() == expected


def test_the_default_follows_the_affinity():
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    code = f"{pin}; import dualopt; print(dualopt.get_num_threads())"
    assert python_prints(code, OMP_NUM_THREADS="") == "1\n"


IDLING = """
import threading, time, dualopt
w = dualopt.Parameter(dualopt.ones([4_000_000]))
w.grad, opt = w.numpy(), dualopt.optimizer.SGD(0.1, [w])
for count in (1, 3):
    dualopt.set_num_threads(count)
    opt.step()
    print(threading.active_count())
time.sleep(0.05)
began = time.process_time()
time.sleep(0.5)
print(time.process_time() - began < 0.01)
"""


def test_the_setter_decides_how_many_workers_start_and_they_sleep_when_idle():
    printed = python_prints(IDLING, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    assert printed.split() == ["1", "3", "True"]


def test_the_workers_of_blas_are_borrowed_only_while_they_are_awake(monkeypatch):
    if (pool := blas._pool()) is None or pool[1].value < 2:
        pytest.skip("NumPy's BLAS has no workers to lend")
    borrowed, results = [], []
    monkeypatch.setattr(blas, "_pool", lambda: (lambda *a: borrowed.append(pool[0](*a)), pool[1]))
    monkeypatch.setattr(time, "monotonic", lambda: now)
    monkeypatch.setattr(blas, "_awake_until", 0.0)
    for now, pause, count, expected in [(1, 1, 2, 0), (3, 0, 1, 0), (5, 0, 2, 1)]:
        dualopt.set_num_threads(count)
        (w,) = runs.parameters([(600, 600)])
        w.grad = dualopt.to_tensor(np.eye(600, dtype="float32")) @ w.detach()
        now += pause  # noqa: PLW2901
        (opt := optimizer.Lamb(parameters=[w])).step()
        results.append(runs.everything(opt))
        assert len(borrowed) == expected
    assert_same_bits(results[1:], results[:1] * 2)
