"""`matrix`: a function in tensor ops, inside a rule. It is recorded as a program."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dualopt.eager.autocast import casting
from dualopt.eager.ops.layout import contiguous
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import no_grad
from dualopt.graph.program import Program
from dualopt.graph.recording import data, program_guard
from dualopt.kernels.codecs import halves
from dualopt.kernels.dtypes import FLOATS, HALVES, UINT16, DType
from dualopt.kernels.ir.nodes import Level, Node
from dualopt.kernels.ir.shaped import Extent, applied, extent_of
from dualopt.kernels.ir.trace import TraceError, Value, where
from dualopt.kernels.locks import cached_property
from dualopt.kernels.settings import Scope
from dualopt.optimizer.language.closures import as_of_now
from dualopt.optimizer.language.context import Context, context, tracing
from dualopt.optimizer.language.shapes import ndim, shape, sides


class Recorded(NamedTuple):
    """A function's program, for stacks of one height."""

    program: Program
    results: list[Tensor]
    several: bool


class _Stack(NamedTuple):
    """Stands for a traced argument: a matrix of these sides for each parameter."""

    sides: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class MatrixFunction:
    """A rule's function with its arguments, in the context in which the rule named it."""

    function: Callable[..., Any]
    arguments: Sequence[Any]
    context: Context
    always: bool
    """Whether it runs at each call. If not, the host waits to learn when it is needed."""

    def record(self, count: int) -> Recorded:
        """Return the program for `count` parameters. Its feeds are the traced arguments."""
        program, dtype = Program(), self.context.dtype
        with program_guard(program, Program()):
            named = enumerate(self.shapes(count))
            several, results = self.applied([data(f"argument{at}", x, dtype) for at, x in named])
        if step := next((s for s in program._instructions if s.op.random or not s.results), None):
            raise TraceError(
                f"{self.name} uses {step.op.name}, but the function of matrix() must be pure: "
                "it draws no random numbers and changes no tensor in place"
            )
        return Recorded(program, results, several)

    def checked(self) -> Recorded:
        """Return a program, unless some step of it does not keep the stack's matrices apart.

        Its height is a prime that divides no side, so each size shows whether it is still there.
        """
        sizes = [math.prod(own) for own in self.shapes(1) if 0 not in own]
        count = next(n for n in (3, 7, 11, 13, 17, 19, 23, 29, 1009) if all(x % n for x in sizes))
        recorded = self.record(count)
        stacked: set[Tensor] = set(recorded.program._feeds.values())
        for step in recorded.program._instructions:
            if stacked.intersection(step.inputs):
                stacked.update(step.results)
                if any(result.size % count for result in step.results):
                    raise TraceError(
                        f"{self.name} uses {step.op.name} across axis 0, which holds different "
                        "parameters. Sum over the axes [1, 2] with keepdim=True, and do not index "
                        "axis 0."
                    )
        return recorded

    @cached_property
    def for_one(self) -> Recorded:
        """The program for one parameter."""
        return self.record(1)

    def shapes(self, count: int) -> list[list[int]]:
        """Return the shapes of the traced arguments, for `count` parameters."""
        return [[count, *x.sides] for x in self.arguments if isinstance(x, _Stack)]

    def applied(self, stacks: Sequence[Tensor]) -> tuple[bool, list[Tensor]]:
        """Call it in the present mode. Return whether it gave a tuple, and the results."""
        traced, count = iter(stacks), stacks[0]._shape[0]
        given = [next(traced) if isinstance(x, _Stack) else x for x in self.arguments]
        with no_grad(), casting(None), Scope((tracing, self.context)):
            returned = self.function(*given)
            several = isinstance(returned, tuple | list)
            return several, [self._checked(x, count) for x in (returned if several else [returned])]

    @property
    def name(self) -> str:
        """The function's name, for people."""
        named = getattr(self.function, "func", self.function)
        return getattr(named, "__name__", type(named).__name__)

    def _checked(self, result: Any, count: int) -> Tensor:
        is_stack = isinstance(result, Tensor) and result.ndim == 3 and result.shape[0] == count
        if not is_stack or result.dtype not in FLOATS:
            raise TraceError(
                f"{self.name} must return float tensors of [count, rows, columns], but for "
                f"count={count} it returned {result!r}"
            )
        return contiguous(result)


