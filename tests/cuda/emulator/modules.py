"""NVRTC and raw modules: the real PTX checks each launch, and g++'s build of the text runs it."""

import json
import re
from typing import NamedTuple

import numpy as np
from cupy.cuda import nvrtc

from tests.cuda.emulator import machine, native
from tests.cuda.emulator.arrays import Array
from tests.cuda.emulator.machine import RefusedError

_C_TYPES = {"i64": "int64", "long long": "int64", "float": "float32", "double": "float64"}


class Nvrtc:
    """The real compiler, stopped at PTX. Its "cubin" holds that and the source."""

    def __init__(self):
        self._sources = {}
        self.getVersion = lambda: ("emulated", *nvrtc.getVersion())
        self.createProgram, self.compileProgram = self._create, self._compile
        self.getCUBIN = self._cubin

    def __getattr__(self, name):
        return getattr(nvrtc, name)

    def _create(self, source, *rest):
        program = nvrtc.createProgram(source, *rest)
        self._sources[program] = source
        return program

    def _compile(self, program, options):
        nvrtc.compileProgram(program, [option.replace("=sm_", "=compute_") for option in options])

    def _cubin(self, program):
        ptx = nvrtc.getPTX(program)
        text = ptx.decode() if isinstance(ptx, bytes) else ptx
        return json.dumps([self._sources.pop(program), text]).encode()


class Parameter(NamedTuple):
    """PTX gives the size and kind. It cannot tell a pointer from an integer; the source can."""

    ptx_type: str
    points_to: str | None

    def value_of(self, argument):
        if self.points_to:
            if not isinstance(argument, Array) or argument.dtype != self.points_to:
                raise RefusedError(f"expected a device array of {self.points_to}")
            if not argument.flags.c_contiguous:
                raise RefusedError("a raw kernel ignores strides")
            machine.require_current(argument.device.id)
            return np.array(argument.data.ptr, np.uint64)
        if not isinstance(argument, np.generic):
            raise RefusedError(f"expected a NumPy scalar, got {type(argument).__name__}")
        kinds = "f" if self.ptx_type[0] == "f" else "iu"
        if argument.dtype.kind not in kinds or 8 * argument.itemsize != int(self.ptx_type[1:]):
            raise RefusedError(f"expected .{self.ptx_type}, got {argument.dtype}")
        return np.array(argument)


def _parameters(source, ptx, name):
    listed = re.search(rf"\.entry {name}\(([^)]*)\)", ptx)[1]
    declared = re.search(rf"\b{name}\(([^)]*)\) {{", source)[1].split(",")
    pointees = [re.match(r"\s*(?:const )?([\w ]+)\*", text) for text in declared]
    return [
        Parameter(ptx_type, pointee and _C_TYPES[pointee[1]])
        for ptx_type, pointee in zip(re.findall(r"\.param \.(\w+)", listed), pointees, strict=True)
    ]


class Function:
    def __init__(self, module, source, ptx, name):
        self.module = module
        self._parameters = _parameters(source, ptx, name)
        bound = re.search(r"\.maxntid (\d+)", ptx)
        self._most_threads = int(bound[1]) if bound else 1024
        self._entry = native.load_entry(source, name)
        self._index = machine.Device().id

    def __call__(self, grid, block, args):
        machine.require_current(self._index)
        (blocks,), (threads,) = grid, block
        if not 0 < blocks < 2**31:
            raise RefusedError(f"a grid of {blocks}")
        if threads % 32 or not 0 < threads <= self._most_threads:
            raise RefusedError(f"a block of {threads} threads")
        if len(args) != len(self._parameters):
            raise RefusedError(f"expected {len(self._parameters)} arguments, got {len(args)}")
        values = [p.value_of(given) for p, given in zip(self._parameters, args, strict=True)]
        stream = machine.get_current_stream()
        stream.submit(lambda: native.run_grid(self._entry, blocks, threads, values), "launches")


class Module:
    """Loads only machine code, since CuPy compiles source with subnormal numbers flushed."""

    def load(self, cubin):
        self._source, self._ptx = json.loads(cubin.rstrip(b"\0"))

    def get_function(self, name):
        return Function(self, self._source, self._ptx, name)
