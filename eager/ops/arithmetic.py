"""Broadcasting ops of two or three operands: arithmetic, comparisons, logic and `where`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dualopt.eager import shapes
from dualopt.eager.arguments import checked, published
from dualopt.eager.dispatch import apply
from dualopt.eager.op import Forward, Gradient, Inferred, Op, like_input, widened
from dualopt.eager.ops.creation import CAST, cast, checked_cast, clone, host_array
from dualopt.eager.ops.elementwise import elementwise, on_numbers
from dualopt.eager.ops.layout import held_to, sum_to
from dualopt.eager.ops.masks import nonzero
from dualopt.eager.ops.operands import Operand, as_tensor, promoted
from dualopt.eager.ops.ufuncs import bind_ufunc
from dualopt.eager.shapes import Spec
from dualopt.eager.tensor import Scalar, Tensor
from dualopt.eager.tracking import creating_graph
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import BOOL, FLOATS, HALVES
from dualopt.kernels.ir import trace
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import Formula


def _infer(x: Spec, y: Spec) -> Inferred:
    # The dtypes differ only where a number was kept in float32 beside half precision.
    return shapes.broadcast(x.shape, y.shape), y.dtype if y.dtype in HALVES else x.dtype


def _infer_truth(*inputs: Spec) -> Inferred:
    return shapes.broadcast(*(x.shape for x in inputs)), BOOL


def _broadcasting(*gradients: Gradient | None) -> Gradient:
    """Like `each`, for functions that give a gradient in the shape of the result."""

    def gradient(k: int, g: Tensor, out: Tensor, *inputs: Tensor) -> Tensor:
        chosen = gradients[k]
        assert chosen is not None
        return sum_to(cast(chosen(g, out, *inputs), inputs[k]._dtype), inputs[k]._shape)

    return gradient


def _selecting(prefer: str) -> Forward:
    """Compare and select, so that NaN wins and the sign of a zero is the same on each device."""

    @widened
    def forward(device: Device, out: Array, x: Array, y: Array) -> None:
        xp = device.xp
        out[...] = xp.where(getattr(xp, prefer)(x, y) | xp.isnan(x), x, y)

    return forward


def _share(g: Tensor, wins: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Give the gradient to the operand that won, and half of it on a tie."""
    return where(wins, g, where(equal(x, y), g * 0.5, 0))


def _placed(operand: Tensor, beside: Tensor) -> Tensor:
    """Put a number on a tensor's device: an op on numbers alone would run on the current one."""
    if isinstance(operand, Scalar):
        return apply(CAST, operand, on=beside._device, dtype=operand._dtype)
    return operand


