"""Seeing torch's memory as our tensors, and ours as torch's, without a copy."""

from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import BFLOAT16
from dualopt.kernels.places import device_at

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

_ANY_STREAM = nullcontext()


def check_supported(tensor: torch.Tensor, what: str) -> None:
    """Raise unless a kernel can work on a tensor's memory."""
    if tensor.layout != torch.strided:
        raise RuntimeError(
            f"{what} is sparse ({tensor.layout}), and dualopt updates dense tensors. Use "
            "sparse=False in the embedding, or torch.optim.SparseAdam for that parameter."
        )
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise RuntimeError(f"{what} is a {type(tensor).__name__}, which has no memory of its own")
    if tensor.device.type not in ("cpu", "cuda"):
        raise RuntimeError(f"{what} is on {tensor.device}, but dualopt runs on the CPU and on CUDA")
    if tensor.dtype not in FLOATS:
        raise RuntimeError(f"{what} has dtype {tensor.dtype}, but dualopt updates {FLOATS}")


def memory_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Return the permutation that makes a dense tensor contiguous, or None if none is needed."""
    strides = tensor.stride()
    order = tuple(sorted(range(tensor.dim()), key=lambda axis: -strides[axis]))
    return None if tensor.is_contiguous() or not tensor.permute(order).is_contiguous() else order


def from_torch(tensor: torch.Tensor) -> Tensor:
    """Return one of our tensors on a torch tensor's memory."""
    plain = tensor.detach()
    bits = plain.view(torch.int16) if plain.dtype == torch.bfloat16 else plain
    device = device_at(str(plain.device) if plain.is_cuda else "cpu")
    with device.active():
        array = device.xp.from_dlpack(bits)
        if device.is_host and not array.flags.writeable:  # older torch cannot say that it is
            interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
            array = device.xp.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
        return Tensor(array if bits is plain else array.view(BFLOAT16), device)


def to_torch(tensor: Tensor) -> torch.Tensor:
    """Return a torch tensor on the memory of one of ours."""
    with tensor._device.active():
        return from_dlpack(tensor._data)


def on_stream_of(place: torch.device) -> AbstractContextManager[Any]:
    """Return the context in which our kernels and allocations use torch's current stream."""
    if place.type != "cuda":
        return _ANY_STREAM
    return device_at(str(place)).on_stream(torch.cuda.current_stream(place).cuda_stream)
