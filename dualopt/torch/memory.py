"""Torch's memory as our arrays, which keep nothing alive, and torch's allocator and streams."""

import math
import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import UINT8, DType, as_dtype
from dualopt.kernels.launch import Array
from dualopt.kernels.places import device_at
from dualopt.kernels.settings import Scope
from dualopt.optimizer.state.store import allocator

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

_ANY_STREAM = nullcontext()


def device_of(place: torch.device) -> Device:
    """Return our device for one of torch's."""
    return device_at(str(place) if place.type == "cuda" else "cpu")


def our_dtype(dtype: torch.dtype) -> DType:
    """Return our dtype of the same name."""
    return as_dtype(str(dtype).removeprefix("torch."))


def torch_dtype(dtype: DType) -> torch.dtype:
    """Return torch's dtype of the same name."""
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def check_supported(tensor: torch.Tensor, what: str) -> None:
    """Raise unless a kernel can work on a tensor's memory."""
    if tensor.layout != torch.strided:
        raise RuntimeError(
            f"{what} is sparse ({tensor.layout}). A parameter must be dense, and a gradient dense "
            "or torch.sparse_coo."
        )
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise RuntimeError(f"{what} is a {type(tensor).__name__}, which has no memory of its own")
    if tensor.device.type not in ("cpu", "cuda"):
        raise RuntimeError(f"{what} is on {tensor.device}, but dualopt runs on the CPU and on CUDA")
    if tensor.dtype not in FLOATS:
        raise RuntimeError(f"{what} has dtype {tensor.dtype}, but dualopt updates {FLOATS}")
    if not has_memory(tensor):
        raise RuntimeError(f"{what} has no memory: its storage was freed or made smaller")


def has_memory(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's storage still holds all its elements."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = int(tensor.storage_offset()) + sum((size - 1) * stride for size, stride in steps)
    return not tensor.numel() or last * tensor.element_size() < tensor.untyped_storage().nbytes()


def memory_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Return the permutation that makes a dense tensor contiguous, or None if none is needed."""
    strides = tensor.stride()
    order = tuple(sorted(range(tensor.dim()), key=lambda axis: -strides[axis]))
    return None if tensor.is_contiguous() or not tensor.permute(order).is_contiguous() else order


def from_torch(tensor: torch.Tensor) -> Tensor:
    """Return one of our tensors on a torch tensor's memory, which it does not keep alive."""
    device, shape, dtype = device_of(tensor.device), tuple(tensor.shape), our_dtype(tensor.dtype)
    if not tensor.numel():
        return Tensor(device.empty(shape, dtype), device)
    strides = None if tensor.is_contiguous() else tuple(s * dtype.itemsize for s in tensor.stride())
    return Tensor(device.at_address(tensor.data_ptr(), shape, dtype, strides), device)


def to_torch(array: Array) -> torch.Tensor:
    """Return a torch tensor on the memory of an array of ours."""
    return from_dlpack(array)


class StateMemory:
    """Makes the state that an engine asks for as torch's tensors, and hands those over."""

    def __init__(self, place: torch.device) -> None:
        self._place = place
        self._made: dict[int, tuple[Array, torch.Tensor]] = {}

    def _zeros(self, device: Device, shape: tuple[int, ...], dtype: DType, offload: bool) -> Array:
        if offload:  # to torch it is a CUDA tensor, so whoever reads it does so in stream order
            size, is_capturing = math.prod(shape), torch.cuda.is_current_stream_capturing
            memory = device.offloaded_zeros((size * dtype.itemsize,), UINT8, is_capturing)
            tensor = to_torch(memory).view(torch_dtype(dtype)).view(shape)
        else:
            tensor = torch.zeros(shape, dtype=torch_dtype(dtype), device=self._place)
        array = from_torch(tensor)._data
        self._made[id(array)] = array, tensor
        return array

    def in_use(self) -> Scope:
        """Return the scope in which state comes from here."""
        return Scope((allocator, self._zeros))

    def has_made(self, tensor: Tensor) -> bool:
        """Return whether one of our tensors was made here."""
        return id(tensor._data) in self._made

    def owner(self, tensor: Tensor) -> torch.Tensor:
        """Return the torch tensor behind one that was made here."""
        return self._made[id(tensor._data)][1]


class Place:
    """One of torch's devices, with its current stream and with scratch from its allocator."""

    def __init__(self, place: torch.device) -> None:
        self.theirs, self.ours = place, device_of(place)
        self.is_cuda, self._stream = place.type == "cuda", 0
        self._scratch = weakref.WeakValueDictionary[int, torch.Tensor]()

    def on_stream(self) -> AbstractContextManager[Any]:
        """Return the context in which our kernels go to torch's current stream of this device."""
        if not self.is_cuda:
            return _ANY_STREAM
        if (handle := torch._C._cuda_getCurrentRawStream(self.theirs.index)) != self._stream:
            self._stream = handle
            if not self.is_capturing():  # torch must not hand scratch out while this stream uses it
                for tensor in self._scratch.values():
                    tensor.record_stream(torch.cuda.current_stream(self.theirs))
        return self.ours.on_stream(handle)

    def is_capturing(self) -> bool:
        """Return whether work for this device now goes into a CUDA graph."""
        return self.is_cuda and torch._C._cuda_isCurrentStreamCapturing()

    def _bytes(self, count: int) -> tuple[int, object]:
        tensor = torch.empty(count, dtype=torch.uint8, device=self.theirs)
        self._scratch[id(tensor)] = tensor
        return tensor.data_ptr(), tensor

    def allocating(self) -> AbstractContextManager[Any]:
        """Return the context in which our arrays on a GPU come from torch's allocator."""
        return self.ours.borrowing(self._bytes)
