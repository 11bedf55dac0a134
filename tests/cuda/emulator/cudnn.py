"""The stand-in for the `cudnn` module. It sees descriptors and addresses, and no array.

A graph's operation `name` is the function of that name in a `cudnn_*.py` beside this file. It takes
the real method's keywords, and returns an `Operation`.
"""

import ctypes
import importlib
from collections.abc import Callable
from enum import Enum
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.cuda.emulator import machine
from tests.cuda.emulator.machine import RefusedError

data_type = SimpleNamespace(
    HALF=np.dtype(np.float16),
    BFLOAT16=np.dtype(ml_dtypes.bfloat16),
    FLOAT=np.dtype(np.float32),
    INT64=np.dtype(np.int64),
)
heur_mode = Enum("heur_mode", "A FALLBACK")
numerical_note = Enum(
    "numerical_note",
    "TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION NONDETERMINISTIC FFT WINOGRAD",
)

_ALIGNMENT = 16


class cudnnGraphNotSupportedError(Exception):  # noqa: N801 - the frontend's name
    pass


class Operation(NamedTuple):
    """What a graph does.

    Attributes:
        results: How many it has. The graph's method returns one bare, and several in a list.
        check: `(*result tensors, barred=names of notes)` returns the bytes of workspace, or raises:
            `cudnnGraphNotSupportedError` as the library does, or `RefusedError` for a form that
            was never seen right.
        compute: `(read)` returns the results. `read(tensor)` gives floats in float64.
    """

    results: int
    check: Callable
    compute: Callable


class Tensor:
    def __init__(self, dim=None, stride=None, data_type=None, uid=None):
        self.dim, self.stride, self.data_type, self.uid = dim, stride, data_type, uid
        self.output = False

    def _set(self, name, value):
        setattr(self, name, value)
        return self

    def __getattr__(self, name):
        if name not in ("set_output", "set_dim", "set_stride", "set_data_type", "set_uid"):
            raise AttributeError(name)
        return partial(self._set, name.removeprefix("set_"))

    def at(self, address):
        """Return the array that this describes at an address."""
        size = self.data_type.itemsize
        items = 1 + sum((dim - 1) * step for dim, step in zip(self.dim, self.stride, strict=True))
        memory = (ctypes.c_char * (items * size)).from_address(address)
        return np.ndarray(self.dim, self.data_type, memory, strides=[s * size for s in self.stride])


def create_handle():
    machine.refuse_in_capture("a new handle")
    return SimpleNamespace(device=machine.Device().id, stream=None)


def set_stream(handle, stream):
    handle.stream = stream


def _operation(name):
    for path in sorted(Path(__file__).parent.glob("cudnn_*.py")):
        if found := getattr(importlib.import_module(f"{__package__}.{path.stem}"), name, None):
            return found
    raise AttributeError(name)


class pygraph:  # noqa: N801 - the frontend's name
    """A graph of one operation."""

    built = 0
    """How many graphs have been built or declined."""

    def __init__(self, *, io_data_type, intermediate_data_type, compute_data_type, handle):
        if not intermediate_data_type == compute_data_type == data_type.FLOAT:
            raise RefusedError("only float32 arithmetic was seen to work")
        machine.require_current(handle.device)
        self._inputs, self._barred, self._stages = [], set(), []

    def tensor(self, *, dim, stride, data_type, uid):
        if len(dim) != len(stride) or min(*dim, *stride) < 1:
            raise RefusedError(f"sizes {dim} and strides {stride} must be positive")
        self._inputs.append(Tensor(dim, stride, data_type, uid))
        return self._inputs[-1]

    def __getattr__(self, name):
        return partial(self._add, _operation(name))

    def _add(self, operation, **keywords):
        self._operation = operation(**keywords)
        self._results = [Tensor() for _ in range(self._operation.results)]
        return self._results if len(self._results) > 1 else self._results[0]

    def _reach(self, stage, *, after):
        if self._stages[-1:] != after.split():
            raise RefusedError(f"{stage} cannot follow {self._stages}")
        self._stages.append(stage)

    def validate(self):
        self._reach("validate", after="")
        pygraph.built += 1
        uids = [tensor.uid for tensor in (*self._inputs, *self._results)]
        if len(set(uids) - {None}) < len(uids) or not all(t.output for t in self._results):
            raise RefusedError("each result must be an output, and each tensor have its own uid")

    def build_operation_graph(self):
        self._reach("build_operation_graph", after="validate")

    def create_execution_plans(self, modes):
        self._reach("create_execution_plans", after="build_operation_graph")

    def deselect_numeric_notes(self, notes):
        self._barred |= {note.name for note in notes}

    def check_support(self):
        self._reach("check_support", after="create_execution_plans")
        self._workspace = self._operation.check(*self._results, barred=self._barred)

    def build_plans(self):
        self._reach("build_plans", after="check_support")

    def get_workspace_size(self):
        return self._workspace

    def execute(self, pointers, workspace, *, handle):
        machine.require_current(handle.device)
        tensors = (*self._inputs, *self._results)
        if self._stages[-1] != "build_plans" or set(pointers) != {t.uid for t in tensors}:
            raise RefusedError("a built graph runs with an address for each of its tensors")
        if any(type(at) is not int or at % _ALIGNMENT for at in (*pointers.values(), workspace)):
            raise RefusedError(f"an address must be an int, and a multiple of {_ALIGNMENT}")
        arrays = {tensor: tensor.at(pointers[tensor.uid]) for tensor in tensors}
        machine.stream_at(handle.stream).submit(partial(self._run, arrays, workspace), "launches")

    @np.errstate(all="ignore")
    def _run(self, arrays, workspace):
        def read(tensor):
            wide = np.int64 if tensor.data_type == data_type.INT64 else np.float64
            return arrays[tensor].astype(wide)

        ctypes.memset(workspace, 0xFF, self._workspace)
        for tensor, values in zip(self._results, self._operation.compute(read), strict=True):
            if list(values.shape) != tensor.dim:
                raise RefusedError(f"a result of shape {values.shape} was given {tensor.dim}")
            arrays[tensor][...] = values
