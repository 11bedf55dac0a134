"""The tracer: a `Value` acts like a number, and builds the scalar IR of what is done to it."""

from __future__ import annotations

import numbers
import operator
from typing import Any, NoReturn, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dualopt.kernels.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from dualopt.kernels.ir.nodes import Level, Node, constant, node
from dualopt.kernels.settings import Setting

Operand: TypeAlias = "Value | float"

_USE_OURS = (
    "Use arithmetic and the functions of dualopt.optimizer.rules, such as sqrt, exp, maximum, "
    "where and norm."
)
_NO_NUMBER = f"a traced value is not a Python number, as `math` needs. {_USE_OURS}"
_NO_ARRAY = f"NumPy cannot work on a traced value, and nor can tensor ops. {_USE_OURS}"
_IN_MATRIX = (
    "needs a whole matrix, and a traced value is one element. Write that part as a function in "
    "tensor ops, and call it with dualopt.optimizer.rules.matrix(function, value)."
)
_REFLECTED = {
    "add": "__radd__",
    "subtract": "__rsub__",
    "multiply": "__rmul__",
    "divide": "__rtruediv__",
    "power": "__rpow__",
    "less": "__gt__",
    "less_equal": "__ge__",
    "greater": "__lt__",
    "greater_equal": "__le__",
    "equal": "__eq__",
    "not_equal": "__ne__",
    "bitwise_and": "__and__",
    "bitwise_or": "__or__",
    "bitwise_xor": "__xor__",
}

LEVEL_NAMES = {
    Level.TENSOR: "the whole tensor",
    Level.BLOCK: "each block",
    Level.ELEMENT: "each element",
}


class TraceError(TypeError):
    """A traced value was used in a way that needs its number, which only the kernel will know."""


class Reader(Protocol):
    """What finds the numbers of traced values, for one who debugs."""

    is_real: bool
    """If not, its numbers only stand in for real ones, and are never printed."""

    def numbers(self, value: Value) -> NDArray[Any]:
        """Return a value's numbers, in its own shape."""


reader = Setting[Reader | None]("the reader of traced values", None)


