"""Functions of one tensor, element by element: calls of the array library, or generated kernels."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from dualopt.eager.arguments import checked, published
from dualopt.eager.autocast import casting
from dualopt.eager.dispatch import apply
from dualopt.eager.op import Gradient, Op, each, like_input
from dualopt.eager.ops.arithmetic import LOG, where
from dualopt.eager.ops.creation import cast, clone, zeros_like
from dualopt.eager.ops.elementwise import elementwise, on_numbers
from dualopt.eager.ops.operands import Operand, as_float, as_tensor
from dualopt.eager.ops.queries import finfo
from dualopt.eager.ops.ufuncs import bind_ufunc
from dualopt.eager.shapes import as_int
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import BOOL, FLOAT64, FLOATS, compute_dtype
from dualopt.kernels.ir import elementary, native, trace
from dualopt.kernels.ir.trace import Value
from dualopt.kernels.pointwise import Formula

Function = Callable[..., Tensor]


def _unary(op: Op, doc: str, convert: Callable[[Operand], Tensor] = as_float) -> Function:
    def function(x: Operand, name: str | None = None) -> Tensor:
        return apply(op, convert(x))

    return published(function, op.name, doc)


def _library_op(name: str, gradient: Gradient, function: str | None = None) -> Op:
    return Op(name, like_input, gradient=each(gradient), bind=bind_ufunc(function or name))


def _test(name: str, formula: Formula, doc: str) -> Function:
    op = elementwise(name, lambda x: (x.shape, BOOL), formula, small=name)
    return _unary(op, doc, as_tensor)


def _flat(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return zeros_like(g)


def _rounding(name: str, doc: str, ufunc: str | None = None) -> Function:
    op = _library_op(name, _flat, ufunc)

    def function(x: Operand, name: str | None = None) -> Tensor:
        tensor = as_tensor(x)
        return apply(op, tensor) if tensor._dtype in FLOATS else clone(tensor)

    return published(function, name, f"{doc} Integers stay as they are.")


def _exact_op(name: str, formula: Formula, gradient: Gradient, ufunc: str | None = None) -> Op:
    return elementwise(
        name, like_input, formula, each(gradient), small=ufunc or name, exact=on_numbers
    )


_NEG = _exact_op("neg", operator.neg, lambda g, out, x: -g, "negative")
_ABS = _exact_op("abs", operator.abs, lambda g, out, x: g * sign(x))
_SIGN = _exact_op("sign", lambda x: trace.where(x == 0, 0, trace.sign(x)), _flat)
_SQRT = _exact_op("sqrt", trace.sqrt, lambda g, out, x: g / (out + out))

neg = _unary(_NEG, "Return `-x`.", as_tensor)
abs = _unary(_ABS, "Return `|x|`.", as_tensor)
sign: Function = _unary(_SIGN, "Return -1, 0 or 1.", as_tensor)
floor = _rounding("floor", "Round down.")
ceil = _rounding("ceil", "Round up.")
_nearest = _rounding("round", "Round to the nearest integer, ties to even.", "rint")
sqrt = _unary(_SQRT, "Return the square root.")
exp = _unary(_library_op("exp", lambda g, out, x: g * out), "Return e to the power `x`.")
expm1 = _unary(_library_op("expm1", lambda g, out, x: g * (out + 1)), "Return `exp(x) - 1`.")
log = _unary(LOG, "Return the natural logarithm.")
log1p = _unary(_library_op("log1p", lambda g, out, x: g / (x + 1)), "Return `log(1 + x)`.")
log2 = _unary(
    _library_op("log2", lambda g, out, x: g / (x * math.log(2))), "Return the logarithm to base 2."
)
log10 = _unary(
    _library_op("log10", lambda g, out, x: g / (x * math.log(10))),
    "Return the logarithm to base 10.",
)
sin = _unary(_library_op("sin", lambda g, out, x: g * cos(x)), "Return the sine.")
cos: Function = _unary(_library_op("cos", lambda g, out, x: -g * sin(x)), "Return the cosine.")
tanh = _unary(
    _library_op("tanh", lambda g, out, x: g * (1 - out * out)), "Return the hyperbolic tangent."
)
isnan = _test("isnan", trace.isnan, "Return whether each element is NaN.")
isinf = _test(
    "isinf", lambda x: operator.abs(x) == math.inf, "Return whether each element is infinite."
)
isfinite = _test(
    "isfinite", trace.isfinite, "Return whether each element is neither infinite nor NaN."
)
logical_not = _test("logical_not", lambda x: x == 0, "Return whether each element is zero.")


@checked
def round(x: Operand, decimals: int | str | None = 0, name: str | None = None) -> Tensor:
    """Round to the nearest multiple of `10**-decimals`, ties to even. Integers stay as they are.

    Args:
        decimals: The digits to keep after the point. A string in its place is the `name`.

    >>> x = dualopt.to_tensor([0.125, 250.0], "float64")
    >>> x.round().tolist(), x.round(2).tolist(), x.round(-2).tolist()
    ([0.0, 250.0], [0.12, 250.0], [0.0, 200.0])
    """
    named = name is None and isinstance(decimals, str | None)
    digits, tensor = 0 if named else as_int(decimals, "decimals"), as_tensor(x)
    if not -308 <= digits <= 308:
        raise ValueError(f"decimals must be in [-308, 308], got {digits}")
    if digits < 0 and tensor._dtype not in FLOATS:
        raise TypeError(f"decimals={digits} needs floats, got {tensor.dtype.name}")
    if digits == 0 or tensor._dtype not in FLOATS:
        return _nearest(tensor)
    # Beyond 10**10, float32 no longer holds the factor exactly.
    wide = cast(tensor, compute_dtype(tensor._dtype) if -10 <= digits <= 10 else FLOAT64)
    factor = 10.0 ** operator.abs(digits)
    with casting(None):
        scaled = wide * factor if digits > 0 else wide / factor
        rounded = _nearest(scaled) / factor if digits > 0 else _nearest(scaled) * factor
        # From here on floats have no fraction, and scaling could only add error or overflow.
        has_fraction = abs(scaled) < 2.0 ** np.finfo(wide._dtype).nmant
        return cast(where(has_fraction, rounded, wide.detach()), tensor._dtype)


@checked
def nan_to_num(
    x: Tensor,
    nan: float = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
    name: str | None = None,
) -> Tensor:
    """Return `x` with numbers for NaN and the infinities: by default 0 and the dtype's limits.

    >>> dualopt.nan_to_num(dualopt.to_tensor([dualopt.nan, dualopt.inf, 1.0]), posinf=9).tolist()
    [0.0, 9.0, 1.0]
    """
    if x._dtype not in FLOATS:
        return clone(x)
    limits = finfo(x._dtype)
    with casting(None):
        high = where(x > limits.max, limits.max if posinf is None else posinf, x)
        low = where(x < limits.min, limits.min if neginf is None else neginf, high)
        return where(isnan(x), nan, low)


@checked
def square(x: Operand, name: str | None = None) -> Tensor:
    """Return `x * x`."""
    tensor = as_tensor(x)
    return tensor * tensor


@checked
def reciprocal(x: Operand, name: str | None = None) -> Tensor:
    """Return `1 / x`."""
    return 1 / as_float(x)


@checked
def rsqrt(x: Operand, name: str | None = None) -> Tensor:
    """Return `1 / sqrt(x)`."""
    return 1 / sqrt(x)


def _generated_op(
    name: str, formula: Formula, backward: Formula, second: Function, *, of_result: bool = False
) -> Op:
    """Return the op of `formula(x)`, whose gradient is `backward(g, x)`, or that of its result.

    Args:
        second: The second derivative, in tensor ops.
    """

    def by_input(g: Tensor, out: Tensor, first: Tensor, x: Tensor) -> Tensor:
        wide = compute_dtype(x._dtype)
        return cast(second(cast(x, wide)) * cast(first, wide) * cast(g, wide), x._dtype)

    by_first: Gradient = lambda g, out, first, x: apply(slope, g, x)  # noqa: E731
    slope = elementwise(f"{name}_grad", like_input, backward, each(by_first, by_input))
    gradient = each(lambda g, out, x: apply(slope, g, out if of_result else x))
    return elementwise(name, like_input, formula, gradient)


def _logistic_slope(x: Value) -> Value:
    return elementary.sigmoid(x) * elementary.sigmoid(-x)


def _gelu_tanh_argument(x: Value) -> Value:
    """Return the `u` for which `sigmoid(u)` is the tanh form's `(1 + tanh(...)) / 2`."""
    return math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)


