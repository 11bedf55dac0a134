"""A step inside another library's CUDA graph, as `dualopt.torch` takes it, on the emulator."""

import ctypes
from contextlib import nullcontext
from functools import partial

import dualopt
from dualopt import optimizer
from dualopt.kernels.cuda import mirror
from dualopt.kernels.places import device_at
from tests.cuda.emulator import machine


def test_replays_keep_their_gradient_and_rate_between_eager_steps(emulated_cupy, monkeypatch):
    def copy(target, source, size, kind, stream):
        machine.stream_at(stream).submit(partial(ctypes.memmove, target, source, size))

    monkeypatch.setattr(mirror, "allocations_allowed", nullcontext)
    for name, value in {"memcpyAsync": copy, "memcpyHostToDevice": 1}.items():
        monkeypatch.setattr(emulated_cupy.cuda.runtime, name, value, raising=False)
    dualopt.set_device("gpu:1")
    w, gradients = dualopt.Parameter([0.0]), [dualopt.to_tensor([x]) for x in (1.0, 10.0)]
    opt = optimizer.SGD(1.0, [w])

    def step(at):
        w.grad = gradients[at]
        opt.set_lr(1.0 + at)
        opt.step()

    step(0)
    with device_at(None).active():
        with emulated_cupy.cuda.Stream() as stream:
            stream.begin_capture(0)
            step(1)
            graph = stream.end_capture()
        assert w.item() == -1  # capturing runs nothing
        for _ in range(2):
            graph.launch()
            step(0)
    assert w.item() == -1 - 2 * (20 + 1)