class Value:
    """A number that a kernel will compute.

    Python numbers and integers take the type of the float that they meet, and float64 meeting
    float32 is rounded to float32. So terms of hyperparameters alone are worked out in float64,
    and rounded once where they meet the elements.
    """

    __slots__ = ("_reader", "node")
    __hash__ = None  # type: ignore[assignment]  # `==` builds a node, so it cannot back a set

    def __init__(self, traced: Node) -> None:
        self.node, self._reader = traced, reader.get()

    @property
    def dtype(self) -> DType:
        """The type of the number."""
        return self.node.dtype

    def astype(self, dtype: DType) -> Value:
        """Convert the number. To an integer, floats truncate and saturate, and NaN gives 0."""
        return Value(_cast(self.node, dtype))

    def view(self, dtype: DType) -> Value:
        """Read the same bits as another type of the same width."""
        if dtype.itemsize != self.dtype.itemsize or BOOL in (dtype, self.dtype):
            raise TraceError(f"the bits of a {self.dtype.name} cannot be read as a {dtype.name}")
        return Value(node("bitcast", dtype, self.node))

    def numpy(self) -> NDArray[Any]:
        """Return its numbers, in its own shape. It has any only under `interpreted()`."""
        return self._numbers("a traced value can be read only inside rules.interpreted()")

    def _numbers(self, refusal: str) -> NDArray[Any]:
        if self._reader is None:
            raise TraceError(refusal)
        if self._reader is not reader.get():
            raise TraceError(
                "a traced value can be read only during the call of the rule that made it. To use "
                "it later, keep its numpy()."
            )
        return self._reader.numbers(self)

    def _number(self, refusal: str) -> Any:
        if (found := self._numbers(refusal)).size != 1:
            raise TraceError(
                f"a value of shape {list(found.shape)} is not one number. Reduce it with total, "
                "mean or norm, or take its numpy()."
            )
        return found.item()

    @property
    def _is_real(self) -> bool:
        return self._reader is not None and self._reader is reader.get() and self._reader.is_real

    def __repr__(self) -> str:
        if self._is_real:
            return str(self.numpy())
        return f"<traced {self.dtype.name}, one for {LEVEL_NAMES[self.node.level]}>"

    def __format__(self, spec: str) -> str:
        if not (spec and self._is_real):
            return repr(self)
        return np.array2string(self.numpy(), formatter={"all": lambda x: format(x, spec)})

    def __add__(self, other: Operand) -> Value:
        return _arithmetic("add", self, other)

    def __radd__(self, other: float) -> Value:
        return _arithmetic("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return _arithmetic("sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return _arithmetic("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return _arithmetic("mul", self, other)

    def __rmul__(self, other: float) -> Value:
        return _arithmetic("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return _divide(self, other)

    def __rtruediv__(self, other: float) -> Value:
        return _divide(other, self)

    def __floordiv__(self, other: Operand) -> Value:
        return _counting("div", self, other)

    def __mod__(self, other: Operand) -> Value:
        return _counting("rem", self, other)

    def __pow__(self, exponent: Operand) -> Value:
        return _power(self, exponent)

    def __rpow__(self, base: float) -> Value:
        return _power(as_float(base), self)

    def __neg__(self) -> Value:
        return Value(node("neg", self.dtype, self.node)) if self.dtype.kind == "f" else 0 - self

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        if self.dtype.kind == "f":
            return Value(node("abs", self.dtype, self.node))
        return where(self < 0, -self, self)

    def __lt__(self, other: Operand) -> Value:
        return _compare("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return _compare("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return _compare("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return _compare("le", other, self)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return _compare("eq", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return _compare("ne", self, other)

    def __and__(self, other: Operand) -> Value:
        return _bitwise("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return _bitwise("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return _bitwise("xor", self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __lshift__(self, other: int) -> Value:
        return _shift("shl", self, other)

    def __rshift__(self, other: int) -> Value:
        return _shift("shr", self, other)

    def __invert__(self) -> Value:
        return Value(_condition(self)) ^ True

    def __matmul__(self, other: object) -> NoReturn:
        raise TraceError(f"`@` {_IN_MATRIX}")

    __rmatmul__ = __matmul__

    @property
    def T(self) -> NoReturn:  # noqa: N802
        """Raises: only a whole matrix has a transpose."""
        raise TraceError(f"`.T` {_IN_MATRIX}")

    def __bool__(self) -> bool:
        refusal = (
            "a traced value has no truth value: this code runs once, to build a kernel, so `if`, "
            "`and`, `or`, `min` and `max` cannot see its numbers. Use where(condition, a, b), "
            "`&`, `|`, minimum and maximum from dualopt.optimizer.rules."
        )
        return bool(self._number(refusal))

    def __float__(self) -> float:
        return float(self._number(_NO_NUMBER))

    def __int__(self) -> int:
        return int(self._number(_NO_NUMBER))

    def __index__(self) -> int:
        return operator.index(self._number(_NO_NUMBER))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self._numbers(_NO_ARRAY), dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        named = {name: _for_numpy(x, _NO_ARRAY) for name, x in kwargs.items()}
        return function(*_for_numpy(args, _NO_ARRAY), **named)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        # `np.float32(2) * value` arrives here, and is plain arithmetic.
        if ufunc.__name__ in _REFLECTED and inputs[0] is not self and np.ndim(inputs[0]) == 0:
            return getattr(self, _REFLECTED[ufunc.__name__])(np.asarray(inputs[0]).item())
        refusal = f"numpy.{ufunc.__name__} cannot work on a traced value. {_USE_OURS}"
        return getattr(ufunc, method)(*_for_numpy(inputs, refusal), **kwargs)


def _for_numpy(x: Any, refusal: str) -> Any:
    """Return an argument with its traced values' numbers in their places."""
    if type(x) in (list, tuple):
        return type(x)(_for_numpy(item, refusal) for item in x)
    return x._numbers(refusal) if isinstance(x, Value) else x


def _own_dtype(x: object) -> DType:
    if isinstance(x, Value):
        return x.dtype
    if isinstance(x, bool | np.bool_):
        return BOOL
    if isinstance(x, numbers.Real):
        return INT64 if isinstance(x, numbers.Integral) else FLOAT64
    raise TraceError(
        f"a traced value combines with traced values and Python numbers, got {type(x).__name__}. "
        "Declare what changes between steps as a hyperparameter or an accumulator."
    )


def _common_dtype(a: Operand, b: Operand) -> DType:
    dtypes = (_own_dtype(a), _own_dtype(b))
    for dtype in (FLOAT32, FLOAT64):
        if dtype in dtypes:
            return dtype
    traced = [x.dtype for x in (a, b) if isinstance(x, Value) and x.dtype != BOOL]
    return max(traced or dtypes, key=lambda dtype: dtype.itemsize)


def _cast(x: Node, dtype: DType) -> Node:
    if x.dtype == dtype:
        return x
    if x.dtype.kind == "f" and dtype.kind in "iu":
        return _saturated(Value(x), dtype).node
    if x.op == "const":
        with np.errstate(over="ignore"):
            return constant(x.number.astype(dtype), dtype)
    if x.op == "select" and all(branch.level < x.level for branch in x.args[1:]):
        # Converting the two choices once is cheaper than converting each element's pick.
        return node("select", dtype, x.args[0], *(_cast(branch, dtype) for branch in x.args[1:]))
    return node("cast", dtype, x)


def _saturated(x: Value, dtype: DType) -> Value:
    # Out of range, the bare conversion is undefined in LLVM and differs between processors.
    limits = np.iinfo(dtype)
    inside = (x > float(limits.min)) & (x < float(limits.max + 1))
    truncated = Value(node("cast", dtype, where(inside, x, 0).node))
    below = where(x <= float(limits.min), limits.min, truncated)
    return where(x >= float(limits.max + 1), limits.max, below)


def typed(x: Operand, dtype: DType) -> Value:
    """Return a traced value or a Python number as a value of `dtype`."""
    _own_dtype(x)
    return x.astype(dtype) if isinstance(x, Value) else Value(constant(x, dtype))


def as_float(x: Operand) -> Value:
    """Return a float as it is, and anything else as a float64."""
    return typed(x, _common_dtype(x, 0.0))


def _binary(op: str, dtype: DType, a: Operand, b: Operand, result: DType | None = None) -> Value:
    args = (typed(a, dtype).node, typed(b, dtype).node)
    return Value(node(op, dtype if result is None else result, *args))


def _number_dtype(a: Operand, b: Operand) -> DType:
    dtype = _common_dtype(a, b)
    return INT64 if dtype == BOOL else dtype


def _arithmetic(op: str, a: Operand, b: Operand) -> Value:
    return _binary(op, _number_dtype(a, b), a, b)


def _compare(op: str, a: Operand, b: Operand) -> Value:
    return _binary(op, _number_dtype(a, b), a, b, BOOL)


def _divide(a: Operand, b: Operand) -> Value:
    dtype = _common_dtype(a, b)
    return _binary("div", dtype if dtype.kind == "f" else FLOAT64, a, b)


def _counting(op: str, a: Value, b: Operand) -> Value:
    # A divisor that is a positive constant keeps the hardware's division from trapping.
    if a.dtype.kind not in "iu" or not isinstance(b, int) or b < 1:
        raise TraceError("`//` and `%` take a traced integer and a positive Python integer")
    if a.dtype.kind == "u":
        return _binary(op, a.dtype, a, b)
    truncated = _binary("rem", a.dtype, a, b)
    if op == "rem":
        return where(truncated < 0, truncated + b, truncated)
    return _binary("div", a.dtype, a - truncated, b) - (truncated < 0)


def quotient(a: Value, b: Value) -> Value:
    """Return `a // b` for int64 sizes or positions. The caller ensures that `b` is positive."""
    return Value(node("div", INT64, a.node, b.node))


def _bitwise(op: str, a: Operand, b: Operand) -> Value:
    dtype = _common_dtype(a, b)
    if dtype.kind not in "bu":
        raise TraceError(
            f"`&`, `|` and `^` join comparisons, got {dtype.name}. Write (a > 0) & (b > 0)."
        )
    return _binary(op, dtype, a, b)


def _shift(op: str, x: Value, count: int) -> Value:
    # Processors disagree on what a shift by the whole width or more gives.
    width = 8 * x.dtype.itemsize
    if x.dtype.kind != "u" or not isinstance(count, int) or not 0 <= count < width:
        raise TraceError(
            "`<<` and `>>` take a traced unsigned integer and a Python integer below its width, "
            f"got {x.dtype.name} and {count!r}"
        )
    return _binary(op, x.dtype, x, count)


def _power(base: Value, exponent: Operand) -> Value:
    base = as_float(base)
    if isinstance(exponent, Value):
        if exponent.dtype == INT64 and base.node.level == exponent.node.level == Level.TENSOR:
            raised = Value(node("powi", FLOAT64, _cast(base.node, FLOAT64), abs(exponent).node))
            return where(exponent < 0, 1 / raised, raised)
    elif exponent < 0:
        return 1 / _power(base, -exponent)
    elif exponent == 0.5:
        return sqrt(base)
    elif exponent in (0, 1):
        return base if exponent else typed(1, base.dtype)
    elif float(exponent).is_integer():
        half = _power(base, int(exponent) // 2)
        return half * half * base if exponent % 2 else half * half
    from dualopt.kernels.ir.elementary import power  # noqa: PLC0415 - it is built on Value

    return power(base, exponent)


def _condition(x: Value | bool) -> Node:
    if _own_dtype(x) != BOOL:
        raise TraceError(f"a condition must be a comparison, got {_own_dtype(x).name}")
    return typed(x, BOOL).node


def where(condition: Value | bool, a: Operand, b: Operand) -> Value:
    """Return `a` where the condition holds and `b` elsewhere. Both are computed."""
    dtype = _common_dtype(a, b)
    branches = (typed(a, dtype).node, typed(b, dtype).node)
    return Value(node("select", dtype, _condition(condition), *branches))


def sqrt(x: Operand) -> Value:
    """Return the exactly rounded square root."""
    value = as_float(x)
    return Value(node("sqrt", value.dtype, value.node))


def _extreme(a: Operand, b: Operand, *, largest: bool) -> Value:
    dtype = _number_dtype(a, b)
    x, y = typed(a, dtype), typed(b, dtype)
    first = x > y if largest else x < y
    return where(first | isnan(x) if dtype.kind == "f" else first, x, y)


def maximum(a: Operand, b: Operand) -> Value:
    """Return the larger of two values, or NaN if either is."""
    return _extreme(a, b, largest=True)


def minimum(a: Operand, b: Operand) -> Value:
    """Return the smaller of two values, or NaN if either is."""
    return _extreme(a, b, largest=False)


def clip(x: Operand, low: Operand, high: Operand) -> Value:
    """Return `x` held between `low` and `high`. NaN stays NaN."""
    return minimum(maximum(x, low), high)


def sign(x: Value) -> Value:
    """Return -1, 0 or 1. NaN stays NaN."""
    return where(x > 0, 1, where(x < 0, -1, x))


def isnan(x: Value) -> Value:
    """Return whether `x` is NaN."""
    return x != x


def isfinite(x: Value) -> Value:
    """Return whether `x` is neither infinite nor NaN."""
    return abs(x) < np.inf
