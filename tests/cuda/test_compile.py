"""Every kernel compiles for sm_80 and sm_90 with exact arithmetic, wide accesses and no spills."""

import re
import struct
from functools import cache
from unittest import mock

import pytest

import dualopt
from dualopt import nn
from dualopt.eager.ops.normalizing import normalize
from dualopt.kernels import pointwise
from dualopt.kernels.cuda import add_rows, compiler
from dualopt.kernels.cuda.library import load_cupy
from dualopt.kernels.cuda.render import shipped_source
from dualopt.kernels.cuda.render_lines import render_lines
from dualopt.kernels.dtypes import FLOAT32
from dualopt.kernels.places import device_at
from tests.dualopt.optimizer import runs
from tests.dualopt.optimizer.catalog import CASES, every_optimizer

every_architecture = pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])

INEXACT = {
    "contraction": r"\b(fma|mad)\.[\w.]*f(16|32|64)",
    # Without a rounding mode, the assembler is free to contract these later.
    "unrounded": r"\b(add|sub|mul)\.(ftz\.)?f(32|64)",
    "flushing": r"\.ftz\b",
    "approximation": r"\.approx\b|\bdiv\.full\b",
}


def sources(case, setup):
    opt, _ = runs.build(case, setup, runs.parameters(dtype=runs.SETUPS[setup][0]))
    return opt.kernel_sources("cuda")


_ADAM = sources(next(case for case in CASES if case.id == "Adam"), "float32")
ADAM = next(text for name, text in _ADAM.items() if name.startswith("update ["))

POINTWISE = {
    "erf": dualopt.erf,
    "gelu": nn.functional.gelu,
    "gelu-tanh": lambda x: nn.functional.gelu(x, approximate=True),
    "relu": nn.functional.relu,
    "sigmoid": nn.functional.sigmoid,
    "silu": nn.functional.silu,
    "broadcast": lambda x: x.T * x[0] + x[:, :1],
    "softmax": nn.functional.softmax,
    "log_softmax": lambda x: nn.functional.log_softmax(x, 0),
    "normalize": lambda x: normalize(x, x[0], x[1], axes=1, epsilon=1e-5),
    "cross_entropy": lambda x: nn.functional.cross_entropy(x, dualopt.to_tensor([0, 1])),
    "bernoulli": lambda x: dualopt.bernoulli(x / 4),
    "rand": lambda x: dualopt.rand(x.shape, x.dtype),
    "randn": lambda x: dualopt.randn(x.shape, x.dtype),
    "randint": lambda x: dualopt.randint(0, 10, x.shape),
    "randperm": lambda x: dualopt.randperm(3),
}


def compiled(source, architecture, *options):
    # Where there is a driver, a hit in NVRTC's own cache would leave out the assembler's report.
    fresh = ["--no-cache"] if load_cupy().cuda.nvrtc.getVersion() >= (12, 9) else []
    return compiler.compile_source(source, architecture, "--ptxas-options=-v", *fresh, *options)


def faults(result):
    """Return the names of what is wrong with a compiled kernel."""
    found = {name for name, pattern in INEXACT.items() if re.search(pattern, result.ptx)}
    local = re.findall(r"(\d+) bytes (stack frame|spill)", result.log)
    assert local, f"the assembler gave no report: {result.log}"
    found |= {kind for count, kind in local if int(count)}
    return found | ({"warning"} if "warning" in result.log.lower() else set())


def narrow_accesses(source, ptx):
    """Return the directions in which a kernel's widest arrays do not move 128 bits at a time.

    A lane holds 4 neighbours if any array has 32 bits or more, so 16-bit arrays beside those move
    64 bits at a time.
    """
    run = re.search(r"constexpr int RUN = (\d+)", source)
    narrow = set()
    for side, verb in (("in", "ld"), ("out", "st")):
        if widths := re.findall(rf"\b[fiu](\d+) {side}_\w+\[8\];", source):
            wanted = min(128, int(run[1]) * max(map(int, widths)))
            vectors = re.findall(rf"\b{verb}\.global(?:\.nc)?\.v(\d)\.[a-z](\d+)", ptx)
            if max((int(lanes) * int(bits) for lanes, bits in vectors), default=0) < wanted:
                narrow.add(verb)
    return narrow


@cache  # rules share their kernels for norms and counts
def assert_sound(source, architecture):
    result = compiled(source, architecture)
    assert f".target {architecture}" in result.ptx
    assert not faults(result), result.log
    assert not narrow_accesses(source, result.ptx)


