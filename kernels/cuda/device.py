"""A GPU as a device: CuPy arrays and raw kernels."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from dualopt.kernels.calls import NOTHING, Call, Joinable, in_turn
from dualopt.kernels.copies import dense
from dualopt.kernels.cuda.add_rows import bind_add_rows, bind_sum_rows
from dualopt.kernels.cuda.graphs import CudaGraph
from dualopt.kernels.cuda.library import GpuUnavailableError, count_gpus, load_cupy
from dualopt.kernels.cuda.mirror import CudaMirror
from dualopt.kernels.cuda.modules import Loader
from dualopt.kernels.cuda.offload import HostMemory
from dualopt.kernels.cuda.paths import is_plain
from dualopt.kernels.cuda.products import Products
from dualopt.kernels.cuda.range_checks import RangeChecks
from dualopt.kernels.cuda.render import render, shipped_source
from dualopt.kernels.cuda.render_lines import Teams, render_lines
from dualopt.kernels.cuda.runner import CudaRunner
from dualopt.kernels.device import CUDAPlace, Device, HostArray, LineLauncher, Mirror
from dualopt.kernels.dtypes import INT64, DType
from dualopt.kernels.ir.lines import LineKernel
from dualopt.kernels.launch import Array, Launch, Runner
from dualopt.kernels.locks import cached_property

_MOST_KEPT = 256  # kernels of one kind that stay loaded when no plan or launcher uses them
_WORTH_TRIMMING = 1 << 28  # bytes; emptying the pool waits for the device
_STAYING = nullcontext()


class _ForeignStream(NamedTuple):
    """Another library's stream, in CUDA's stream protocol."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def _copy_within(target: Array, source: Array) -> None:
    """Copy between arrays of one GPU. The driver's own copy costs the host less than a kernel."""
    to, start, size = target.data, source.data, target.nbytes
    alike = source.dtype == target.dtype and source.shape == target.shape
    is_dense = source.flags.c_contiguous and target.flags.c_contiguous
    if alike and is_dense and 0 < size <= abs(to.ptr - start.ptr):
        to.copy_from_device_async(start, size)
    else:
        target[...] = source


