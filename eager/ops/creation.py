"""Ops that make tensors: from Python data, from a constant or a range, as a copy or a cast."""

import math
import numbers
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dualopt.eager import capturing
from dualopt.eager.arguments import Sizes, checked
from dualopt.eager.dispatch import apply
from dualopt.eager.op import Inferred, Op, each
from dualopt.eager.ops.elementwise import elementwise
from dualopt.eager.ops.placing import placed
from dualopt.eager.ops.ranges import bind_fit_check, check_array, check_number, may_overflow
from dualopt.eager.ops.ufuncs import library_call
from dualopt.eager.shapes import Dim, FreeDim, Shape, Spec, as_shape
from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.copies import bind_copy, bind_fill, runs_on_host_now
from dualopt.kernels.device import Device, HostArray, Place
from dualopt.kernels.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    HALVES,
    INT64,
    INTEGERS,
    TENSOR_DTYPES,
    UINT16,
    DType,
    DTypeLike,
    as_dtype,
)
from dualopt.kernels.ir.access import index
from dualopt.kernels.ir.trace import Value
from dualopt.kernels.launch import Array
from dualopt.kernels.places import PlaceLike, device_at, device_of_dlpack
from dualopt.kernels.pointwise import bind_pointwise

_default_dtype = FLOAT32


def set_default_dtype(d: DTypeLike) -> None:
    """Choose the dtype of new parameters, and of tensors made from Python floats."""
    global _default_dtype  # noqa: PLW0603
    _default_dtype = float_dtype(d)


def get_default_dtype() -> str:
    """Return the name of the default dtype."""
    return _default_dtype.name


def float_dtype(dtype: DTypeLike | None) -> DType:
    """Return a float dtype that the user gave, or the default one."""
    chosen = _default_dtype if dtype is None else as_dtype(dtype)
    if chosen not in FLOATS:
        raise TypeError(f"dtype must be a float type, got {chosen.name}")
    return chosen


def host_array(data: Any, dtype: DTypeLike | None = None) -> HostArray:
    """Return the user's data as a NumPy array of a tensor dtype, without a needless copy."""
    array: HostArray = np.asarray(data)
    if dtype is None and array.dtype in TENSOR_DTYPES and type(data) is np.ndarray:
        return array
    if array.dtype.kind not in "biuf" and array.dtype not in FLOATS:
        raise TypeError(f"a tensor holds real numbers, got {type(data).__name__} of {array.dtype}")
    if dtype is None:
        dtype = (
            _default_dtype if array.dtype == FLOAT64 and not hasattr(data, "dtype") else array.dtype
        )
    check_array(array, chosen := as_dtype(dtype))
    with np.errstate(over="ignore"):
        return array.astype(chosen, copy=False)


def refuse_raw_bits(data: Any, dtype: DType) -> None:
    """Raise if data for a tensor of floats is uint16, which is how Paddle hands out bfloat16."""
    if dtype in FLOATS and getattr(data, "dtype", None) == UINT16:
        raise TypeError(
            "the value has dtype uint16, which may be the raw bits of bfloat16. Pass "
            "value.view(dualopt.bfloat16) if it is, and value.astype('float32') if it is not."
        )


def place_of(tensor: Tensor) -> Place | None:
    """Return where to put data that goes with a tensor. A variable leaves that open."""
    return None if tensor._device is None else tensor.place


def constant(data: Any, dtype: DTypeLike | None = None, place: PlaceLike | None = None) -> Tensor:
    """Return a tensor with a copy of host data, at once in either mode."""
    device = device_at(place)
    return Tensor(device.upload(host_array(data, dtype)), device)


@checked
def to_tensor(
    data: Any,
    dtype: DTypeLike | None = None,
    place: PlaceLike | None = None,
    stop_gradient: bool = True,
) -> Tensor:
    """Return a tensor with a copy of `data`: a number, nested lists, an array or a tensor.

    An array keeps its dtype. Python floats get the default dtype, and Python integers int64. A
    value that an integer `dtype` cannot hold is an error.

    >>> dualopt.to_tensor([[1, 2]], "float32").shape
    [1, 2]
    """
    if isinstance(data, Tensor) and place is None:
        source = data.detach()
        tensor = source if dtype is None else checked_cast(source, as_dtype(dtype))
        tensor = clone(source) if tensor is source else tensor
    else:
        tensor = constant(data, dtype, place)
        if capturing.watcher.get() is not None:  # each call makes a new one, which it may change
            tensor = clone(tensor)
    tensor.stop_gradient = bool(stop_gradient)
    return tensor


