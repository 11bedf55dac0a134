"""What the layers above need from a device: arrays, their addresses, and a way to run kernels."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from dualopt.kernels.calls import Call, Joinable
from dualopt.kernels.dtypes import INT64, DType
from dualopt.kernels.ir.lines import LineKernel
from dualopt.kernels.launch import Array, Launch, Runner, Words
from dualopt.kernels.locks import cached_property
from dualopt.kernels.products import library_product
from dualopt.kernels.settings import Setting

HostArray: TypeAlias = NDArray[Any]
LineLauncher: TypeAlias = Callable[..., Call]
"""Given a word for each slot of a line kernel, it returns the call that runs the kernel."""

_ALWAYS_ACTIVE = nullcontext()


class Binder(Protocol):
    """What a plan offers the call that it is binding."""

    def scratch(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Return an array in the plan's memory."""

    def blame(self, error: Exception) -> None:
        """Add to an error's message the op, and the user's line that recorded it."""


binder = Setting[Binder | None]("binder", None)


@dataclass(frozen=True)
class Place:
    """Where a tensor lies, as users name it."""

    name: str

    def __repr__(self) -> str:
        return f"Place({self.name})"


class CPUPlace(Place):
    """The host's processor and memory."""

    def __init__(self) -> None:
        super().__init__("cpu")


class CUDAPlace(Place):
    """One NVIDIA GPU, by its number."""

    def __init__(self, device_id: int = 0) -> None:
        if isinstance(device_id, bool) or not isinstance(device_id, int) or device_id < 0:
            raise ValueError(f"a GPU's number must be an integer of at least 0, got {device_id!r}")
        super().__init__(f"gpu:{device_id}")


class Mirror:
    """A small array that the host writes and kernels read."""

    def __init__(self, host: HostArray) -> None:
        self.host = host
        self.array: Array = host

    def push(self) -> None:
        """Make the host's writes visible to the kernels that are launched from now on."""


