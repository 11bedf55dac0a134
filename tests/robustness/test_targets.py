"""Kernels compile for processors that we may not have, and call no helper that the JIT lacks."""

import ctypes
import io
from dataclasses import replace
from unittest import mock

import llvmlite.binding as llvm
import pytest
from elftools.elf.elffile import ELFFile

import dualopt
from dualopt import nn
from dualopt.kernels import pointwise
from dualopt.kernels.cpu import driver, line_launcher
from dualopt.kernels.cpu.compiler import optimized
from dualopt.kernels.cpu.render import render
from dualopt.kernels.cpu.render_lines import render_lines
from dualopt.kernels.cpu.target import Target
from dualopt.kernels.dtypes import FLOATS, INTEGERS
from dualopt.optimizer import report
from dualopt.parallel import sums
from tests.dualopt.optimizer import runs
from tests.dualopt.optimizer.catalog import CASES
from tests.eager import cases
from tests.matrix import turn

X86 = "x86_64-unknown-linux-gnu"
TARGETS = {
    "avx512": Target(X86, "x86-64-v4", frozenset({"+avx", "+avx2", "+avx512f", "+f16c"})),
    "sse2": Target(X86, "x86-64", frozenset()),
    "avx": Target(X86, "sandybridge", frozenset({"+avx"})),
    "aarch64": Target("aarch64-unknown-linux-gnu", "generic", frozenset()),
}
SUPPLIED = {"memcpy", "memset"}


def helpers(source, target):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = target.machine()
    elf = ELFFile(io.BytesIO(machine.emit_object(optimized(source, machine))))
    symbols = elf.get_section_by_name(".symtab").iter_symbols()
    return {s.name for s in symbols if s.name and s["st_shndx"] == "SHN_UNDEF"}


def update_kernels(rules):
    """The given rules with float16 and with 8 bits, and one rule with every set-up."""
    kernels = [sums._kernel(dtype, 2) for dtype in FLOATS | INTEGERS]
    for case in CASES:
        for setup, (dtype, _, _) in runs.SETUPS.items():
            if case.id == "Lamb" or (case in rules and ("value" in setup or "8bit" in setup)):
                opt, _ = runs.build(case, setup, runs.parameters([(300,)] * 3, dtype))
                opt._custody.engine._loss_scale = object() if "scaled" in setup else None
                kernels += report.kernels(opt._custody.engine).values()
    return list(dict.fromkeys(kernels))


def line_kernels(ops):
    """The named ops and their gradients, as a program fuses them."""
    pointwise._launcher.cache_clear()
    with mock.patch.object(line_launcher, "_compiled", wraps=line_launcher._compiled) as spy:
        for dtype in ("float16", "float64"):
            for case in (case for case in cases.CASES if case.op_name in ops):
                arrays = case.arrays(dtype)
                tensors = [dualopt.to_tensor(a, stop_gradient=case.writes) for a in arrays]
                if not (out := dualopt.jit.to_static(case.op)(*tensors)).stop_gradient:
                    out.backward()
            x = dualopt.randn([3, 5], dtype) + dualopt.rand([5], dtype)
            nn.functional.cross_entropy(nn.functional.dropout(x), dualopt.randint(0, 5, [3]))
    return list(dict.fromkeys(call.args[0] for call in spy.call_args_list))


@pytest.mark.parametrize("name", TARGETS)
def test_no_kernel_needs_a_helper_beyond_copying_memory(name, pytestconfig):
    share = turn(pytestconfig, name, TARGETS)
    rules, ops = CASES[share], list(dict.fromkeys(case.op_name for case in cases.CASES))[share]
    target, updates, lines = TARGETS[name], update_kernels(rules), line_kernels(ops)
    assert len(updates) > 20 + 2 * len(rules) and len(lines) > 40
    sources = [
        *(driver.for_processor(x, target.triple) for x in (driver.LEADER, driver.WORKER)),
        *(render(kernel, target) for kernel in updates),
    ]
    sources += [render_lines(kernel, target, at % 2 == 0) for at, kernel in enumerate(lines)]
    assert set().union(*(helpers(source, target) for source in sources)) == SUPPLIED


def test_the_jit_supplies_those_and_the_check_sees_a_missing_one():
    assert all(llvm.address_of_symbol(n) or hasattr(ctypes.CDLL(None), n) for n in SUPPLIED)
    pretending = replace(TARGETS["sse2"], features=frozenset({"+f16c"}))
    source = render(sums._kernel(dualopt.float16, 2), pretending)
    assert "__truncsfhf2" in helpers(source, TARGETS["sse2"])