def from_dlpack(dlpack: Any) -> Tensor:
    """Return a tensor on the memory of any object that speaks DLPack, without a copy."""
    if not hasattr(dlpack, "__dlpack__"):
        raise TypeError(f"from_dlpack needs an object with __dlpack__, got {type(dlpack).__name__}")
    if isinstance(dlpack, Tensor):
        return dlpack.detach()
    if "bfloat16" in str(getattr(dlpack, "dtype", "")) and dlpack.__dlpack_device__()[0] != 2:
        raise BufferError("NumPy cannot take bfloat16 through DLPack. Convert it to float32 first.")
    device = device_of_dlpack(dlpack)
    with device.active():
        array = device.xp.from_dlpack(dlpack)
    as_dtype(array.dtype)
    return Tensor(array, device)


def _infer_full(*, shape: Shape, dtype: DType, value: Any) -> Inferred:
    if not isinstance(value, FreeDim):
        check_number(value, dtype)
    return shape, dtype


def _fill(device: Device, out: Array, *, value: float, **attrs: Any) -> None:
    out[...] = np.array(value).astype(out.dtype)[()]


FULL = Op(
    "full",
    _infer_full,
    _fill,
    bind=lambda device, out, value, **attrs: bind_fill(device, out, value),
)


def _as_number(value: Any, what: str) -> Any:
    if type(value) in (int, float, FreeDim):
        return value
    array = np.asarray(value)
    if array.size != 1 or not isinstance(array.item(), numbers.Real):
        raise TypeError(f"{what} must be one real number, got {value!r}")
    return array.item()


def _full(shape: Any, value: Any, dtype: DType, device: Device | None = None) -> Tensor:
    number = _as_number(value, "fill_value")
    return apply(FULL, on=device, shape=as_shape(shape), dtype=dtype, value=number)


def full_beside(x: Tensor, shape: Shape, value: Any, dtype: DType | None = None) -> Tensor:
    """Return one number in a shape, on the device of `x` and by default in its dtype."""
    dtype = x._dtype if dtype is None else dtype
    return apply(FULL, on=x._device, shape=shape, dtype=dtype, value=value)


@placed
def full(
    shape: Any, fill_value: Any, dtype: DTypeLike | None = None, name: str | None = None
) -> Tensor:
    """Return a tensor filled with one number."""
    default = BOOL if isinstance(fill_value, bool | np.bool_) else _default_dtype
    return _full(shape, fill_value, default if dtype is None else as_dtype(dtype))