def _quick_logistic(u: Value) -> tuple[Value, Value]:
    """Return `sigmoid(u)` and its slope, from one exponential."""
    small = native.quick_exp(-operator.abs(u))
    upper = native.quick_quotient(trace.typed(1, u.dtype), 1 + small)
    lower = small * upper
    return trace.where(u < 0, lower, upper), lower * upper


def _gelu_tanh(x: Value) -> Value:
    u = _gelu_tanh_argument(x)
    return x * (_quick_logistic(u)[0] if native.is_quick(u) else elementary.sigmoid(u))


def _gelu_tanh_backward(g: Value, x: Value) -> Value:
    share, slope = _quick_logistic(_gelu_tanh_argument(x))
    return g * (share + x * slope * (math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * x**2)))


def _normal_cdf(x: Value) -> Value:
    if not native.is_quick(x):
        return elementary.normal_cdf(x)
    return 0.5 * native.library("erfc", x * -math.sqrt(0.5))


def _normal_pdf(x: Value) -> Value:
    if not native.is_quick(x):
        return elementary.normal_pdf(x)
    return native.quick_exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


def _through_logistic(x: Tensor, u: Tensor, du: Any = 1.0, ddu: Any = 0.0) -> Tensor:
    """Return the second derivative of `x * sigmoid(u)`, given `u` and its two derivatives."""
    up, down = sigmoid(u), sigmoid(-u)
    factor: Tensor = x * ((down - up) * du * du + ddu) + 2 * du
    return up * down * factor


