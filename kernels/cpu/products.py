"""Matrix products on the CPU: which operands are copied first, and which function does the tiles.

Shapes and dtype choose the function and the cut. The gaps between rows and the addresses, which
may differ between the modes, choose nothing that changes a bit.
"""

import math
import operator
import struct
from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple, TypeAlias

from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.cpu import blas, small_products
from dualopt.kernels.cpu.compiler import Code, compile_rendered
from dualopt.kernels.cpu.fingerprints import layer_fingerprint
from dualopt.kernels.cpu.native import Native, over_range
from dualopt.kernels.cpu.target import Target
from dualopt.kernels.cpu.tiles import tile_shape
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT32, FLOATS, HALVES, DType
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import Layout, bind_pointwise, layout_of, unchanged
from dualopt.kernels.products import library_product

_Sizes: TypeAlias = tuple[int, ...]

_WORK_PER_THREAD = 1 << 20  # multiply-adds; fewer do not pay for waking a worker
_MOST_TASKS = 256
_MOST_ITEMS = 2**31 - 1  # BLAS takes sizes and strides as 32-bit integers
_RENDERER = layer_fingerprint()
_addresses = struct.Struct("4q").pack


@cache
def _code(target: Target, dtype: DType, vectors: int) -> Code:
    """Return our own kernel with panels of so many vectors, or for 0 the one that calls BLAS."""

    def render() -> str:
        if vectors:
            return str(small_products.SmallProduct(target, vectors).module)
        return str(blas.BlasProduct(target, dtype).module)

    return compile_rendered(f"{_RENDERER} {dtype} {vectors}", render, "product", target)


class _Matrices(NamedTuple):
    shape: _Sizes
    strides: _Sizes

    def stacked(self) -> "_Matrices | None":
        """Return all rows as one matrix, if they are evenly spaced."""
        axes = [axis for axis in zip(self.shape[:-1], self.strides, strict=False) if axis[0] != 1]
        step = axes[-1][1] if axes else 0
        rows = 1
        for size, stride in reversed(axes):
            if stride != rows * step:
                return None
            rows *= size
        return _Matrices((rows, self.shape[-1]), (step, self.strides[-1]))

    def for_blas(self, itemsize: int, *, gaps: bool) -> _Sizes | None:
        """Return the last two strides, if the rows or else the columns are dense."""
        (rows, columns), (down, across) = self.shape[-2:], self.strides[-2:]
        if 1 in (rows, columns):  # the stride of an axis of size 1 means nothing
            step = itemsize if rows == columns else across if rows == 1 else down
            return (columns * itemsize, itemsize) if step == itemsize else None
        step, leading, size = (
            (across, down, columns) if across == itemsize else (down, across, rows)
        )
        most = _MOST_ITEMS if gaps else size
        fits = step == itemsize and size * itemsize <= leading <= most * itemsize
        return (down, across) if fits else None

    def batch_strides(self, axes: int) -> _Sizes:
        """Return the stride along each of so many batch axes, to which it is broadcast."""
        own = zip(self.shape[:-2], self.strides, strict=False)
        return (0,) * (axes + 2 - len(self.shape)) + tuple(s if n > 1 else 0 for n, s in own)


class _Copy(NamedTuple):
    """An operand that must be packed first: 0 for `x`, 1 for `y`."""

    operand: int
    by_rows: bool = False
    """Whether its rows must be dense, and not whichever of its last two axes is the inner one."""


class _Form(NamedTuple):
    call: Callable[[bytes], Native]
    words: bytes
    """All but the addresses."""
    path: str


