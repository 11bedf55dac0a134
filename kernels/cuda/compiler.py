"""Compiling CUDA C++ with exact arithmetic. NVRTC needs no driver and no GPU.

CuPy's own compilation appends `-ftz=true`, which would flush subnormal numbers to zero.
"""

from typing import NamedTuple

from dualopt.kernels import cache
from dualopt.kernels.cuda.library import load_cupy

EXACT = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")


class Compiled(NamedTuple):
    """What NVRTC makes of a source file."""

    cubin: bytes
    ptx: str
    log: str


def compile_source(source: str, architecture: str, *options: str) -> Compiled:
    """Compile for an architecture such as "sm_90"."""
    nvrtc = load_cupy().cuda.nvrtc
    program = nvrtc.createProgram(source, "dualopt.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*EXACT, f"--gpu-architecture={architecture}", *options])
        ptx = nvrtc.getPTX(program)
        text = ptx.decode() if isinstance(ptx, bytes) else ptx
        # CuPy drops a cubin's last byte, a zero, as if it ended a string. The loader needs it back.
        return Compiled(nvrtc.getCUBIN(program) + b"\0", text, nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise RuntimeError(
            f"NVRTC cannot compile a kernel for {architecture}: {error}\n{log}"
        ) from None
    finally:
        nvrtc.destroyProgram(program)


def cubin(source: str, architecture: str) -> bytes:
    """Return the machine code of a source file, compiling it if no process has yet."""
    identity = repr((load_cupy().cuda.nvrtc.getVersion(), EXACT, architecture, source))
    return cache.cached(identity, lambda: compile_source(source, architecture).cubin)
