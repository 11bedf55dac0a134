"""Launching a line kernel on the CPU: one direct native call, or tasks for threads if long."""

import ctypes
import struct
from functools import lru_cache, partial

import numpy as np

from dualopt.kernels.calls import Call
from dualopt.kernels.cpu.compiler import MOST_KEPT, Code, compile_rendered
from dualopt.kernels.cpu.fingerprints import fingerprint, layer_fingerprint
from dualopt.kernels.cpu.render_lines import render_lines
from dualopt.kernels.cpu.target import Target
from dualopt.kernels.cpu.tasks import Tasks
from dualopt.kernels.device import LineLauncher
from dualopt.kernels.ir.lines import LineKernel

_COST_PER_THREAD = 6_000_000  # less work than this is done before a worker has woken
_FEW_ELEMENTS = 1 << 14  # for these, the time to compile matters more than the time to run
_MOST_TASKS = 64
_RENDERER = layer_fingerprint()
_NATIVE = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)


@lru_cache(maxsize=MOST_KEPT)
def _compiled(kernel: LineKernel, target: Target, compact: bool) -> Code:
    identity = f"{_RENDERER} {compact} {fingerprint(kernel)}"
    render = partial(render_lines, kernel, target, compact)
    return compile_rendered(identity, render, kernel.symbol, target)


def line_launcher(kernel: LineKernel, lines: int, width: int, target: Target) -> LineLauncher:
    """Compile a kernel, and return its launcher for so many lines of up to `width` elements."""
    code = _compiled(kernel, target, lines * width < _FEW_ELEMENTS)
    shares = min(lines, lines * width * kernel.cost // _COST_PER_THREAD)
    if shares < 2:
        native, entry = code.function(_NATIVE), struct.Struct(f"{1 + len(kernel.slots)}q").pack
        return lambda *words: partial(native, entry(lines, *words), 0, lines)

    count = min(lines, 4 * shares, _MOST_TASKS)
    bounds = np.arange(count + 1) * lines // count
    template = np.stack([np.full(count, code.address), bounds[1:], bounds[:-1], bounds[1:]], axis=1)

    def shared(*words: int) -> Call:
        entry, pieces = np.array([lines, *words], np.int64), template.copy()
        pieces[:, 1] = entry.ctypes.data
        return Tasks([(pieces, np.arange(count))], shares - 1, target, (entry, code)).run

    return shared
