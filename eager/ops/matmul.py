"""The matrix product and its gradient. How it is computed is the device's choice."""

from dualopt.eager import shapes
from dualopt.eager.arguments import checked
from dualopt.eager.autocast import cast_for
from dualopt.eager.dispatch import apply
from dualopt.eager.op import Inferred, Op, each
from dualopt.eager.ops.layout import flatten, squeeze, sum_to, unsqueeze
from dualopt.eager.ops.operands import Operand, promoted
from dualopt.eager.shapes import Shape, Spec
from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Array

_Flags = tuple[bool, bool]
_NEITHER = (False, False)


def _swapped(shape: Shape) -> Shape:
    return shape[:-2] + shape[:-3:-1]


def _infer(x: Spec, y: Spec, transposed: _Flags = _NEITHER) -> Inferred:
    a = _swapped(x.shape) if transposed[0] else x.shape
    b = _swapped(y.shape) if transposed[1] else y.shape
    if a[-1] != b[-2] and shapes.differ(a[-1], b[-2]):
        raise ValueError(f"shapes {a} and {b} do not fit: {a[-1]} columns, {b[-2]} rows")
    batch = shapes.broadcast(a[:-2], b[:-2]) if len(b) > 2 else a[:-2]
    return (*batch, a[-2], b[-1]), x.dtype


def _bind(device: Device, out: Array, x: Array, y: Array, transposed: _Flags = _NEITHER) -> Call:
    x = x.swapaxes(-1, -2) if transposed[0] else x
    y = y.swapaxes(-1, -2) if transposed[1] else y
    return device.product(out, x, y)


def _product(x: Tensor, y: Tensor, transpose_x: bool, transpose_y: bool) -> Tensor:
    if transpose_x or transpose_y:
        return apply(MATMUL, x, y, transposed=(transpose_x, transpose_y))
    return apply(MATMUL, x, y)


def _by_left(g: Tensor, out: Tensor, x: Tensor, y: Tensor, transposed: _Flags = _NEITHER) -> Tensor:
    if transposed[0]:
        return sum_to(_product(y, g, transposed[1], True), x._shape)
    return sum_to(_product(g, y, False, not transposed[1]), x._shape)


def _by_right(
    g: Tensor, out: Tensor, x: Tensor, y: Tensor, transposed: _Flags = _NEITHER
) -> Tensor:
    if len(y._shape) == 2 < len(x._shape) and not transposed[0]:
        x, g = flatten(x, 0, -2), flatten(g, 0, -2)
    if transposed[1]:
        return sum_to(_product(g, x, True, transposed[0]), y._shape)
    return sum_to(_product(x, g, not transposed[0], False), y._shape)


def _infer_affine(x: Spec, weight: Spec, bias: Spec) -> Inferred:
    shape, dtype = _infer(x, weight)
    if bias.shape != shape[-1:]:
        raise ValueError(f"a bias of shape {bias.shape} does not fit a product of shape {shape}")
    return shape, dtype


def _bind_affine(device: Device, out: Array, x: Array, weight: Array, bias: Array) -> Call:
    return device.product(out, x, weight, bias)


def _affine_gradient(k: int, g: Tensor, out: Tensor, x: Tensor, y: Tensor, bias: Tensor) -> Tensor:
    return sum_to(g, bias._shape) if k == 2 else (_by_right if k else _by_left)(g, out, x, y)


MATMUL = Op("matmul", _infer, gradient=each(_by_left, _by_right), bind=_bind)
AFFINE = Op("affine", _infer_affine, gradient=_affine_gradient, bind=_bind_affine)
"""`x @ weight + bias` in one buffer, so that autodiff keeps no product beside the sum."""


@checked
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
    a, b = cast_for("matmul", x, y) if isinstance(x, Tensor) and isinstance(y, Tensor) else (x, y)
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a._dtype is b._dtype):
        a, b = promoted(a, b)
    if not (a._shape and b._shape):
        raise ValueError(
            f"matmul: each operand needs an axis, got shapes {a._shape} and {b._shape}"
        )
    if len(a._shape) == 1:
        return squeeze(matmul(unsqueeze(a, 0), b, False, transpose_y), -1 if b.ndim == 1 else -2)
    if len(b._shape) == 1:
        return squeeze(matmul(a, unsqueeze(b, 1), transpose_x), -1)
    return _product(a, b, bool(transpose_x), bool(transpose_y))
