"""Generated source has explicit vectors, no licence to reorder, and none of a user's text."""

import re

import numpy as np
import pytest

from dualopt.kernels.cpu.compiler import optimized
from dualopt.kernels.cpu.render import render
from dualopt.kernels.cpu.target import host
from dualopt.kernels.ir.access import store
from dualopt.kernels.ir.elementary import exp
from dualopt.kernels.ir.nodes import Kernel
from dualopt.kernels.ir.trace import sqrt
from dualopt.kernels.launch import Launch
from tests.kernels.harness import host_targets, item


@pytest.mark.parametrize("name", host_targets())
def test_code_is_vectorized_without_fused_multiply_add_or_fast_math(name):
    target, x, y = host_targets()[name], item("x", "f4"), item("y", "f4")
    source = render(Kernel("test", (store(x, exp(x * y + x) / sqrt(y) - x * x),)), target)
    machine = target.machine()
    module = optimized(source, machine)
    for text in (source, str(module)):
        assert f"fmul <{target.lanes} x float>" in text
        assert not re.search(r"\b(fast|contract|reassoc|nnan|ninf|nsz|arcp|afn|fmuladd)\b", text)
    assert not re.search(r"fn?m(add|sub|la|ls)|rsqrt|rcp", machine.emit_assembly(module))


@pytest.mark.parametrize(
    "name",
    ['x"\n}\ndefine void @stray() {', "*/ #include <x> ;\\", "größe\0", "", "memcpy", "entry"],
)
def test_odd_slot_and_kernel_names_stay_text(device, name):
    x = item(name, "f4")
    kernel = Kernel(name, (store(x, x + 1),))
    for identifier in (kernel.symbol, kernel.label(kernel.slots[0])):
        assert re.fullmatch("[a-z][A-Za-z0-9_]*", identifier)
    assert len(re.findall("^define ", render(kernel, host()), re.MULTILINE)) == 1
    array = device.upload(np.zeros(3, "f4"))
    device.runner([Launch(kernel, np.array([3]), {name: [device.address(array)]})]).run([])
    assert device.download(array).tolist() == [1, 1, 1]