@placed
def zeros(shape: Sizes, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """Return a tensor of zeros."""
    return full(shape, 0, dtype)


@placed
def ones(shape: Sizes, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """Return a tensor of ones."""
    return full(shape, 1, dtype)


@placed
def empty(shape: Sizes, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """Return a tensor to be filled later. It holds zeros, so that each run has the same bits."""
    return full(shape, 0, dtype)


@placed
def empty_like(x: Tensor, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """Return `empty` in the shape of `x`."""
    return full_like(x, 0, dtype)


@placed
def full_like(
    x: Tensor, fill_value: Any, dtype: DTypeLike | None = None, name: str | None = None
) -> Tensor:
    """Return a tensor of the shape of `x`, filled with one number."""
    return _full(x._shape, fill_value, x._dtype if dtype is None else as_dtype(dtype), x._device)


@placed
def zeros_like(x: Tensor, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """Return zeros in the shape of `x`."""
    return full_like(x, 0, dtype)


@placed
def ones_like(x: Tensor, dtype: DTypeLike | None = None, name: str | None = None) -> Tensor:
    """Return ones in the shape of `x`."""
    return full_like(x, 1, dtype)


def _infer_range(*, start: Dim, end: Dim, step: Dim, dtype: DType) -> Inferred:
    if any(isinstance(bound, FreeDim) for bound in (start, end, step)):
        return (None,), dtype
    if step == 0:
        raise ValueError("step must not be 0")
    if length := max(0, math.ceil((end - start) / step)):
        check_number(start, dtype)
        check_number(start + step * (length - 1), dtype)
    return (length,), dtype


def _stepped(start: Value, step: Value) -> Value:
    return start + step * index()


def _bind_range(device: Device, out: Array, *, start: float, step: float, **attrs: Any) -> Call:
    if (
        max(abs(start), abs(step), abs(start + step * (out.size - 1))) >= 2**63
        and out.dtype in FLOATS
    ):
        start, step = float(start), float(step)
    if runs_on_host_now(device) and out.dtype not in HALVES:  # NumPy has the kernel's bits
        return lambda: device.write(out, start + step * np.arange(out.size))
    return bind_pointwise(device, _stepped, out, start, step)


ARANGE = Op("arange", _infer_range, bind=_bind_range)


@placed
def arange(
    start: Any = 0,
    end: Any = None,
    step: Any = 1,
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> Tensor:
    """Return the numbers from `start` up to, but without, `end`; from 0 if only one is given."""
    given = (0, start, step) if end is None else (start, end, step)
    start, end, step = (_as_number(x, "each of start, end and step") for x in given)
    default = _default_dtype if float in map(type, (start, end, step)) else INT64
    chosen = default if dtype is None else as_dtype(dtype)
    return apply(ARANGE, start=start, end=end, step=step, dtype=chosen)


@placed
def linspace(
    start: float, stop: float, num: int, dtype: DTypeLike | None = None, name: str | None = None
) -> Tensor:
    """Return `num` evenly spaced numbers from `start` to `stop`, both included."""
    return to_tensor(np.linspace(start, stop, num), _default_dtype if dtype is None else dtype)


@placed
def eye(
    num_rows: int,
    num_columns: int | None = None,
    dtype: DTypeLike | None = None,
    name: str | None = None,
) -> Tensor:
    """Return a matrix with ones on its diagonal."""
    return to_tensor(np.eye(num_rows, num_columns), _default_dtype if dtype is None else dtype)


def copy_forward(device: Device, out: Array, x: Array, **attrs: Any) -> None:
    """Fill `out` with `x`, converted and broadcast."""
    out[...] = x


def _infer_cast(x: Spec, *, dtype: DType) -> Inferred:
    return x.shape, dtype


def _converts_exactly(result: DType, source: DType) -> bool:
    """A kernel saturates integers, and rounds to half precision by way of float32."""
    if result in HALVES:
        return source in HALVES or source in (FLOAT32, BOOL)
    return source not in FLOATS or result not in INTEGERS


def _or_by_library(op: Op) -> Op:
    """Have the conversions that a kernel cannot do made by a call that a CUDA graph holds."""
    generated = op.bind

    def bind(device: Device, out: Array, x: Array, **attrs: Any) -> Call:
        if generated is not None and _converts_exactly(out.dtype, x.dtype):
            return generated(device, out, x)
        return library_call(device, copy_forward, device, out, x)

    return replace(op, bind=bind)


CAST = _or_by_library(
    elementwise(
        "cast",
        _infer_cast,
        lambda x: x,
        each(lambda g, out, x, dtype: cast(g, x._dtype)),
        small=copy_forward,
        exact=_converts_exactly,
    )
)


def _copy_as(x: Tensor, dtype: DType) -> Tensor:
    return apply(CAST, x, dtype=dtype)


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """Return `x` in another dtype, or `x` itself if it has that dtype. Integers wrap around."""
    if x._dtype is dtype:
        return x
    chosen = as_dtype(dtype)
    return x if x._dtype == chosen else _copy_as(x, chosen)


def _bind_checked_cast(device: Device, out: Array, x: Array, *, dtype: DType) -> Call:
    if not may_overflow(x.dtype, dtype):
        return library_call(device, copy_forward, device, out, x)
    if runs_on_host_now(device):
        return in_turn(partial(check_array, x, dtype), partial(copy_forward, device, out, x))
    return in_turn(bind_fit_check(device, x, dtype), bind_copy(device, out, x))


CHECKED_CAST = Op("checked_cast", _infer_cast, bind=_bind_checked_cast)


def checked_cast(x: Tensor, dtype: DType) -> Tensor:
    """Do `cast`, but raise, when it runs, for a value that an integer `dtype` cannot hold."""
    return apply(CHECKED_CAST, x, dtype=dtype) if may_overflow(x._dtype, dtype) else cast(x, dtype)


@checked
def clone(x: Tensor, name: str | None = None) -> Tensor:
    """Return a C-contiguous copy through which gradients flow."""
    return _copy_as(x, x._dtype)