class MatrixCall(NamedTuple):
    """One call of `matrix` in a trace."""

    function: MatrixFunction
    arguments: tuple[Node, ...]
    """The condition under which it runs, and the traced values."""
    items: list[Value]
    """The results, as they lie in memory."""
    dtypes: list[DType]
    several: bool


def _traced_call(function: MatrixFunction, when: Value, values: Sequence[Value]) -> MatrixCall:
    _, stacks, several = function.checked()
    kinds = [(UINT16 if x.dtype in HALVES else x.dtype, extent_for(x.shape[1:])) for x in stacks]
    items, arguments = applied(function, when, values, kinds), (x.node for x in (when, *values))
    return MatrixCall(function, tuple(arguments), items, [x.dtype for x in stacks], several)


def extent_for(matrix_sides: Sequence[Any]) -> Extent:
    """Return the extent of a value that is a matrix of these sides."""
    own = tuple(matrix_sides)
    return None if ndim() >= 2 and own == sides() else () if own == (1, 1) else own


def _as_stack(value: Value) -> _Stack:
    extent = extent_of(value, shape())
    if extent is not None and len(extent) > 2:
        raise TraceError(
            f"matrix() flattens a parameter after its first axis, so it cannot take a value of "
            f"shape {list(extent)}, which is a sum along one of the last two"
        )
    return _Stack(sides() if extent is None else extent or (1, 1))


def _condition(every: int | None, when: Value | None) -> Value | None:
    if when is not None and not (isinstance(when, Value) and when.node.level is Level.TENSOR):
        raise TraceError(f"when must be a traced condition for the whole tensor, got {when!r}")
    if every is None:
        return when
    if type(every) is not int or every < 1 or when is not None:
        raise TraceError(
            f"every must be a positive int, and cannot be combined with when=, got {every!r}"
        )
    return context().step % every == 0


def _chosen(condition: Value, results: list[Value], otherwise: Any) -> list[Value]:
    others = otherwise if isinstance(otherwise, tuple | list) else [otherwise]
    if len(others) != len(results):
        raise TraceError(f"otherwise must have {len(results)} values, one for each result")
    return [where(condition, *pair) for pair in zip(results, others, strict=True)]


def _read(value: Value, dtype: DType) -> Value:
    return (halves.widen(value, dtype) if dtype in HALVES else value).astype(context().dtype)


def matrix(
    function: Callable[..., Any],
    *values: Any,
    every: int | None = None,
    when: Value | None = None,
    otherwise: Any = None,
) -> Any:
    """Return what `function`, in ordinary tensor ops, makes of some values as whole matrices.

    Parameters of one shape are stacked, so each traced value arrives as `[count, rows, columns]`,
    and a number for the whole tensor as `[count, 1, 1]`. Other values are passed as they are. A
    parameter of more than two axes is flattened after its first. The function returns one such
    stack or a tuple of them, and must treat each matrix on its own.

    Args:
        every, when: Run it only on every k-th step, or only when a condition holds. The host then
            waits for the device at each step, so the step cannot be captured in a graph.
        otherwise: What stands for the result, or for each result, on the other steps.
    """
    trace, condition = context(), _condition(every, when)
    if (condition is None) != (otherwise is None):
        raise TraceError(
            "matrix() needs otherwise= together with every= or when=, and not without them"
        )
    traced = [value.astype(trace.dtype) for value in values if isinstance(value, Value)]
    if not traced:
        raise TraceError("matrix() needs a traced value, such as the gradient")
    function = as_of_now(function)
    arguments = [_as_stack(x) if isinstance(x, Value) else as_of_now(x) for x in values]
    bound = MatrixFunction(function, arguments, trace, condition is None and not trace.accumulates)
    make = _traced_call if trace.probe is None else trace.probe.call
    trace.calls.append(
        call := make(bound, trace.updating if condition is None else condition, traced)
    )
    results = list(map(_read, call.items, call.dtypes))
    if condition is not None:
        results = _chosen(condition, results, otherwise)
    return tuple(results) if call.several else results[0]
