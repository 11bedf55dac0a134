"""A GPU's kernels are compiled once for what they depend on, and unloaded when out of use."""

import gc
import weakref
from unittest import mock

from dualopt.kernels.cuda import compiler
from dualopt.kernels.cuda.modules import Loader
from tests.cuda.emulator import machine

SOURCE = 'extern "C" __global__ void fill(float* x) { *x = 1; }'


def test_the_key_holds_the_text_the_architecture_and_the_options(monkeypatch, tmp_path):
    monkeypatch.setenv("DUALOPT_CACHE_DIR", str(tmp_path))
    spy = mock.Mock(wraps=compiler.compile_source)
    monkeypatch.setattr(compiler, "compile_source", spy)
    assert compiler.cubin(SOURCE, "sm_80") == compiler.cubin(SOURCE, "sm_80")
    assert spy.call_count == 1
    compiler.cubin(SOURCE, "sm_90")
    compiler.cubin(SOURCE.replace("1", "2"), "sm_80")
    monkeypatch.setattr(compiler, "EXACT", compiler.EXACT[:-1])
    compiler.cubin(SOURCE, "sm_80")
    assert spy.call_count == 4


def test_a_module_is_unloaded_once_its_kernel_is_dropped_and_the_device_is_done(emulated_cupy):
    loader = Loader(emulated_cupy, "sm_90")
    kernel = loader.load(SOURCE, "fill")
    module = weakref.ref(kernel._function.module)
    with machine.counting() as counts:
        other = loader.load(SOURCE, "fill")
        del kernel
        gc.collect()
    assert module() is not None and not counts
    with machine.counting() as counts:
        loader.load(SOURCE, "fill")
    assert module() is None and counts == {"waits": 1}
    assert other._function.module is not None