@every_architecture
@runs.every_setup
@every_optimizer
def test_an_optimizers_kernels_are_sound(case, setup, architecture):
    for source in sources(case, setup).values():
        assert_sound(source, architecture)


@every_architecture
@pytest.mark.in_turns("name")
@pytest.mark.parametrize("name", POINTWISE)
def test_an_ops_kernels_are_sound(name, architecture):
    device, kernels = device_at("cpu"), set()

    def launcher(kernel, lines, width):
        kernels.add(kernel)
        return type(device).line_launcher(device, kernel, lines, width)

    pointwise._launcher.cache_clear()
    with mock.patch.multiple(device, create=True, line_launcher=launcher, library_limit=0):
        for dtype in ("float16", "bfloat16", "float32", "float64"):
            x = dualopt.to_tensor([[1.0, 2.0], [0.5, 3.0]], dtype, stop_gradient=False)
            result = POINTWISE[name](x)
            if not result.stop_gradient:
                result.sum().backward()
    assert kernels
    for source in set(map(render_lines, kernels)):
        assert_sound(source, architecture)


@every_architecture
def test_adding_rows_is_sound(architecture):
    assert_sound(add_rows.source(FLOAT32), architecture)
    assert_sound(shipped_source("check_range.cu"), architecture)


@pytest.mark.parametrize(
    ("exact", "loose", "fault"),
    [
        ("--fmad=false", "--fmad=true", "contraction"),
        ("--ftz=false", "--ftz=true", "flushing"),
        ("--prec-div=true", "--prec-div=false", "approximation"),
        ("--prec-sqrt=true", "--prec-sqrt=false", "approximation"),
    ],
)
def test_a_loosened_option_is_caught(exact, loose, fault, monkeypatch):
    monkeypatch.setattr(compiler, "EXACT", [loose if o == exact else o for o in compiler.EXACT])
    assert fault in faults(compiled(ADAM, "sm_90"))


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("__launch_bounds__(128)", "__launch_bounds__(1024, 2)", "spill"),
        ("#pragma unroll", "#pragma unroll 1", "stack frame"),
        ("const int lane =", "int unused; const int lane =", "warning"),
    ],
)
def test_a_bug_planted_in_the_text_is_caught(right, wrong, fault):
    assert fault in faults(compiled(ADAM.replace(right, wrong), "sm_90"))


def test_scalar_accesses_are_caught():
    source = ADAM.replace("if (whole)", "if (false)")
    assert narrow_accesses(source, compiled(source, "sm_90").ptx) == {"ld", "st"}


def update_of(kind):
    found = kind(runs.parameters([(4096,)])).kernel_sources("cuda")
    return next(text for name, text in found.items() if name.startswith("update ["))


def count_instructions(cubin):
    """Return how many instructions, of 16 bytes each, a cubin's executable sections hold."""
    (first,), (size, count) = (
        struct.unpack_from("<Q", cubin, 40),
        struct.unpack_from("<2H", cubin, 58),
    )
    sections = (struct.unpack_from("<8xQ16xQ", cubin, first + k * size) for k in range(count))
    return sum(length for flags, length in sections if flags & 4) // 16


def test_the_8_bit_adamw_kernel_has_at_most_1300_instructions():
    source = update_of(dualopt.optimizer.AdamW8bit)
    wide, narrow = (count_instructions(compiled(s, "sm_90").cubin) for s in (ADAM, source))
    assert 0 < wide < narrow <= 1300


def test_folds_of_integers_compile_for_a_gpu_without_warp_reductions():
    source = update_of(dualopt.optimizer.AdamW4bit)
    assert "redux" not in compiled(source, "sm_75").ptx
    assert "redux" in compiled(source, "sm_80").ptx


def test_a_cubin_is_a_whole_elf_file():
    cubin = compiler.compile_source(ADAM, "sm_90").cubin
    programs_at, sections_at = struct.unpack_from("<QQ", cubin, 32)
    program_size, programs, section_size, sections = struct.unpack_from("<4H", cubin, 54)
    assert cubin.startswith(b"\x7fELF")
    assert len(cubin) >= programs_at + programs * program_size
    assert len(cubin) >= sections_at + sections * section_size


def test_a_failure_carries_the_compilers_message():
    with pytest.raises(RuntimeError, match="(?s)cannot compile a kernel for sm_80.*missing_name"):
        compiler.compile_source("__global__ void f() { missing_name(); }", "sm_80")
