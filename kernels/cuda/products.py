"""Matrix products on a GPU: bringing operands into a form that cuBLASLt is fast on.

The form decides the algorithm, and so the bits. It follows from shapes and from the order of the
strides, which `to_static` keeps, and never from addresses or gaps, which it does not. An operand
that does not already lie in its form is copied into scratch that does.
"""

import math
import operator
import weakref
from functools import lru_cache
from typing import Any

from dualopt.kernels.calls import NOTHING, Call, Joinable, in_turn
from dualopt.kernels.copies import bind_copy, bind_fill
from dualopt.kernels.cuda import cublas
from dualopt.kernels.cuda.cublas import ALIGNMENT, CublasUnavailableError, Form, Matmul, Matrices
from dualopt.kernels.cuda.tf32 import uses_tf32
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT32, FLOATS, HALVES, UINT8, DType
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import bind_pointwise
from dualopt.kernels.products import library_product

_MOST_FORMS = 1024

# Tensor cores are several times slower on rows that are no multiple of ALIGNMENT bytes. Padding
# pays once the product outweighs a launch, and uses each copied item often enough.
_PADDING_WORK, _PADDING_SIDE = 1 << 30, 128
_PADDED_TO = 64
_PANEL_BYTES = 256 << 20
"""A padded product goes in panels of rows, whose copies take about this much at most."""

_layout_of = operator.attrgetter("shape", "strides")


