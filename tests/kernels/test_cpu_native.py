"""Native calls: how they join, how a check stops one, and how threads share their stages."""

import operator
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import dualopt
from dualopt import jit, nn, optimizer
from dualopt.kernels.calls import parts
from dualopt.kernels.cpu import native
from dualopt.kernels.cpu.device import CPU
from dualopt.kernels.device import binder
from dualopt.kernels.pointwise import bind_pointwise
from dualopt.kernels.settings import Scope
from tests.kernels.test_cpu import python_prints

pytestmark = pytest.mark.host_only


def counting(array):
    return bind_pointwise(CPU, operator.add, array, array, 1.0)


@pytest.mark.parametrize(
    "indices",
    [np.array([[0, 4], [-100, 2]]), np.array([[0, 9, 4], [-100, 9, 2]], "int32")[:, ::2]],
    ids=["dense", "strided int32"],
)
@pytest.mark.parametrize("bad", [-1, 5])
def test_a_bad_index_stops_a_joined_call_at_once_and_names_its_origin(indices, bad):
    indices[1, 1] = 2
    plan = SimpleNamespace(scratch=CPU.empty, blame=lambda error: error.add_note("line 7"))
    with Scope((binder, plan)):
        check = CPU.range_check(indices, 0, 5, IndexError, -100)
    before, after = np.zeros(3), np.zeros(3)
    call = CPU.join([counting(before), *parts(check), counting(after)])
    call()
    indices[1, 1] = bad
    with pytest.raises(IndexError) as joined:
        call()
    assert (joined.value.args, joined.value.__notes__) == ((bad,), ["line 7"])
    assert (before[0], after[0]) == (2, 1)
    with pytest.raises(IndexError) as alone:  # the plan blames a call that it makes itself
        check()
    assert not hasattr(alone.value, "__notes__")


def test_stages_keep_their_order_while_several_threads_lead_at_once():
    dualopt.set_num_threads(4)
    start = threading.Barrier(3)

    def lead(seed):
        x, y = np.arange(1e6) + seed, np.empty(1_000_000)
        reversing = [
            bind_pointwise(CPU, operator.add, a, b[::-1], 1.0) for a, b in [(y, x), (x, y)]
        ]
        call = CPU.join(reversing * 3)
        assert all(stage.helpers for stage in call.stages)
        start.wait(30)
        for _ in range(10):
            call()
        return (x == np.arange(1e6) + seed + 60).all()

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lead, range(3)))


def test_a_steady_training_step_is_one_native_call_which_a_bad_label_stops(monkeypatch):
    lead, calls = native._leader(), []
    monkeypatch.setattr(native, "_leader", lambda: lambda *a: calls.append(a[1]) or lead(*a))
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    opt = optimizer.AdamW(parameters=model.parameters())

    @jit.to_static
    def step(x, y):
        opt.minimize(loss := nn.functional.cross_entropy(model(x), y))
        opt.clear_grad()
        return loss

    x, y = np.ones((4, 8), "float32"), np.array([0, 1, 2, 0])
    for _ in range(4):
        calls.clear()
        step(x, y)
    assert len(calls) == 1 and calls[0] > 10
    assert step.profile(x, y).replay == "1 native call"
    before = model[0].weight.tolist()
    with pytest.raises((IndexError, ValueError), match=r"recorded at .*test_cpu_native\.py"):
        step(x, y + 1)
    assert model[0].weight.tolist() == before
    for _ in range(4):
        calls.clear()
        step(x, y)
    assert len(calls) == 1


LAZY = """
import os, signal, threading, dualopt
dualopt.set_num_threads(2)
small, large = dualopt.ones([32, 64]), dualopt.ones([300, 300])
small @ small.T
print(threading.active_count())
large @ large
print(threading.active_count(), os.environ["OPENBLAS_NUM_THREADS"], flush=True)
if not os.fork():
    signal.alarm(30)
    print(((large @ large).numpy() == 300).all(), threading.active_count(), flush=True)
    os._exit(0)
os.wait()
"""


def test_only_a_large_product_starts_workers_and_a_forked_child_starts_its_own():
    printed = python_prints(LAZY, OPENBLAS_NUM_THREADS="5", PYTHONWARNINGS="ignore")
    assert printed.split() == ["1", "2", "5", "True", "2"]
