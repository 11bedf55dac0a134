"""Machine code and arrays live for as long as a bound kernel may use them, and no longer."""

import gc
import weakref

import numpy as np
import pytest

import dualopt
from dualopt import jit, nn, optimizer
from dualopt.eager.ops import transfer
from dualopt.kernels import pointwise
from dualopt.kernels.cpu import compiler, line_launcher, runner
from dualopt.kernels.cpu.device import CPU, CpuDevice
from dualopt.kernels.cpu.target import host
from dualopt.kernels.pointwise import bind_pointwise
from dualopt.parallel import sums

CACHES = (pointwise._launcher, pointwise.pointwise_kernel, line_launcher._compiled, runner.compiled)


def evict_everything():
    """Drop what only the caches keep, and return how many kernels the next load then frees."""
    for cache in CACHES:
        assert cache.cache_info().maxsize is not None
        cache.cache_clear()
    gc.collect()
    retired = list(compiler._retired)
    compiler.compile_function("define void @idle() { ret void }", "idle", host())
    assert all(engine.closed for engine in retired)
    compiler._retired.pop().close()
    return len(retired)


@pytest.mark.parametrize("size", [8, 2_000_000], ids=["one call", "tasks"])
def test_a_kernel_is_freed_only_with_the_last_call_that_is_bound_to_it(size):
    x, out = np.ones(size, "float32"), np.zeros(size, "float32")
    evict_everything()
    call = bind_pointwise(CPU, lambda x: x * 3 + 4, out, x)
    assert evict_everything() == 0
    call()
    assert (out == 7).all()
    del call
    assert evict_everything() == 1


def test_an_optimizer_and_a_captured_function_keep_their_kernels_until_they_are_dropped():
    w = dualopt.Parameter([1.0])
    opt = optimizer.SGD(0.5, [w])
    step = jit.to_static(lambda opt=opt: (opt.minimize((w * 2 + 1).abs()), opt.clear_grad()))
    step()
    evict_everything()
    step()
    assert w.item() == -1
    del step, opt
    assert evict_everything() > 0


@pytest.mark.parametrize("kind", ["pointwise", "product"])
def test_a_bound_call_keeps_its_arrays(kind):
    out, x, y = (np.ones((64, 64), "float32") for _ in range(3))
    if kind == "pointwise":
        call = bind_pointwise(CPU, lambda x, y: 63 * x + y, out, x, y)
    else:
        call = CPU.product(out, x, y)
    alive = weakref.ref(x)
    del x, y
    assert alive() is not None
    call()
    assert (out == 64).all()
    del call
    assert alive() is None


def test_a_conversion_in_the_middle_of_a_captured_run_frees_nothing_that_it_reads(monkeypatch):
    norm, x = nn.LayerNorm(8), dualopt.randn([4, 8])
    forward = jit.to_static(dualopt.no_grad(lambda x: norm(x)))
    expected, weight = forward(x).tolist(), weakref.ref(norm.weight._data)
    alive, write = [], CpuDevice.write

    def converting(*arguments):  # as another thread may, once the run has checked its plan
        monkeypatch.undo()
        norm.to(dtype="float16")
        alive.append(weight() is not None)
        write(*arguments)

    monkeypatch.setattr(CpuDevice, "write", converting)
    assert forward(x).tolist() == expected and alive == [True]


def test_a_conversion_between_forward_and_backward_is_an_error():
    layer = nn.Linear(2, 2)
    loss = layer.bias.sum()
    layer.to(dtype="float64")
    with pytest.raises(RuntimeError, match="was changed"):
        loss.backward()
    assert layer.bias.grad is None


def run_out_of_memory(monkeypatch, owner, name, after):
    real, calls = getattr(owner, name), iter(range(after))

    def allocate(*arguments):
        if next(calls, None) is None:
            raise MemoryError
        return real(*arguments)

    monkeypatch.setattr(owner, name, allocate)


def test_a_backward_that_runs_out_of_memory_changes_no_gradient(monkeypatch):
    weights = [dualopt.Parameter([1.0, 2.0]) for _ in range(3)]
    sum(w * w for w in weights).sum().backward()
    loss = sum(w * w for w in weights).sum()
    for allocations in range(100):
        with monkeypatch.context() as patch:
            run_out_of_memory(patch, CpuDevice, "empty", allocations)
            try:
                loss.backward()
                break
            except MemoryError:
                assert [w.grad.tolist() for w in weights] == [[2, 4]] * 3
    assert allocations > 6 and [w.grad.tolist() for w in weights] == [[4, 8]] * 3


def test_a_conversion_that_runs_out_of_memory_leaves_a_tensor_and_its_gradient_alike(monkeypatch):
    w = dualopt.Parameter([1.0])
    w.grad = [2.0]
    run_out_of_memory(monkeypatch, CpuDevice, "zeros", 1)
    with pytest.raises(MemoryError):
        transfer.convert(w, None, dualopt.float64)
    assert w.dtype == w.grad.dtype == "float32"


@pytest.mark.parametrize("source", [np.ones(4, "float32"), np.ones(2)], ids=["dtype", "size"])
def test_replicas_are_never_copied_from_an_array_that_is_too_short(source):
    out = np.zeros(4)
    with pytest.raises(RuntimeError, match="differ in dtype or size"):
        sums.copy_all(CPU, [out], [source])
    assert not out.any()