class Device(ABC):
    """One place's memory and processor. There is one object for each place."""

    place: Place
    xp: Any
    """The array library: NumPy, or one with its interface."""
    is_host = False
    """Whether its arrays are NumPy's."""
    alignment: int
    """The number of bytes that the address of a large array is a multiple of."""
    span: int
    """How many elements make a line, where a kernel is free to choose."""
    library_limit: int
    """Below this many elements, `xp` does an exactly rounded op faster and to the same bits."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Return a new C-contiguous array."""

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Return a new C-contiguous array of zeros, aligned for long use by kernels."""

    @abstractmethod
    def write(self, target: Array, source: HostArray | Array) -> None:
        """Copy an array of the host or of this device into one of the same shape and dtype."""

    @abstractmethod
    def download(self, array: Array) -> HostArray:
        """Return a C-contiguous copy on the host."""

    @abstractmethod
    def address(self, array: Array) -> int:
        """Return the address of an array's first element."""

    @abstractmethod
    def addresses(self, arrays: list[Array]) -> list[int]:
        """Return each array's address, or 0 for one that a kernel cannot walk from there."""

    @abstractmethod
    def starts(self, arrays: list[Array]) -> list[int]:
        """Return the address of each array's first element, whatever its layout."""

    @abstractmethod
    def at_address(
        self, address: int, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...] | None
    ) -> Array:
        """Return an array on another library's memory, which it does not keep alive."""

    @abstractmethod
    def is_writable(self, array: Array) -> bool:
        """Return whether an array's memory may be written."""

    @abstractmethod
    def add_rows(self, target: Array, rows: Array, values: Array) -> Call:
        """Return the call that does `target[rows[i]] += values[i]`, in a fixed order.

        The matrices are dense, not empty, and float32 or float64. A row of -1 is skipped.
        """

    @abstractmethod
    def sum_rows(
        self, named: Array, sums: Array, rows: Array, values: Array, size: int, padding: int
    ) -> Call:
        """Return the call that adds up the `values` of each row, to the bits of `add_rows`.

        `rows` are in `[0, size]`. Sorted, the last of a row's repeats leaves the row in `named`
        and its sum in `sums`. Each other place, and the row `padding`, leaves `size` and zeros.
        """

    @abstractmethod
    def mirror(self, host: HostArray) -> Mirror:
        """Return a mirror of a flat host array."""

    @abstractmethod
    def runner(self, launches: Sequence[Launch]) -> Runner:
        """Compile launches, and make them ready to be run many times."""

    @abstractmethod
    def line_launcher(self, kernel: LineKernel, lines: int, width: int) -> LineLauncher:
        """Compile a line kernel, for so many lines of up to `width` elements."""

    def scratch(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Return an array for the call that is being bound, whose values last for one run of it.

        In a plan it lies in the plan's buffer, where other calls use the same memory.
        """
        plan = binder.get()
        return self.empty(shape, dtype) if plan is None else plan.scratch(shape, dtype)

    def offloaded_zeros(
        self, shape: tuple[int, ...], dtype: DType, is_capturing: Callable[[], bool] | None = None
    ) -> Array:
        """Return `zeros` of this device that take the host's memory. They must not be empty.

        Args:
            is_capturing: Tells whether another library is capturing a graph, which a wait breaks.
        """
        return self.zeros(shape, dtype)

    def is_offloaded(self, array: Array) -> bool:
        """Return whether an array lies in the host's memory, though this device has its own."""
        return False

    def make_room(self, nbytes: int) -> None:  # noqa: B027 - the host keeps no freed memory
        """Give back cached memory that a new array of this size could not use."""

    def range_check(
        self,
        indices: Array,
        low: int,
        high: int,
        error: Callable[[int], Exception],
        ignored: int | None = None,
    ) -> Call:
        """Return the call that checks each integer to be `ignored`, or in `[low, high)`.

        The host raises `error(index)` for one that is not: at once on the CPU, and on a GPU when
        it next waits. So the kernels that follow must skip a bad index.
        """

        def check() -> None:
            host = self.download(indices)
            outside = host[(host < low) | (host >= high)]
            for index in outside[outside != ignored][:1]:
                raise error(int(index))

        return check

    @cached_property
    def fault(self) -> Array:
        """Words whose first is not 0 from a failed range check until the host raises its error."""
        return self.zeros((1,), INT64)

    def join(self, calls: Sequence[Joinable]) -> Call | None:
        """Return one call that does the work of these, each of which has run before, or None."""
        return None

    def product(self, out: Array, x: Array, y: Array, bias: Array | None = None) -> Call:
        """Return the call that fills `out` with `x @ y + bias`, all of one dtype.

        `x` and `y` have two or more axes of any strides, and those before the last two broadcast.
        `bias` has an item for each column. The rows of `out` are dense, with or without gaps
        between them, and it overlaps no operand. Half precision is summed in float32.
        """
        return library_product(self, out, x, y, bias)

    def matmul(self, x: Array, y: Array, out: Array) -> None:
        """Multiply matrices, by the device's BLAS."""
        self.xp.matmul(x, y, out=out)

    def locator(self, like: Sequence[Array]) -> Callable[[list[Array]], Words | None]:
        """Return a fast `addresses` for arrays of these dtypes and shapes; in doubt, None."""
        return lambda arrays: None

    def wait(self) -> None:  # noqa: B027 - the host's work is done when its calls return
        """Return when all queued work is done."""

    @abstractmethod
    def describe(self) -> str:
        """Return what the processor is, for people."""

    def active(self) -> AbstractContextManager[Any]:
        """Return the context in which `xp` and array methods work on this device."""
        return _ALWAYS_ACTIVE

    def borrowing(
        self, allocate: Callable[[int], tuple[int, object]]
    ) -> AbstractContextManager[Any]:
        """Return the context in which a GPU's arrays come from another library's allocator.

        Args:
            allocate: Given a number of bytes, returns their address and what keeps them alive.
        """
        return _ALWAYS_ACTIVE

    def on_stream(self, handle: int) -> AbstractContextManager[Any]:
        """Return the context in which this device is active, on another library's stream."""
        return self.active()

    def upload(self, source: HostArray) -> Array:
        """Return a C-contiguous copy of a host array on this device."""
        array = self.empty(source.shape, source.dtype)
        self.write(array, source)
        return array

    def unpickled(self, array: Array) -> Array:
        """Return on this device an array that was pickled from it."""
        return array

    def carve(self, buffer: Array, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
        """Return a C-contiguous array that starts `offset` bytes into an array of bytes."""
        if not (size := math.prod(shape) * dtype.itemsize):
            return self.empty(shape, dtype)
        return buffer[offset : offset + size].view(dtype).reshape(shape)

    def is_dense(self, array: Array) -> bool:
        """Return whether an array is C-contiguous and writable."""
        return bool(array.flags.c_contiguous) and self.is_writable(array)

    def copy(self, array: Array) -> Array:
        """Return a C-contiguous copy of one of this device's arrays."""
        with self.active():
            return array.copy(order="C")

    def __reduce__(self) -> tuple[Any, ...]:
        from dualopt.kernels.places import device_at  # noqa: PLC0415 - it lists the subclasses

        return device_at, (self.place.name,)
