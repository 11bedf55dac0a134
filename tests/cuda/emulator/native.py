"""Building a kernel's unchanged text with g++, and running a grid of it."""

import ctypes
import itertools
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from dualopt.kernels.cache import cached
from tests.cuda.emulator.machine import RefusedError

_HERE = Path(__file__).parent
_COMMON = ("g++", "-std=c++20", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-nodefaultlibs")
_EXACT = ("-O0", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")
_SANITIZED = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
_SWITCH = "DUALOPT_EMULATOR_SANITIZES"
_loads = itertools.count()


def sanitized_environment():
    """Return the environment of a process whose kernels run under ASan and UBSan."""
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libubsan.so", "libstdc++.so")
    ]
    options = "detect_leaks=0:detect_stack_use_after_return=0:alloc_dealloc_mismatch=0"
    options += ":malloc_context_size=0:symbolize=0"
    return os.environ | {_SWITCH: "1", "LD_PRELOAD": ":".join(libraries), "ASAN_OPTIONS": options}


def _library(kind, text, *options, mode=ctypes.DEFAULT_MODE):
    def compile_text():
        environment = {k: v for k, v in os.environ.items() if k != "LD_PRELOAD"}
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, "built.so")
            command = [*_COMMON, *options, "-x", "c++", "-", "-lgcc", "-lm", "-o", built]
            subprocess.run(command, input=text, text=True, check=True, env=environment)
            return built.read_bytes()

    built = cached(repr((_COMMON, options, text)), compile_text)
    # The loader takes a path that it has seen for the library that was there.
    with tempfile.NamedTemporaryFile(suffix=f"-{next(_loads)}.so") as file:
        file.write(built)
        file.flush()
        return kind(file.name, mode)


@cache
def _scheduler():
    text, options = (_HERE / "warps.cpp").read_text(), ("-O2", "-fcf-protection=none")
    library = _library(ctypes.PyDLL, text, *options, mode=ctypes.RTLD_GLOBAL)
    run = library.run_grid  # keeps the GIL: one grid at a time
    run.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    run.restype = ctypes.c_bool
    return run


@cache
def load_entry(source, name):
    """Return a kernel as a C function of a list of pointers to its arguments."""
    _scheduler()
    entry = f'extern "C" void entry(void** values) {{ call_kernel({name}, values); }}\n'
    text = "\n".join([(_HERE / "shim.hpp").read_text(), source, entry])
    return _library(
        ctypes.CDLL, text, *_EXACT, *(_SANITIZED if _SWITCH in os.environ else ())
    ).entry


def run_grid(entry, grid, threads, values):
    """Run every thread of a launch, whose arguments are NumPy arrays of one item."""
    pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
    if not _scheduler()(entry, pointers, grid, threads):
        raise RefusedError("some lanes of a warp ended while others waited for them")