def _gelu_tanh_second(x: Tensor) -> Tensor:
    a, b = math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715
    return _through_logistic(x, x * (a + b * x * x), a + 3 * b * x * x, 6 * b * x)


_RELU = _generated_op(
    "relu",
    lambda x: trace.where(x <= 0, 0, x),
    lambda g, out: trace.where(out <= 0, 0, g),
    zeros_like,
    of_result=True,
)
_SIGMOID = _generated_op(
    "sigmoid",
    elementary.sigmoid,
    lambda g, x: g * _logistic_slope(x),
    lambda x: (up := sigmoid(x)) * (down := sigmoid(-x)) * (down - up),
)
_SILU = _generated_op(
    "silu",
    lambda x: x * elementary.sigmoid(x),
    lambda g, x: g * (elementary.sigmoid(x) + x * _logistic_slope(x)),
    lambda x: _through_logistic(x, x),
)
_ERF = _generated_op(
    "erf",
    elementary.erf,
    lambda g, x: g * (2 / math.sqrt(math.pi)) * elementary.exp(-(x * x)),
    lambda x: x * exp(-(x * x)) * (-4 / math.sqrt(math.pi)),
)
_GELU = _generated_op(
    "gelu",
    lambda x: x * _normal_cdf(x),
    lambda g, x: g * (_normal_cdf(x) + x * _normal_pdf(x)),
    lambda x: (2 - x * x) * exp(-0.5 * x * x) / math.sqrt(2 * math.pi),
)
_GELU_TANH = _generated_op("gelu_tanh", _gelu_tanh, _gelu_tanh_backward, _gelu_tanh_second)

relu = _unary(_RELU, "Return `x` where it is positive, and 0 elsewhere. NaN stays NaN.")
sigmoid: Function = _unary(_SIGMOID, "Return `1 / (1 + exp(-x))`.")
silu = _unary(_SILU, "Return `x * sigmoid(x)`.")
erf = _unary(_ERF, "Return the error function.")


@checked
def gelu(x: Operand, approximate: Any = False, name: str | None = None) -> Tensor:
    """Return `x` times the standard normal distribution function at `x`, or its tanh form."""
    if approximate not in (False, True, "none", "tanh"):
        raise ValueError(f"approximate must be a bool, 'none' or 'tanh', got {approximate!r}")
    return apply(_GELU_TANH if approximate in (True, "tanh") else _GELU, as_float(x))