class Products:
    """One GPU's cuBLASLt handle, and the forms that it has used last."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.matmul = lru_cache(maxsize=_MOST_FORMS)(self._matmul)
        self._shortcut = lru_cache(maxsize=_MOST_FORMS)(lambda *layouts: list[Matmul]())
        """For layouts that aligned arrays have had, the one launch that served them as they lay."""
        self.unavailable: str | None = None
        """Why products go through CuPy instead, if they do."""
        try:
            self._lt = cublas.load_cublaslt()
        except CublasUnavailableError as error:
            self.unavailable = str(error)
            return
        with device.active():
            self._handle = self._lt.create()
        weakref.finalize(self, self._lt.destroy, self._handle).atexit = False

    def _matmul(self, form: Form) -> Matmul | None:
        if self.unavailable or form.dtype not in FLOATS:
            return None
        with self._device.active():
            found = Matmul(self._lt, self._handle, form)
        return found if found.is_supported else None

    def bind(self, out: Array, x: Array, y: Array, bias: Array | None) -> Call:
        """Return the call that `Device.product` describes."""
        if not out.size:
            return NOTHING
        arrays = (out, x, y) if bias is None else (out, x, y, bias)
        known = self._shortcut(out.dtype, uses_tf32(), *map(_layout_of, arrays))
        if known and not any(array.data.ptr % ALIGNMENT for array in arrays):
            size = known[0].workspace_bytes  # eager mode binds at each call, so this way is short
            workspace = self._device.scratch((size,), UINT8) if size else None
            return _bound(self._device, known[0], out, x, y, bias, workspace)
        binding = _Binding(self, self._device, out.dtype)
        if x.shape[-1]:
            binding.product(out, x, y, bias)
        else:
            binding.copy(out, bias)
        call = in_turn(*binding.calls)
        if isinstance(call, Joinable) and call.func is _launch:
            known[:] = call.args[:1]
        return call


def _is_by_columns(x: Array) -> bool:
    down, across = x.strides[-2:]
    return bool(0 < abs(down) < abs(across)) and 1 not in x.shape[-2:]


def _single(x: Array) -> Array:
    """Return the one matrix that a stack repeats, or the stack."""
    if x.ndim == 2:
        return x
    batch = zip(x.shape[:-2], x.strides, strict=False)
    return x if any(size > 1 and stride for size, stride in batch) else x[(0,) * (x.ndim - 2)]


def _lies_ready(x: Array, shape: tuple[int, ...]) -> bool:
    return bool(x.shape == shape and x.flags.c_contiguous and not x.data.ptr % ALIGNMENT)


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _launch(matmul: Matmul, current_stream: Any, *addresses: int) -> None:
    matmul.launch(current_stream().ptr, *addresses)


def _bound(device: Device, matmul: Matmul, *arrays: Array | None) -> Joinable:
    """Return the launch on the arrays that `Matmul.launch` takes the addresses of."""
    addresses = [0 if array is None else array.data.ptr for array in arrays]
    call = Joinable(_launch, matmul, device.xp.cuda.get_current_stream, *addresses)
    call.held, call.path = arrays, "cuBLASLt"
    return call


class _Binding:
    """Collects the calls of one product."""

    def __init__(self, products: Products, device: Device, dtype: DType) -> None:
        self._products, self._device, self._dtype = products, device, dtype
        self._tf32 = dtype == FLOAT32 and uses_tf32()
        self._rooms: dict[str, Array] = {}
        self.calls: list[Call] = []

    def copy(self, target: Array, source: Array | None) -> None:
        """Add a copy that broadcasts, or with None a fill with zeros."""
        device = self._device
        self.calls.append(
            bind_fill(device, target, 0) if source is None else bind_copy(device, target, source)
        )

    def product(self, out: Array, x: Array, y: Array, bias: Array | None) -> None:
        """Add a product that has elements, and terms in its sums."""
        y = _single(y)
        if math.prod(out.shape[:-2]) == 1:
            self._matrices(_single(out), _single(x), y, bias)
        elif y.ndim > 2:
            self._matrices(out, _single(x), y, bias)
        elif _is_by_columns(x):
            self._matrices(out, x, y, bias)
        else:  # one large product, not many small
            rows = self._dense("rows", x, (*out.shape[:-1], x.shape[-1]))
            whole = out if _lies_ready(out, out.shape) else self._room("whole", out.shape)
            self._matrices(whole.reshape(-1, y.shape[1]), rows.reshape(-1, y.shape[0]), y, bias)
            if whole is not out:
                self.copy(out, whole)

    def _matrices(self, out: Array, x: Array, y: Array, bias: Array | None) -> None:
        """Add the product, with its sizes padded and its rows in panels if that pays."""
        (m, k), n, batch = x.shape[-2:], y.shape[-1], out.shape[:-2]
        x_by_columns, y_by_columns = _is_by_columns(x), _is_by_columns(y)
        padding = (self._tf32 or self._dtype in HALVES) and not self._products.unavailable
        padding = padding and min(m, k, n) >= _PADDING_SIDE and out.size * k >= _PADDING_WORK

        def padded(size: int, is_dense: bool) -> int:
            is_slow = padding and is_dense and size * self._dtype.itemsize % ALIGNMENT
            return _rounded_up(size, _PADDED_TO) if is_slow else size

        terms, columns = padded(k, y_by_columns or not x_by_columns), padded(n, True)
        copied = terms * (terms > k or padded(m, x_by_columns) > m) + columns * (columns > n)
        panels = -(-math.prod(batch) * m * copied * self._dtype.itemsize // _PANEL_BYTES)
        height = _rounded_up(-(-m // panels), _PADDED_TO) if panels > 1 else m

        right = Matrices(terms, columns, y_by_columns, y.ndim > 2)
        y = self._operand("y", y, batch, right)
        bias = None if bias is None else self._dense("bias", bias, (columns,))
        stacked = bool(batch) and (x.ndim > 2 or y.ndim == 2)
        for first in range(0, m, height):
            cut = (..., slice(first, first + height), slice(None))
            target, rows = (out, x) if height >= m else (out[cut], x[cut])
            left = Matrices(padded(rows.shape[-2], x_by_columns), terms, x_by_columns, stacked)
            form = Form(self._dtype, math.prod(batch), left, right, False, self._tf32)
            shape = (*batch, left.rows, columns)
            result = target if _lies_ready(target, shape) else self._room("out", shape)
            self._multiply(form, result, self._operand("x", rows, batch, left), y, bias)
            if result is not target:
                self.copy(target, result[..., : target.shape[-2], :n])

    def _multiply(self, form: Form, out: Array, x: Array, y: Array, bias: Array | None) -> None:
        """Add the product of operands that lie as `form` says."""
        device, find = self._device, self._products.matmul
        # cuBLASLt is not trusted with the bias of a stack, an outer product or a single column.
        fusable = bias is not None and form.batch == 1 and min(form.y.rows, form.y.columns) > 1
        fused = find(form._replace(biased=True)) if fusable else None
        if (matmul := fused or find(form)) is None:
            self.calls.append(library_product(device, out, x, y, bias))
            return
        size = matmul.workspace_bytes
        workspace = self._room("workspace", (size,), UINT8) if size else None
        self.calls.append(_bound(device, matmul, out, x, y, bias, workspace))
        if bias is not None and fused is None:
            self.calls.append(bind_pointwise(device, operator.add, out, out, bias))

    def _operand(self, role: str, x: Array, batch: tuple[int, ...], form: Matrices) -> Array:
        """Return `x`, or a copy, lying as `form` says."""
        batch = batch if form.stacked else ()
        if not form.by_columns:
            return self._dense(role, x, (*batch, form.rows, form.columns))
        swapped = self._dense(role, x.swapaxes(-1, -2), (*batch, form.columns, form.rows))
        return swapped.swapaxes(-1, -2)

    def _dense(self, role: str, x: Array, shape: tuple[int, ...]) -> Array:
        """Return `x`, or an aligned copy of a shape to which it is broadcast and zero-padded."""
        if _lies_ready(x, shape):
            return x
        room, inside = self._room(role, shape), [slice(size) for size in x.shape[-2:]]
        self.copy(room[(..., *inside)], x)
        for axis in range(-len(inside), 0):
            if x.shape[axis] < shape[axis]:
                margin = [slice(x.shape[axis], None), slice(None)][:-axis]
                self.copy(room[(..., *margin)], None)
        return room

    def _room(self, role: str, shape: tuple[int, ...], dtype: DType | None = None) -> Array:
        """Return scratch. Each panel gets the memory that the last had in the same role."""
        size, room = math.prod(shape), self._rooms.get(role)
        if room is not None and room.size >= size:
            return room.reshape(-1)[:size].reshape(shape)
        self._rooms[role] = self._device.scratch(shape, self._dtype if dtype is None else dtype)
        return self._rooms[role]
