"""What lets the host run ahead of a GPU: captured ops, deferred range checks and queued copies."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dualopt as do
from dualopt import jit, nn, static
from dualopt.graph.plan import Plan
from dualopt.graph.workspace import Workspace
from dualopt.kernels.calls import NOTHING, Joinable, parts
from dualopt.kernels.cuda import range_checks
from dualopt.kernels.cuda.device import CudaDevice
from dualopt.kernels.places import device_at
from tests.cuda.emulator import machine
from tests.eager.cases import CASES, DRAWS

pytestmark = pytest.mark.usefixtures("emulated_cupy")


def host_bound(build, monkeypatch):
    """Return the ops of a recorded program whose calls no CUDA graph can hold. None is run."""
    monkeypatch.setattr(CudaDevice, "line_launcher", lambda *form: lambda *words: Joinable(NOTHING))
    device = device_at("gpu")
    with static.program_guard(program := static.Program()), device.active():
        fetches, shapes = build()
    with device.active():
        pieces = Plan(program, Workspace(device), shapes, fetches).pieces
    joins = lambda call: all(isinstance(part, Joinable) for part in parts(call))  # noqa: E731
    return {step.op.name for call, step in pieces if not joins(call)}


def with_gradients(case, dtype):
    arrays = case.arrays(dtype)
    inputs = [static.data(f"x{k}", x.shape, x.dtype) for k, x in enumerate(arrays)]
    floats = [x for x in inputs if x.dtype == dtype and not case.writes]
    for x in floats:
        x.stop_gradient = False
    out = case.op(*inputs)
    if not out.stop_gradient:
        (out * out).sum().backward()  # a constant gradient would be folded, and so run
    found = [x.grad for x in floats]
    shapes = {f"x{k}": x.shape for k, x in enumerate(arrays)}
    return [out, *(g for g in found if g is not None)], shapes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_graph_holds_every_op_and_gradient_but_those_that_sort_or_factorize(dtype, monkeypatch):
    do.set_device("gpu")
    builders = {str(case): lambda case=case: with_gradients(case, dtype) for case in CASES}
    builders |= {name: lambda draw=draw: ([draw(dtype)], {}) for name, draw in DRAWS.items()}
    found = {
        name.partition("[")[0]: ops
        for name, build in builders.items()
        if (ops := host_bound(build, monkeypatch))
    }
    sorts = ("randperm", "sort", "sort:down", "argsort", "scatter", "put_along_axis")
    sorting = {name: {"argsort"} for name in sorts}
    sorting |= {name: {"topk"} for name in ("topk", "topk:least", "multinomial")}
    factorizing = {name: {name} for name in ("eigh", "qr", "svd")}
    assert found == {"__setitem__": {"write"}, **sorting, **factorizing}


def test_a_lookup_and_its_gradient_do_not_wait():
    table, ids = (
        do.to_tensor(np.eye(3), place="gpu", stop_gradient=False),
        do.to_tensor([2, 2], place="gpu"),
    )
    with machine.counting() as counts:
        nn.functional.embedding(ids, table).sum().backward()
    assert counts["waits"] == 0
    with machine.counting() as counts:
        assert table.grad.tolist() == [[0, 0, 0], [0, 0, 0], [2, 2, 2]]
    assert counts["waits"] == 1


@pytest.mark.parametrize("capture", [lambda step: step, jit.to_static], ids=["eager", "captured"])
def test_the_first_failure_is_raised_with_its_line_however_many_checks_follow(capture, monkeypatch):
    monkeypatch.setattr(range_checks, "_MOST_QUEUED", 4)
    x, bad, worse = (do.to_tensor(given, place="gpu") for given in ([1.0, 2.0], [2], [9]))

    def look_up(index):
        return x[index]

    capture(look_up)(bad)
    gc.collect()
    for _ in range(20):
        x[worse]
    assert len(device_at("gpu")._checks._known) <= 6
    line = look_up.__code__.co_firstlineno + 1
    with pytest.raises(IndexError, match=rf"index 2 is out of range .* size 2 .*waits.py:{line}\b"):
        x.numpy()
    assert x.tolist() == [1, 2]


def test_a_check_keeps_no_weights_alive():
    table = nn.Embedding(3, 2, device="gpu")
    jit.to_static(lambda ids, table=table: table(ids).detach())(do.to_tensor([1], place="gpu"))
    weights = weakref.ref(table.weight._data)
    del table
    gc.collect()
    assert weights() is None


def test_a_tensor_gets_what_pinned_memory_holds_now(emulated_cupy):
    pinned = np.frombuffer(emulated_cupy.cuda.alloc_pinned_memory(16), np.float32)
    pinned[:] = 1
    with machine.held():
        x = do.to_tensor(pinned, place="gpu")
        pinned[:] = 2
    assert x.tolist() == [1, 1, 1, 1]


def test_pinned_memory_comes_through_dlpack_as_the_cpu_s():
    class Pinned(np.ndarray):
        def __dlpack_device__(self):
            return 3, 0

    tensor = do.from_dlpack(np.ones(2).view(Pinned))
    assert (tensor.place.name, tensor.tolist()) == ("cpu", [1, 1])


def test_work_on_one_gpu_creates_no_context_on_another():
    def work():
        machine.drop_context()
        return (do.to_tensor([1.0], place="gpu:1") + 1).tolist()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == [2]
    assert machine.contexts == {1}


def test_a_write_may_overlap_its_source():
    device = device_at("gpu")
    array = device.upload(np.arange(4))
    device.write(array[1:], array[:-1])
    device.write(array[:2], array[2:])
    assert device.download(array).tolist() == [1, 2, 1, 2]
