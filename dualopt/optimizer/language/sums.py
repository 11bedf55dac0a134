"""Sums over an axis, a tensor or all tensors, and the numbers that a rule reports."""

import math

from dualopt.kernels.dtypes import FLOAT64
from dualopt.kernels.ir import reductions
from dualopt.kernels.ir.nodes import Level, node, ordered
from dualopt.kernels.ir.shaped import Extent, axis_sum, extent_of
from dualopt.kernels.ir.trace import Operand, TraceError, Value, typed, where
from dualopt.optimizer.language.context import context, tracing
from dualopt.optimizer.language.shapes import require, shape


def _own_shape(x: Operand) -> Extent:
    """Return the shape of a value that has neither the parameter's shape nor just one number."""
    found = tracing.get()
    return None if found is None or found.form is None else extent_of(x, found.shape) or None


def _is_one_by_one(x: Operand) -> bool:
    """Return whether a value comes of a `matrix` result of [1, 1], which is kept as a number."""
    if not isinstance(x, Value) or x.node.level is not Level.TENSOR:
        return False
    unsummed = ordered([x.node], lambda n: n.op not in ("tensor_sum", "overall"))
    return any(n.op == "result" for n in unsummed)


def _axis(x: Operand, axis: int | None) -> int | None:
    """Return an axis as -1 or -2, or None for all of them."""
    if axis is None:
        return None
    if type(axis) is not int:
        raise TraceError(f"axis must be -1, -2 or None, got {axis!r}")
    axes = len(_own_shape(x) or shape())
    require(-axes <= axis < axes, f"an axis {axis}")
    if (own := axis % axes - axes) < -2:
        raise TraceError(
            f"a rule can sum only along one of the last two axes, got axis {axis} of a value with "
            f"{axes} axes"
        )
    return None if axes == 1 else own


def total(x: Operand, axis: int | None = None) -> Value:
    """Return the float64 sum of `x`: over all of it, or along one of its last two axes.

    That axis stays, with size 1, so that the result broadcasts against `x`.
    """
    along = _axis(x, axis)
    if _is_one_by_one(x):
        return typed(x, FLOAT64)
    return reductions.total(x) if along is None else axis_sum(x, along, shape())


def mean(x: Operand, axis: int | None = None) -> Value:
    """Return `total(x, axis)` over its number of terms."""
    along, own = _axis(x, axis), _own_shape(x)
    if _is_one_by_one(x):
        return total(x)
    if along is not None:
        return total(x, along) / (own or shape())[along]
    return reductions.mean(x) if own is None else reductions.total(x) / math.prod(own)


def norm(x: Value) -> Value:
    """Return the Euclidean norm of `x` over the whole tensor, in float64."""
    return abs(total(x)) if _is_one_by_one(x) else reductions.norm(x)


def over_parameters(term: Operand) -> Value:
    """Return the sum of one number for each parameter that this call updates."""
    trace = context()
    given = where(trace.updating, typed(term, FLOAT64), 0.0)
    trace.overalls.append(Value(node("overall", FLOAT64, given.node, attr=len(trace.overalls))))
    return trace.overalls[-1]


def overall(x: Operand) -> Value:
    """Return the float64 sum of `x` over all elements of all parameters that the rule updates.

    The rule must call it equally often for each of them: the k-th calls make one sum.
    """
    return over_parameters(total(x))


def report(name: str, value: Operand) -> None:
    """Keep one number for the parameter, which `opt.reported()` returns after the step."""
    reports, number = context().reports, typed(value, FLOAT64)
    if not isinstance(name, str) or name in reports:
        raise TraceError(
            f"a report's name must be a string, and unique within the rule, got {name!r}"
        )
    if number.node.level is not Level.TENSOR:
        raise TraceError(
            f"the report {name!r} must be one number for the tensor. Reduce it with total, mean "
            "or norm."
        )
    reports[name] = number
