"""The host device finds arrays, follows them between runs, and survives threads and forks."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dualopt
from dualopt.kernels.cpu.device import CPU
from dualopt.kernels.pointwise import bind_pointwise
from tests.bits import assert_same_bits

pytestmark = pytest.mark.host_only

FORKING = """
import os, signal, threading
import numpy as np
import dualopt
from dualopt.kernels.cpu.device import CPU
from dualopt.kernels.pointwise import bind_pointwise

dualopt.set_num_threads(2)
x = np.ones(2**20, "f4")
bind_pointwise(CPU, lambda x: x + 1, x, x)()
if os.fork() == 0:
    signal.alarm(60)
    bind_pointwise(CPU, lambda x: x * 3, x, x)()
    print("child", x.min(), x.max(), threading.active_count(), flush=True)
    os._exit(0)
os.wait()
print("parent", x.min(), x.max(), threading.active_count())
"""


def scaled(x, factor):
    return x * factor


def python_prints(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, text=True, env=os.environ | environment, timeout=120)


def test_addresses_match_numpy_and_are_zero_for_strided_arrays():
    matrix = np.ones((4, 6))
    dense = [matrix, matrix[1:], np.array(1.0), np.zeros(0)]
    found = CPU.addresses([*dense, matrix.T, matrix[:, ::2]])
    assert found == [*(array.ctypes.data for array in dense), 0, 0]


def test_zeros_start_on_a_cache_line():
    assert {CPU.address(CPU.zeros((n,), np.dtype("f4"))) % 64 for n in range(1, 20)} == {0}


def test_a_kept_runner_follows_new_arrays_numbers_and_layouts():
    matrices = [np.random.default_rng(k).random((20, 20)) for k in range(3)]
    for factor, x in enumerate([*matrices, matrices[0].T]):
        out = np.empty((20, 20))
        bind_pointwise(CPU, scaled, out, x, factor - 0.5)()
        assert_same_bits(out, x * (factor - 0.5))


def test_python_threads_that_share_a_runner_get_their_own_results():
    dualopt.set_num_threads(2)

    def extremes(factor):
        out = np.zeros(400_000, "f4")
        bind_pointwise(CPU, scaled, out, np.ones_like(out), factor)()
        return out.min(), out.max()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(extremes, range(40))) == [(k, k) for k in range(40)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_compiles_and_starts_a_worker_of_its_own():
    assert python_prints(FORKING).splitlines() == ["child 6.0 6.0 2", "parent 2.0 2.0 2"]


def test_the_default_thread_count_follows_the_environment():
    code = "import dualopt; print(dualopt.get_num_threads())"
    assert python_prints(code, OMP_NUM_THREADS="3") == "3\n"


@pytest.mark.parametrize("count", [0, -1, 1.5, True])
def test_a_bad_thread_count_is_refused(count):
    with pytest.raises(ValueError, match="at least 1"):
        dualopt.set_num_threads(count)
