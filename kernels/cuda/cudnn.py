"""cuDNN's graph API, where it is installed: graphs built once for each form, and bound to arrays.

A caller says what a graph computes with a function `describe(graph, *tensors, *options)`, which
gets a `cudnn.pygraph` and a tensor for each input, and returns a tensor for each result.
"""

from __future__ import annotations

import importlib
import importlib.util
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias

from dualopt.kernels.calls import Call, Joinable, holding
from dualopt.kernels.cuda.paths import is_plain
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT64, UINT8, DType
from dualopt.kernels.launch import Array
from dualopt.kernels.locks import fork_safe

PATH = "cuDNN"
ALIGNMENT = 16
"""The number of bytes that cuDNN takes every array's address to be a multiple of."""

Describe: TypeAlias = Callable[..., Sequence[Any]]

_KINDS = {FLOAT16: "HALF", BFLOAT16: "BFLOAT16", FLOAT32: "FLOAT", INT64: "INT64"}
_MOST_KEPT = 256  # graphs and refusals of one device; a graph takes up to a second to build


class Layout(NamedTuple):
    """All that a graph knows of an array. Strides count items."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@cache
def load_cudnn() -> Any:
    """Return the `cudnn` module, or None unless both it and the library are installed."""
    if importlib.util.find_spec("cudnn") is None:
        return None
    finder = importlib.import_module("cuda.pathfinder")  # CuPy brings it
    try:
        # cuDNN opens these by bare name, which finds a wheel's copy only once it is loaded.
        for name in ("cudart", "nvrtc", "cudnn"):
            finder.load_nvidia_dynamic_lib(name)
    except finder.DynamicLibNotFoundError:
        return None
    return importlib.import_module("cudnn")


class Graph:
    """A built graph, which serves any arrays of its layouts."""

    def __init__(self, library: _Library, built: Any) -> None:
        self._library, self._built = library, built
        self._workspace_bytes = int(built.get_workspace_size())

    def bind(self, outs: Sequence[Array], inputs: Sequence[Array]) -> Call:
        """Return the call that fills `outs`."""
        device, arrays = self._library.device, [*inputs, *outs]
        starts = device.starts(arrays)
        if any(start % ALIGNMENT for start in starts):
            raise ValueError(f"cuDNN takes arrays that start at a multiple of {ALIGNMENT} bytes")
        workspace = device.scratch((max(self._workspace_bytes, 1),), UINT8)
        pointers = dict(enumerate(starts, 1))
        call = _Execution(self._library.run, self._built, pointers, device.address(workspace))
        return holding(call, [*arrays, workspace])


class _Execution(Joinable):
    path = PATH


class _Library:
    """cuDNN on one device. Its handle serves one thread at a time."""

    def __init__(self, cudnn: Any, device: Device) -> None:
        self.device, self._cudnn = device, cudnn
        self._lock = fork_safe(threading.Lock())
        with device.active():
            self._handle = cudnn.create_handle()
        self.graph = lru_cache(maxsize=_MOST_KEPT)(self._build)

    def _follow_stream(self) -> None:
        self._cudnn.set_stream(self._handle, self.device.xp.cuda.get_current_stream().ptr)

    def run(self, built: Any, pointers: dict[int, int], workspace: int) -> None:
        with self._lock:
            self._follow_stream()
            built.execute(pointers, workspace, handle=self._handle)

    def _kind(self, layout: Layout) -> Any:
        return getattr(self._cudnn.data_type, _KINDS[layout.dtype])

    def _described(
        self,
        describe: Describe,
        outs: tuple[Layout, ...],
        inputs: tuple[Layout, ...],
        options: tuple[Hashable, ...],
    ) -> Any:
        """Return a graph whose tensors are numbered from 1: the inputs, and then the results."""
        wide = self._cudnn.data_type.FLOAT
        graph = self._cudnn.pygraph(
            io_data_type=self._kind(inputs[0]),
            intermediate_data_type=wide,
            compute_data_type=wide,
            handle=self._handle,
        )
        tensors = [
            graph.tensor(dim=list(x.shape), stride=list(x.strides), data_type=self._kind(x), uid=at)
            for at, x in enumerate(inputs, 1)
        ]
        results = zip(describe(graph, *tensors, *options), outs, strict=True)
        for at, (tensor, x) in enumerate(results, len(inputs) + 1):
            tensor.set_output(True).set_dim(list(x.shape)).set_stride(list(x.strides))
            tensor.set_data_type(self._kind(x)).set_uid(at)
        return graph

    def _build(self, barred: tuple[str, ...], *form: Any) -> Graph | None:
        cudnn = self._cudnn
        with self._lock, self.device.active():
            self._follow_stream()  # the handle's last stream may be gone
            try:
                graph = self._described(*form)
                graph.validate()
                graph.build_operation_graph()
                graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
                graph.deselect_numeric_notes([getattr(cudnn.numerical_note, n) for n in barred])
                graph.check_support()
                graph.build_plans()
            except cudnn.cudnnGraphNotSupportedError:
                return None
            return Graph(self, graph)


_library = cache(_Library)


def is_usable(device: Device) -> bool:
    """Return whether this is a GPU with cuDNN, and the plain path is off."""
    return not device.is_host and not is_plain() and load_cudnn() is not None


def find_graph(
    device: Device,
    describe: Describe,
    outs: Sequence[Layout],
    inputs: Sequence[Layout],
    *options: Hashable,
    barred: tuple[str, ...] = (),
) -> Graph | None:
    """Return the graph for these layouts, or None if cuDNN is not usable or declines them.

    Args:
        describe: The same function object each time, since it is part of the cache's key.
        barred: The names of the `cudnn.numerical_note`s that the algorithm must not have.
    """
    if not is_usable(device) or any(
        x.dtype not in _KINDS or 0 in x.shape for x in (*inputs, *outs)
    ):
        return None
    return _library(load_cudnn(), device).graph(
        barred, describe, tuple(outs), tuple(inputs), options
    )