class CudaDevice(Device):
    """One GPU. Get it with `gpu`."""

    alignment, span = 512, 1024
    library_limit = 0  # CuPy's own kernels flush subnormal numbers to zero

    def __init__(self, index: int) -> None:
        self.index = index
        self.place = CUDAPlace(index)
        self.xp = load_cupy()
        self._runtime, self._context = self.xp.cuda.runtime, self.xp.cuda.driver.ctxGetCurrent
        with self.active():
            self.architecture = f"sm_{self.xp.cuda.Device(index).compute_capability}"
        load, kept = Loader(self.xp, self.architecture).load, lru_cache(maxsize=_MOST_KEPT)
        self._function = kept(load)
        self._kernel = kept(lambda kernel: load(render(kernel), kernel.symbol))
        self._host_memory = HostMemory(self.xp, index, self.active)
        self._foreign_stream = kept(self._wrapped)
        self._line_kernel = kept(lambda k, held: load(render_lines(k, held), k.symbol))

    def active(self) -> AbstractContextManager[Any]:
        if not self._context():
            # This thread has chosen no GPU. Going back to GPU 0 would create a context there.
            self._runtime.setDevice(self.index)
        if self._runtime.getDevice() == self.index:
            return _STAYING
        scope: AbstractContextManager[Any] = self.xp.cuda.Device(self.index)
        return scope

    def on_stream(self, handle: int) -> AbstractContextManager[Any]:
        if (active := self.active()) is _STAYING:
            stream: AbstractContextManager[Any] = self._foreign_stream(handle)
            return stream
        return self._switching(active, handle)

    @contextmanager
    def _switching(self, active: AbstractContextManager[Any], handle: int) -> Iterator[None]:
        with active, self._foreign_stream(handle):
            yield

    def _wrapped(self, handle: int) -> Any:
        return self.xp.cuda.Stream.from_external(_ForeignStream(handle))

    def borrowing(
        self, allocate: Callable[[int], tuple[int, object]]
    ) -> AbstractContextManager[Any]:
        cuda = self.xp.cuda

        def pointer(nbytes: int) -> Any:
            address, owner = allocate(max(nbytes, 1))
            return cuda.MemoryPointer(cuda.UnownedMemory(address, nbytes, owner, self.index), 0)

        scope: AbstractContextManager[Any] = cuda.using_allocator(pointer)
        return scope

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        with self.active():
            return self.xp.empty(shape, dtype)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        with self.active():
            return self.xp.zeros(shape, dtype)

    def offloaded_zeros(
        self, shape: tuple[int, ...], dtype: DType, is_capturing: Callable[[], bool] | None = None
    ) -> Array:
        with self.active():
            memory = self._host_memory.zeros(math.prod(shape) * dtype.itemsize, is_capturing)
            return self.carve(memory, 0, shape, dtype)

    def is_offloaded(self, array: Array) -> bool:
        with self.active():
            return array.size > 0 and self._host_memory.holds(array)

    def write(self, target: Array, source: HostArray | Array) -> None:
        with self.active():
            if not isinstance(source, np.ndarray | np.generic):
                _copy_within(target, source)
            elif not target.flags.c_contiguous:
                target[...] = self.upload(np.asarray(source))
            elif target.size:
                target.set(host := np.asarray(source, order="C"))
                # From pinned memory the copy is only queued, and the caller may refill its buffer.
                if self._runtime.pointerGetAttributes(host.ctypes.data).type:
                    self.xp.cuda.get_current_stream().synchronize()

    def download(self, array: Array) -> HostArray:
        with self.active():
            host = np.asarray(array.get(order="C"))
            self._raise_failed_check()
        return host

    def unpickled(self, array: Array) -> Array:
        is_here = array.device.id == self.index  # CuPy unpickles to the current GPU
        return array if is_here else self.upload(array.get())

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def addresses(self, arrays: list[Array]) -> list[int]:
        return [array.data.ptr if array.flags.c_contiguous else 0 for array in arrays]

    def starts(self, arrays: list[Array]) -> list[int]:
        return [array.data.ptr for array in arrays]

    def at_address(
        self, address: int, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] | None
    ) -> Array:
        steps = (
            zip(shape, strides, strict=True) if strides else [(math.prod(shape), dtype.itemsize)]
        )
        nbytes = dtype.itemsize + sum((size - 1) * stride for size, stride in steps)
        memory = self.xp.cuda.UnownedMemory(address, nbytes, None, self.index)
        return self.xp.ndarray(shape, dtype, self.xp.cuda.MemoryPointer(memory, 0), strides)

    def is_writable(self, array: Array) -> bool:
        # CuPy has no read-only flag, but a broadcast view has many elements in one place.
        strides = zip(array.shape, array.strides, strict=True)
        return array.size == 0 or all(stride != 0 or size == 1 for size, stride in strides)

    def add_rows(self, target: Array, rows: Array, values: Array) -> Call:
        return bind_add_rows(self, self._function, target, rows, values)

    def sum_rows(
        self, named: Array, sums: Array, rows: Array, values: Array, size: int, padding: int
    ) -> Call:
        return bind_sum_rows(self, self._function, named, sums, rows, values, size, padding)

    def range_check(
        self,
        indices: Array,
        low: int,
        high: int,
        error: Callable[[int], Exception],
        ignored: int | None = None,
    ) -> Call:
        if not indices.size:
            return NOTHING
        wide, copy = dense(self, indices, INT64)
        return in_turn(copy, self._checks.bind(wide, low, high, error, ignored))

    @cached_property
    def _checks(self) -> RangeChecks:
        return RangeChecks(self, self._function(shipped_source("check_range.cu"), "check_range"))

    def _raise_failed_check(self) -> None:
        if "_checks" in vars(self):
            self._checks.raise_failure()

    def mirror(self, host: HostArray) -> Mirror:
        with self.active():
            return CudaMirror(self.xp, host, self.upload(host))

    def runner(self, launches: Sequence[Launch]) -> Runner:
        with self.active():
            return CudaRunner(self, launches, self._kernel)

    def line_launcher(self, kernel: LineKernel, lines: int, width: int) -> LineLauncher:
        if not lines:  # CuPy would turn a grid of 0 into 1
            return lambda *words: NOTHING
        teams = Teams.of(kernel, lines, width)
        with self.active():
            function = self._line_kernel(kernel, teams.held)
        launch = partial(function, (teams.blocks,), (teams.threads,))
        return lambda *words: Joinable(
            launch, tuple(np.array((lines, teams.size, *words), np.int64))
        )

    @cached_property
    def products(self) -> Products:
        """Its cuBLASLt, which is loaded for the first product."""
        return Products(self)

    def product(self, out: Array, x: Array, y: Array, bias: Array | None = None) -> Call:
        return self.products.bind(out, x, y, bias)

    def join(self, calls: Sequence[Joinable]) -> Call | None:
        return None if is_plain() else CudaGraph(self.xp, calls)

    def make_room(self, nbytes: int) -> None:
        if nbytes >= _WORTH_TRIMMING:
            with self.active():
                self.xp.get_default_memory_pool().free_all_blocks()

    def wait(self) -> None:
        with self.active():
            self.xp.cuda.get_current_stream().synchronize()
            self._raise_failed_check()

    def describe(self) -> str:
        name = self.xp.cuda.runtime.getDeviceProperties(self.index)["name"].decode()
        return f"{name}, {self.architecture}, CuPy {self.xp.__version__}"


@cache
def gpu(index: int) -> CudaDevice:
    """Return a GPU, or raise an error that says why it cannot be used."""
    count = count_gpus()
    if index >= count:
        raise GpuUnavailableError(f"there is no gpu:{index}: the last one is gpu:{count - 1}")
    return CudaDevice(index)