@lru_cache(maxsize=1024)
def _form(target: Target, dtype: DType, *layouts: _Sizes) -> _Form | _Copy | None:
    """Return how to multiply arrays of these shapes and strides. None leaves them to NumPy."""
    out, x, y = map(_Matrices, layouts[::2], layouts[1::2])
    _check_shapes(out.shape, x.shape, y.shape)
    if len(y.shape) == 2 < len(x.shape) and (all_out := out.stacked()):  # one large product
        if (all_x := x.stacked()) is None:
            return _Copy(0, by_rows=True)
        out, x = all_out, all_x
    (*batch, m, n), k, itemsize = out.shape, x.shape[-1], dtype.itemsize
    count, out_down = math.prod(batch), out.strides[-2] if m > 1 else n * itemsize
    if not count * m * k * n or max(k, out_down // itemsize) > _MOST_ITEMS:
        return None
    if is_small := dtype == FLOAT32 and small_products.suits(target, m, k, n):
        rows, columns, library = m, n, (0, 0, 0, 0)
        strides = [*x.strides[-2:], *y.strides[-2:]]
    else:
        (rows, columns), strides = tile_shape(m, k, n), []
        for operand, matrices in enumerate((x, y)):
            # For a product with a vector, OpenBLAS picks its routine by the leading dimension too.
            if (found := matrices.for_blas(itemsize, gaps=1 not in (m, n))) is None:
                return _Copy(operand)
            strides += found
        library = blas.functions(dtype)  # type: ignore[assignment]
    words = [m, k, n, rows, columns, itemsize, out_down, *strides, *library, len(batch)]
    axes = zip(batch, *(a.batch_strides(len(batch)) for a in (out, x, y)), strict=True)
    words += [word for axis in reversed(list(axes)) for word in axis]
    tiles = count * -(-m // rows) * -(-n // columns)
    threads = count * m * k * n // _WORK_PER_THREAD
    tasks = min(tiles, threads, _MOST_TASKS)
    vectors = small_products.vectors_for(target, n) if is_small else 0
    call = over_range(_code(target, dtype, vectors), tiles, tasks, threads - 1)
    path = "small product" if is_small else "OpenBLAS"
    return _Form(call, struct.pack(f"{len(words)}q", *words), path)


def _check_shapes(out: _Sizes, x: _Sizes, y: _Sizes) -> None:
    """Refuse what would send the function outside an array."""
    fits = max(len(x), len(y)) <= len(out) and (*out[-2:], x[-1]) == (x[-2], y[-1], y[-2])
    pairs = (pair for s in (x, y) for pair in zip(s[-3::-1], out[-3::-1], strict=False))
    if not (fits and all(size in (1, whole) for size, whole in pairs)):
        raise ValueError(f"a product of shapes {x} and {y} does not fit a result of shape {out}")


def _packed(device: Device, x: Array, dtype: DType, by_rows: bool = False) -> tuple[Array, Call]:
    """Return scratch for `x`, in which the inner of its last two axes is dense, and its filling."""
    if not by_rows and 1 not in x.shape[-2:] and 0 < abs(x.strides[-2]) < abs(x.strides[-1]):
        room, fill = _packed(device, x.swapaxes(-1, -2), dtype, by_rows=True)
        return room.swapaxes(-1, -2), fill
    room = device.scratch(x.shape, dtype)
    return room, bind_pointwise(device, unchanged, room, x)


def _widened(
    device: Device, target: Target, out: Array, x: Array, y: Array, bias: Array | None
) -> Call:
    (x, fill_x), (y, fill_y) = _packed(device, x, FLOAT32), _packed(device, y, FLOAT32)
    wide = device.scratch(out.shape, FLOAT32)
    if bias is None:
        narrow = bind_pointwise(device, unchanged, out, wide)
    else:
        narrow = bind_pointwise(device, operator.add, out, wide, bias)
    return in_turn(fill_x, fill_y, bind_product(device, target, wide, x, y, None), narrow)


@lru_cache(maxsize=1024)
def _direct_form(target: Target, *layouts: Layout) -> _Form | None:
    """Return the form of a product that is one call. A bias's layout, if any, comes last."""
    (dtype, shape, _), *_ = layouts
    if dtype in HALVES or dtype not in FLOATS or any(other != dtype for other, *_ in layouts):
        return None
    if layouts[3:] not in ((), ((dtype, shape[-1:], (dtype.itemsize,)),)):
        return None
    form = _form(target, dtype, *(sizes for layout in layouts[:3] for sizes in layout[1:]))
    return form if isinstance(form, _Form) else None


def _bind_form(device: Device, form: _Form, arrays: list[Array]) -> Call:
    starts = [*device.starts(arrays), 0]  # an address of 0 stands for no bias
    call = form.call(_addresses(*starts[:4]) + form.words)
    call.path, call.held = form.path, arrays
    return call


def bind_product(
    device: Device, target: Target, out: Array, x: Array, y: Array, bias: Array | None
) -> Call:
    """Return the call that `Device.product` describes."""
    arrays = [out, x, y] if bias is None else [out, x, y, bias]
    if direct := _direct_form(target, *map(layout_of, arrays)):
        return _bind_form(device, direct, arrays)
    dtype = out.dtype
    if dtype not in FLOATS or any(array.dtype != dtype for array in arrays):
        return library_product(device, out, x, y, bias)
    if dtype in HALVES:
        return _widened(device, target, out, x, y, bias)
    if bias is not None and (bias.shape != out.shape[-1:] or not bias.flags.c_contiguous):
        add = bind_pointwise(device, operator.add, out, out, bias)
        return in_turn(bind_product(device, target, out, x, y, None), add)
    form = _form(target, dtype, out.shape, out.strides, x.shape, x.strides, y.shape, y.strides)
    if form is None:
        return library_product(device, out, x, y, bias)
    if isinstance(form, _Copy):
        operands = [x, y]
        operands[form.operand], fill = _packed(device, operands[form.operand], dtype, form.by_rows)
        return in_turn(fill, bind_product(device, target, out, operands[0], operands[1], bias))
    return _bind_form(device, form, arrays)
