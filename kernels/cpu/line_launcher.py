"""Launching a line kernel on the CPU: one direct native call, or tasks for threads if long."""

import struct
from functools import lru_cache, partial

from dualopt.kernels.cpu.compiler import MOST_KEPT, Code, compile_rendered
from dualopt.kernels.cpu.fingerprints import fingerprint, layer_fingerprint
from dualopt.kernels.cpu.native import over_range
from dualopt.kernels.cpu.render_lines import render_lines
from dualopt.kernels.cpu.target import Target
from dualopt.kernels.device import LineLauncher
from dualopt.kernels.ir.lines import LineKernel

_COST_PER_THREAD = 1_000_000  # less work than this does not pay for waking a worker
_FEW_ELEMENTS = 1 << 14  # for these, the time to compile matters more than the time to run
_MOST_TASKS = 256
_RENDERER = layer_fingerprint()


@lru_cache(maxsize=MOST_KEPT)
def _compiled(kernel: LineKernel, target: Target, compact: bool) -> Code:
    identity = f"{_RENDERER} {compact} {fingerprint(kernel)}"
    render = partial(render_lines, kernel, target, compact)
    return compile_rendered(identity, render, kernel.symbol, target)


def line_launcher(kernel: LineKernel, lines: int, width: int, target: Target) -> LineLauncher:
    """Compile a kernel, and return its launcher for so many lines of up to `width` elements."""
    code = _compiled(kernel, target, lines * width < _FEW_ELEMENTS)
    shares = min(lines, lines * width * kernel.cost // _COST_PER_THREAD)
    call = over_range(code, lines, min(lines, 4 * shares, _MOST_TASKS), shares - 1)
    entry = struct.Struct(f"{1 + len(kernel.slots)}q").pack
    return lambda *words: call(entry(lines, *words))
