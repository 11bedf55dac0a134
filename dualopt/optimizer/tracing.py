"""Tracing a step: a rule, with the clip, decay and storage around it, becomes kernels.

This is the only place that says what a step computes. Its slots are filled in by `plan`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from dualopt.kernels.codecs import Codec, Mastered, Plain
from dualopt.kernels.dtypes import FLOAT32, FLOAT64, INT64, DType, compute_dtype
from dualopt.kernels.ir import Kernel, Level, Slot, Store
from dualopt.kernels.pipeline import Pipeline, stage
from dualopt.kernels.reductions import Squares, serial_sum
from dualopt.kernels.trace import TraceError, Value, load, size, store, typed, where, word
from dualopt.nn.clip import GradientClip
from dualopt.optimizer.declarations import Accumulator, Choice, Number
from dualopt.optimizer.rules import Fields, Updated
from dualopt.regularizer import Regularizer

RESERVED = ("step", "master")
"""The names of the state that the base keeps beside a rule's accumulators."""


@dataclass(frozen=True)
class Definition:
    """An optimizer's rule with its declarations."""

    name: str
    rule: Callable[[Value, Value, Fields, Fields], Updated]
    hyperparameters: Mapping[str, Number | Choice]
    accumulators: Mapping[str, Accumulator]

    @property
    def numbers(self) -> list[str]:
        """The run-time numbers of a group, in the order in which kernels find them."""
        own = [name for name, kind in self.hyperparameters.items() if isinstance(kind, Number)]
        return ["lr", *own, "clip low", "clip high", "decay", "own decay"]


@dataclass(frozen=True)
class Signature:
    """All that makes two parameters need different kernels."""

    dtype: DType
    master: bool
    clip: type[GradientClip] | None
    decay: type[Regularizer] | None
    choices: tuple[tuple[str, Any], ...]

    @property
    def needs_norm(self) -> bool:
        """Whether the gradient is measured before the update."""
        return self.clip is not None and self.clip.norm_over is not None


class Field(NamedTuple):
    """How one array of a parameter's state lies in memory."""

    dtype: DType
    initial: float | str = 0.0
    per_element: bool = True
    leading: tuple[int, ...] = ()

    def shape(self, of_parameter: tuple[int, ...]) -> tuple[int, ...]:
        """Return the array's shape."""
        return (*self.leading, *(of_parameter if self.per_element else ()))


class Traced(NamedTuple):
    """The kernels for parameters of one signature, and the state that they use."""

    measure: Pipeline | None
    update: Pipeline
    fields: dict[str, Field]


def state_slot(field: str) -> str:
    """Return the name of the slot of one array of state."""
    return f"state {field}"


def _cell(name: str, dtype: DType = FLOAT64, at: int = 0) -> Value:
    return load(Slot(name, dtype), Level.ROW, at)


_SQUARES = Squares(_cell("squares"), _cell("shrunk squares"))
_ALL_SQUARES = Squares(*(serial_sum(part.node.attr) for part in _SQUARES))

GLOBAL_NORM = Kernel("global_norm", (store(_cell("global norm"), _ALL_SQUARES.root()),))
"""Its row is a clip, whose elements are the sums of squares of the gradients under it."""


class _Step:
    """The tracing of one signature's step."""

    def __init__(self, definition: Definition, signature: Signature) -> None:
        self.definition, self.signature = definition, signature
        self.choices = dict(signature.choices)
        self.fields = {"step": Field(INT64, per_element=False)}
        self.gradient = Plain("gradient", signature.dtype)
        self.present = word(self.gradient.slot) != 0
        self.count = _cell(state_slot("step"), INT64)

    def number(self, name: str) -> Value:
        """Return a group's number times the parameter's own multiplier of it."""
        at = self.definition.numbers.index(name)
        value = _cell("group", at=at) * _cell("multipliers", at=at)
        return _cell("rate") * value if name == "lr" else value

    def hyper(self, name: str) -> Any:
        if name == "step":
            return self.count + 1
        return self.choices[name] if name in self.choices else self.number(name)

    def parameter(self) -> Codec:
        plain = Plain("parameter", self.signature.dtype)
        if not self.signature.master:
            return plain
        self.fields["master"] = Field(FLOAT32)
        return Mastered(plain, state_slot("master"))

    def accumulator(self, name: str) -> Codec:
        declared, dtype = self.definition.accumulators[name], compute_dtype(self.signature.dtype)
        if declared.scalar:
            self.fields[name] = Field(FLOAT64, declared.initial, per_element=False)
            return _PerTensor(name, self.present)
        if declared.history is None:
            self.fields[name] = Field(dtype, declared.initial)
            return Plain(state_slot(name), dtype)
        rows = self.choices[declared.history]
        self.fields[name] = Field(dtype, declared.initial, leading=(rows,))
        return Plain(state_slot(name), dtype, (self.count % rows) * size())

    def prepared_gradient(self, p: Value) -> Value:
        """Return the gradient as the rule sees it: clipped, then with the decay added."""
        g, clip, decay = self.gradient.read(), self.signature.clip, self.signature.decay
        if clip is not None:
            norm = _cell("global norm") if clip.norm_over == "all" else _SQUARES.root()
            g = clip.clipped(g, self.number("clip low"), self.number("clip high"), norm)
        if decay is not None:
            g = g + (self.number("decay") + self.number("own decay")) * decay.slope(p)
        return g

    def measure(self) -> Pipeline:
        squares = zip(_SQUARES, Squares.of(self.gradient.read()), strict=True)
        stores = [store(cell, where(self.present, value, 0)) for cell, value in squares]
        return stage("measure", stores, self.present)

    def update(self) -> Pipeline:
        definition, parameter = self.definition, self.parameter()
        p = parameter.read()
        names = list(definition.accumulators)
        state = Fields("accumulators", names, lambda name: self.accumulator(name).read())
        hyper = Fields("hyperparameters", ["lr", "step", *definition.hyperparameters], self.hyper)
        new_p, changed = self.checked(definition.rule(p, self.prepared_gradient(p), state, hyper))
        stores = [store(self.count, self.count + self.present), *parameter.write(new_p)]
        for name, value in changed.items():
            stores.extend(self.accumulator(name).write(value))
        return stage("update", stores, self.present)

    def checked(self, result: Any) -> Updated:
        name, declared = self.definition.name, self.definition.accumulators
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TraceError(
                f"{name}.rule must return the new parameter and a dict of the new accumulators, "
                f"got {result!r}"
            )
        if unknown := [key for key in result[1] if key not in declared]:
            raise TraceError(
                f"{name}.rule returned {unknown[0]!r}, but `accumulators` declares {list(declared)}"
            )
        return result


@dataclass(frozen=True)
class _PerTensor:
    """The codec of a scalar accumulator."""

    name: str
    updating: Value

    def read(self) -> Value:
        return _cell(state_slot(self.name))

    def write(self, value: Value | float) -> list[Store]:
        new = typed(value, FLOAT64)
        if new.node.level is not Level.ROW:
            raise TraceError(
                f"the accumulator {self.name!r} is one number for a tensor, but the rule gave it "
                "one for each element. Reduce them with total, mean or norm."
            )
        return [store(self.read(), where(self.updating, new, self.read()))]


def trace(definition: Definition, signature: Signature) -> Traced:
    """Run a rule once on traced values, and return the kernels of its step."""
    step = _Step(definition, signature)
    return Traced(step.measure() if signature.needs_norm else None, step.update(), step.fields)