def _by_base(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Tensor:
    y = _placed(y, g)
    flat, lower = equal(y, 0), y - 1
    if creating_graph():  # a second derivative also goes through the side that `where` leaves out
        flat = flat if y.stop_gradient else where(flat, equal(_placed(x, g), 0), False)
        lower = where(flat, 0, lower)
    return where(flat, 0, g * y * x**lower)


def _by_exponent(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Tensor:
    flat, x = equal(out, 0), _placed(x, g)
    return where(flat, 0, g * out * apply(LOG, where(flat, 1, x) if creating_graph() else x))


_same: Gradient = lambda g, *rest: g  # noqa: E731


def _exact(name: str, formula: Formula, small: str | Forward, *gradients: Gradient) -> Op:
    gradient = _broadcasting(*gradients)
    return elementwise(name, _infer, formula, gradient, small=small, exact=on_numbers)


ADD = _exact("add", operator.add, "add", _same, _same)
SUBTRACT = _exact("subtract", operator.sub, "subtract", _same, lambda g, *rest: -g)
MULTIPLY = _exact(
    "multiply", operator.mul, "multiply", lambda g, out, x, y: g * y, lambda g, out, x, y: g * x
)
DIVIDE = _exact(
    "divide",
    operator.truediv,
    "true_divide",
    lambda g, out, x, y: g / y,
    lambda g, out, x, y: -(g * out) / y,
)
FLOOR_DIVIDE = Op("floor_divide", _infer, bind=bind_ufunc("floor_divide"), constant=True)
REMAINDER = Op(
    "remainder",
    _infer,
    bind=bind_ufunc("remainder"),
    gradient=_broadcasting(_same, lambda g, out, x, y: -g * apply(FLOOR_DIVIDE, x, y)),
)
POW = Op("pow", _infer, bind=bind_ufunc("power"), gradient=_broadcasting(_by_base, _by_exponent))
LOG = Op("log", like_input, bind=bind_ufunc("log"), gradient=lambda k, g, out, x: g / x)
MAXIMUM = _exact(
    "maximum",
    trace.maximum,
    _selecting("greater"),
    lambda g, out, x, y: _share(g, x > y, x, y),
    lambda g, out, x, y: _share(g, y > x, x, y),
)
MINIMUM = _exact(
    "minimum",
    trace.minimum,
    _selecting("less"),
    lambda g, out, x, y: _share(g, x < y, x, y),
    lambda g, out, x, y: _share(g, y < x, x, y),
)


def _binary(op: Op, doc: str, **promotion: bool) -> Callable[..., Tensor]:
    def function(x: Operand, y: Operand, name: str | None = None) -> Tensor:
        if (
            isinstance(x, Tensor)
            and isinstance(y, Tensor)
            and x._dtype is y._dtype
            and x._dtype.kind == "f"
        ):
            return apply(op, x, y)
        return apply(op, *promoted(x, y, **promotion))

    return published(function, op.name, doc)


def _truth(name: str, formula: Formula, small: str, doc: str) -> Callable[..., Tensor]:
    return _binary(elementwise(name, _infer_truth, formula, small=small), doc, precise=False)


def _logic(name: str, join: Formula, doc: str) -> Callable[..., Tensor]:
    return _truth(name, lambda x, y: join(x.astype(BOOL), y.astype(BOOL)), name, doc)


add = _binary(ADD, "Return `x + y`.")
subtract = _binary(SUBTRACT, "Return `x - y`.")
multiply = _binary(MULTIPLY, "Return `x * y`.")
divide = _binary(DIVIDE, "Return `x / y`. Integers give floats.", floats=True)
floor_divide = _binary(FLOOR_DIVIDE, "Return `x // y`.")
remainder = _binary(REMAINDER, "Return `x % y`, which has the sign of `y`.")
maximum = _binary(MAXIMUM, "Return the larger of each pair, or NaN.", precise=False)
minimum = _binary(MINIMUM, "Return the smaller of each pair, or NaN.", precise=False)
equal = _truth("equal", operator.eq, "equal", "Return `x == y`.")
not_equal = _truth("not_equal", operator.ne, "not_equal", "Return `x != y`.")
less_than = _truth("less_than", operator.lt, "less", "Return `x < y`.")
less_equal = _truth("less_equal", operator.le, "less_equal", "Return `x <= y`.")
greater_than = _truth("greater_than", operator.gt, "greater", "Return `x > y`.")
greater_equal = _truth("greater_equal", operator.ge, "greater_equal", "Return `x >= y`.")
logical_and = _logic("logical_and", operator.and_, "Return whether both are non-zero.")
logical_or = _logic("logical_or", operator.or_, "Return whether either is non-zero.")
logical_xor = _logic("logical_xor", operator.xor, "Return whether just one is non-zero.")


@checked
def pow(x: Operand, y: Operand, name: str | None = None) -> Tensor:
    """Return `x ** y`."""
    if isinstance(x, Tensor) and type(y) is int and y == 2:
        return x * x
    return apply(POW, *promoted(x, y))


def _where(device: Device, out: Array, condition: Array, x: Array, y: Array) -> None:
    out[...] = device.xp.where(condition, x, y)


WHERE = elementwise(
    "where",
    lambda c, x, y: (shapes.broadcast(c.shape, x.shape, y.shape), x.dtype),
    trace.where,
    _broadcasting(
        None, lambda g, out, c, x, y: where(c, g, 0), lambda g, out, c, x, y: where(c, 0, g)
    ),
    small=widened(_where),
)


@checked
def where(
    condition: Operand, x: Operand = None, y: Operand = None, name: str | None = None
) -> Tensor:
    """Return `x` where the condition holds, and `y` elsewhere.

    With the condition alone, it returns `nonzero(condition, as_tuple=True)`.
    """
    if x is None or y is None:
        if x is not y:
            raise TypeError("where takes both x and y, or neither")
        return nonzero(as_tensor(condition), as_tuple=True)  # type: ignore[no-any-return]
    x, y = promoted(x, y, precise=False)
    condition = as_tensor(condition, x)
    if condition._dtype != BOOL:
        raise TypeError(f"where: the condition must be bool, got {condition.dtype.name}")
    return apply(WHERE, condition, x, y)


@checked
def masked_fill(x: Tensor, mask: Operand, value: Operand, name: str | None = None) -> Tensor:
    """Return `value` where `mask` is non-zero and `x` elsewhere, in the dtype of `x`.

    The three broadcast together.

    >>> dualopt.ones([3]).masked_fill(dualopt.to_tensor([True, False, True]), -2).tolist()
    [-2.0, 1.0, -2.0]
    """
    if not np.isscalar(value):
        value = checked_cast(as_tensor(value, x), x._dtype)
    elif x._dtype not in FLOATS:
        value = host_array(value, x._dtype).item()
    return where(cast(as_tensor(mask, x), BOOL), value, x)


@checked
def clip(x: Tensor, min: Operand = None, max: Operand = None, name: str | None = None) -> Tensor:
    """Return `x` held between `min` and `max`. A value on a bound keeps its gradient."""
    if np.isscalar(min) and np.isscalar(max) and float(min) > float(max):  # type: ignore[arg-type]
        raise ValueError(f"clip: min must not be above max, got {min!r} and {max!r}")
    raised = x if min is None else where(x < min, min, x)
    return raised if max is None else where(raised > max, max, raised)


@checked
def scale(
    x: Tensor,
    scale: Any = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
    *,
    name: str | None = None,
) -> Tensor:
    """Return `x * scale + bias`, or `(x + bias) * scale`, in the dtype of `x`."""
    if bias == 0:
        return checked_cast(x * scale, x._dtype)
    return checked_cast(x * scale + bias if bias_after_scale else (x + bias) * scale, x._dtype)


@checked
def add_n(inputs: Tensor | Sequence[Tensor], name: str | None = None) -> Tensor:
    """Return the sum of tensors of one shape, added from the first to the last.

    >>> dualopt.add_n([dualopt.ones([2])] * 3).tolist()
    [3.0, 3.0]
    """
    if not (terms := [inputs] if isinstance(inputs, Tensor) else list(inputs)):
        raise ValueError("add_n needs at least one tensor")
    total = terms[0] if terms[1:] else clone(terms[0])
    for term in terms[1:]:
        total = add(total, held_to(term, terms[0]._shape, "add_n"))
    return total
