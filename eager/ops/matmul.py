"""The matrix product, by the device's BLAS."""

from functools import partial

from dualopt.eager import shapes
from dualopt.eager.autocast import cast_for
from dualopt.eager.dispatch import apply
from dualopt.eager.op import Inferred, Op, each, widened
from dualopt.eager.ops.layout import flatten, squeeze, sum_to, swap_last_axes, unsqueeze
from dualopt.eager.ops.operands import Operand, promoted
from dualopt.eager.shapes import Spec
from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Call, Device
from dualopt.kernels.dtypes import HALVES
from dualopt.kernels.launch import Array


def _infer(x: Spec, y: Spec) -> Inferred:
    if shapes.differ(x.shape[-1], y.shape[-2]):
        raise ValueError(
            f"shapes {x.shape} and {y.shape} do not fit: {x.shape[-1]} columns, {y.shape[-2]} rows"
        )
    return (*shapes.broadcast(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1]), x.dtype


@widened
def _forward(device: Device, out: Array, x: Array, y: Array) -> None:
    if device.xp.may_share_memory(x, y):  # BLAS has another routine, with other bits, for a @ a.T
        y = y.copy(order="K")
    if x.ndim > 2 and y.ndim == 2 and out.size and x.size:  # one large product, not many small
        x, out = x.reshape(-1, x.shape[-1]), out.reshape(-1, out.shape[-1])
    device.xp.matmul(x, y, out=out)


def _bind(device: Device, out: Array, x: Array, y: Array) -> Call:
    if x.ndim == y.ndim == 2 and x.dtype not in HALVES and not device.xp.may_share_memory(x, y):
        return partial(device.xp.matmul, x, y, out=out)
    return partial(_forward, device, out, x, y)


def _by_left(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return sum_to(apply(MATMUL, g, swap_last_axes(y)), x._shape)


def _by_right(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Tensor:
    if y.ndim == 2 < x.ndim:
        x, g = flatten(x, 0, -2), flatten(g, 0, -2)
    return sum_to(apply(MATMUL, swap_last_axes(x), g), y._shape)


MATMUL = Op("matmul", _infer, _forward, each(_by_left, _by_right), bind=_bind)


def matmul(
    x: Operand,
    y: Operand,
    transpose_x: bool = False,
    transpose_y: bool = False,
    name: str | None = None,
) -> Tensor:
    """Return the matrix product over the last two axes, broadcasting the others.

    A vector counts as a row on the left and as a column on the right. Half precision is
    multiplied and summed in float32.
    """
    both = isinstance(x, Tensor) and isinstance(y, Tensor)
    a, b = promoted(*cast_for("matmul", x, y)) if both else promoted(x, y)
    if not (a._shape and b._shape):
        raise ValueError(
            f"matmul: each operand needs an axis, got shapes {a._shape} and {b._shape}"
        )
    a, b = swap_last_axes(a) if transpose_x else a, swap_last_axes(b) if transpose_y else b
    if a.ndim == 1:
        return squeeze(matmul(unsqueeze(a, 0), b), -1 if b.ndim == 1 else -2)
    if b.ndim == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)
    return apply(MATMUL, a, b)
