"""What a rule can ask about its parameter. The answers are Python values, so `if` works on them."""

import math
from collections.abc import Sequence

from dualopt.kernels.ir.trace import TraceError, Value
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.language.context import UnfitShapeError, form


def shape() -> tuple[int, ...]:
    """Return the parameter's shape."""
    return form().shape


def ndim() -> int:
    """Return the number of the parameter's axes."""
    return len(shape())


def output_axis() -> int:
    """Return the axis of a `Linear` weight along which its outputs lie: ours -1, and torch's -2."""
    return form().output_axis


def on_gpu() -> bool:
    """Return whether the parameter lies on a GPU, where half-precision products are fast."""
    return form().on_gpu


def require(condition: object, needs: str) -> None:
    """Refuse the parameter unless a condition holds, with an error that says what the rule needs.

    For example, `require(ndim() == 2, "a matrix")`.
    """
    if isinstance(condition, Value | str):
        raise TraceError("require takes a Python condition, such as one on ndim() or shape()")
    if not condition:
        form()
        raise UnfitShapeError(needs)


def sides() -> tuple[int, int]:
    """Return the rows and columns of the parameter as a matrix, flattened after its first axis."""
    require(ndim() >= 2, "at least two axes")
    return shape()[0], math.prod(shape()[1:])


def _fans() -> tuple[int, int]:
    rows, columns = sides()
    return (rows, columns) if ndim() == 2 and output_axis() == -1 else (columns, rows)


def fan_in() -> int:
    """Return a weight's number of inputs. For a convolution that counts the kernel's positions."""
    return _fans()[0]


def fan_out() -> int:
    """Return a weight's number of outputs."""
    return _fans()[1]


def state_shape(name: str, declared: Accumulator) -> tuple[int, ...]:
    """Return the shape of an accumulator that has a value for each row or column, or its own."""
    require(ndim() >= 2, "at least two axes")
    if declared.shape is None:
        *stack, rows, columns = shape()
        return (*stack, rows, 1) if declared.per == "row" else (*stack, 1, columns)
    given = declared.shape(*sides())
    is_pair = isinstance(given, Sequence) and len(given) == 2
    if not (is_pair and all(type(side) is int and side >= 0 for side in given)):
        raise TraceError(f"the shape of accumulator {name!r} must be two ints, got {given!r}")
    return shape() if tuple(given) == sides() else tuple(given)
