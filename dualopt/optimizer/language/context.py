"""What the functions of the rule language know of the rule that is being traced, and tell it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from dualopt.kernels.dtypes import DType
from dualopt.kernels.ir.shaped import Shape
from dualopt.kernels.ir.trace import TraceError, Value
from dualopt.kernels.settings import Setting


class Form(NamedTuple):
    """All that a rule can ask about a parameter."""

    shape: Shape
    output_axis: int
    on_gpu: bool
    split: bool = False
    """Whether each rank has only a run of the first axis. That is no concern of the rule's."""


class NeedsForm(BaseException):
    """Ends a trace that was to serve all shapes. No `except Exception` in a rule can hide it."""


class UnfitShapeError(Exception):
    """A rule cannot take a shape. The message says what it needs."""


class Probe(Protocol):
    """The interpreter, as a rule that runs on one parameter's real values sees it."""

    name: str

    def call(self, function: Any, when: Value, values: Sequence[Value]) -> Any:
        """Run a `MatrixFunction`, and return the kernel's `MatrixCall` that it stands for."""


@dataclass
class Context:
    """One trace of a rule."""

    form: Form | None
    dtype: DType
    step: Value
    updating: Value
    """Whether this call updates the parameter."""
    accumulates: bool
    """Whether most calls only add up gradients."""
    overalls: list[Value] = field(default_factory=list)
    reports: dict[str, Value] = field(default_factory=dict)
    calls: list[Any] = field(default_factory=list)
    """Each `MatrixCall` so far."""
    probe: Probe | None = None

    @property
    def shape(self) -> Shape | None:
        """The parameter's shape, unless the trace serves all shapes."""
        return None if self.form is None else self.form.shape


tracing = Setting[Context | None]("the rule that is being traced", None)


def context() -> Context:
    """Return the present trace."""
    if (found := tracing.get()) is None:
        raise TraceError("this function of dualopt.optimizer.rules works only inside a rule")
    return found


def form() -> Form:
    """Return the parameter's form. A rule that asks is traced anew for each."""
    if (found := context().form) is None:
        raise NeedsForm
    return found
