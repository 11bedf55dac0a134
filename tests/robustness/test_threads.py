"""How many threads kernels use, and that those cost nothing while idle."""

import os

import pytest

from dualopt.kernels.cpu import threads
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
