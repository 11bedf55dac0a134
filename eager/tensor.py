"""The tensor: an array on a device, with what autodiff needs to know of it."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, cast

import numpy as np

from dualopt.eager.capturing import watcher
from dualopt.eager.shapes import Dim, Shape, count
from dualopt.kernels.device import Device, HostArray, Place
from dualopt.kernels.dtypes import BFLOAT16, FLOATS, DType
from dualopt.kernels.launch import Array

if TYPE_CHECKING:
    from dualopt.eager.origins import Origin

tick = itertools.count(1).__next__
"""The clock by which ops and writes are put in order."""

_Method: TypeAlias = "Callable[..., Tensor]"
_Binary: TypeAlias = "Callable[[Tensor, Any], Tensor]"


class Memory:
    """What a tensor shares with its views: when it was last written, and whether steps write it."""

    written = 0
    is_exported = False
    """Whether another library has been given it, and so may write to it unseen."""
    holds_parameter = False
    holds_loss_scale = False
    conversions = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"written": min(self.written, 1)}  # another process has another clock


class Revision:
    """Counts changes that may outdate a plan: a tensor's new array, a parameter's new attributes.

    It is only a hint. When it has moved, each plan checks its own tensors.
    """

    number = 0


class _Exports(threading.local):
    count = 0


exports = _Exports()
"""Counts how often this thread has taken values out of tensors, where autodiff cannot follow."""


class Tensor:
    """An array that ops work on and autodiff follows. Make one with `to_tensor`.

    The functions that take a tensor first are its methods too.

    >>> x = dualopt.to_tensor([1.0, 2.0], stop_gradient=False)
    >>> (x * x).sum().backward()
    >>> x.grad.tolist()
    [2.0, 4.0]
    """

    __slots__ = (
        "__weakref__",
        "_cleared",
        "_data",
        "_device",
        "_dtype",
        "_grad",
        "_hooks",
        "_memory",
        "_origin",
        "_shape",
        "stop_gradient",
    )
    __array_ufunc__ = None  # so that `array * tensor` is ours to do
    __hash__ = object.__hash__
    _hooks: dict[int, Callable[[Tensor], Any]]  # set only once a leaf is given one

    def __init__(self, data: Array, device: Device, memory: Memory | None = None) -> None:
        self._data = data
        self._shape: Shape = data.shape
        self._dtype: DType = data.dtype
        self._device = device
        self._memory = memory or Memory()
        self._origin: Origin | None = None
        self._grad: Tensor | None = None
        self._cleared: Tensor | bool = False
        self.stop_gradient = True

    def _rebind(self, data: Array, device: Device) -> None:
        """Take another array of the same shape. Older views keep the older one."""
        self._data, self._dtype, self._device = data, data.dtype, device
        self._memory.written = tick()
        self._memory.conversions += 1
        Revision.number += 1

    @property
    def shape(self) -> list[Dim]:
        """The size of each axis."""
        return list(self._shape)

    @property
    def dtype(self) -> DType:
        """The type of the elements. It equals its name, as in `x.dtype == "float32"`."""
        return self._dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def size(self) -> Dim:
        """The number of elements."""
        return count(self._shape)

    @property
    def place(self) -> Place:
        """Where the elements lie."""
        return self._device.place

    @property
    def is_leaf(self) -> bool:
        """Whether gradients end here, rather than flow on to what the tensor was computed from."""
        return self._origin is None

    def is_floating_point(self) -> bool:
        """Return whether the elements are floats."""
        return self._dtype in FLOATS

    def detach(self) -> Tensor:
        """Return a tensor on the same memory that no gradient flows through."""
        return Tensor(self._data, self._device, self._memory)

    def _exported(self, *, shares: bool = False) -> Array:
        """Return the array, for use outside ops. Every value that reaches the host passes here."""
        data = self._data
        exports.count += 1
        if (capture := watcher.get()) is not None:
            capture.reads_values(self, shares=shares)
        if shares:
            self._memory.is_exported = True
        return data

    def numpy(self) -> HostArray:
        """Return a copy on the host. A bfloat16 tensor gives an `ml_dtypes.bfloat16` array."""
        data = self._exported()
        return self._device.download(data)

    def tolist(self) -> Any:
        """Return the elements as nested lists."""
        return self.numpy().tolist()

    def item(self) -> Any:
        """Return the only element as a Python number."""
        array = self.numpy()
        if array.size != 1:
            raise ValueError(
                f"only a tensor of one element is a number, got shape {self.shape}. "
                "Reduce it first, as with sum(), any() or all()."
            )
        return array.item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self._dtype in FLOATS:
            raise TypeError(f"only an integer tensor is an index, got {self._dtype.name}")
        return int(self)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a 0-d tensor has no length")
        return int(self._shape[0])

    def __iter__(self) -> Any:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError("NumPy gets a copy of a tensor; numpy.from_dlpack shares its memory")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        data = self._exported(shares=True)
        if self._dtype == BFLOAT16 and self._device.xp is np:
            raise BufferError(
                "NumPy cannot export bfloat16 through DLPack. Use astype('float32') first, "
                "or numpy() for a copy."
            )
        return data.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._data.__dlpack_device__()

    def __getstate__(self) -> object:
        self._exported()
        attributes, slots = cast("tuple[Any, dict[str, Any]]", super().__getstate__())
        slots.pop("_hooks", None)  # as in a deep copy
        return attributes, slots

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        for name, value in ((state[0] or {}) | state[1]).items():
            setattr(self, name, value)
        if self._device is not None:
            self._data = self._device.unpickled(self._data)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if watcher.get() is None:
            twin = Tensor(self._device.copy(self._data), self._device)
        else:  # each call copies the values that it finds
            twin = self.detach().clone()
        twin.stop_gradient = self.stop_gradient
        return twin

    def __repr__(self) -> str:
        if (capture := watcher.get()) is not None and capture.has_written(self):
            values = "<values that are known only when the program runs>"
        else:
            values = np.array2string(self.numpy(), separator=", ", prefix=" " * 7)
        return (
            f"{type(self).__name__}(shape={self.shape}, dtype={self._dtype.name}, "
            f"place={self.place}, stop_gradient={self.stop_gradient},\n       {values})"
        )

    # The rest is made of ops, which are made of tensors: `methods.attach` puts it in place.
    __add__: ClassVar[_Binary]
    __radd__: ClassVar[_Binary]
    __sub__: ClassVar[_Binary]
    __rsub__: ClassVar[_Binary]
    __mul__: ClassVar[_Binary]
    __rmul__: ClassVar[_Binary]
    __truediv__: ClassVar[_Binary]
    __rtruediv__: ClassVar[_Binary]
    __floordiv__: ClassVar[_Binary]
    __mod__: ClassVar[_Binary]
    __pow__: ClassVar[_Binary]
    __matmul__: ClassVar[_Binary]
    __and__: ClassVar[_Binary]
    __or__: ClassVar[_Binary]
    __lt__: ClassVar[_Binary]
    __le__: ClassVar[_Binary]
    __gt__: ClassVar[_Binary]
    __ge__: ClassVar[_Binary]
    __getitem__: ClassVar[_Binary]
    __setitem__: ClassVar[Callable[[Tensor, Any, Any], None]]
    __neg__: ClassVar[_Method]
    __invert__: ClassVar[_Method]
    astype: ClassVar[_Method]
    mean: ClassVar[_Method]
    reshape: ClassVar[_Method]
    sum: ClassVar[_Method]
    transpose: ClassVar[_Method]
    backward: ClassVar[Callable[..., None]]
    set_value: ClassVar[Callable[[Tensor, Any], None]]

    if TYPE_CHECKING:
        grad: Tensor | None

        def __getattr__(self, name: str) -> Any: ...


class Scalar(Tensor):
    """A Python number as an op's operand. It lies on no device: every array library takes it."""

    __slots__ = ()

    def __init__(self, number: Any) -> None:
        super().__init__(number, None)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return str(self._data)
