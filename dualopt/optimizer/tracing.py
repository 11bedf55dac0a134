"""Tracing a step: a rule, with the clip, decay and storage around it, becomes kernels.

This is the only place that says what a step computes. Its slots are filled in by `plan`.
"""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from dualopt.kernels.codecs.low_bit import RANGE, EightBit
from dualopt.kernels.codecs.masters import Mastered, StochasticBfloat16
from dualopt.kernels.codecs.noise import derive, dither, rounding_bits
from dualopt.kernels.codecs.plain import Codec, Plain
from dualopt.kernels.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT8,
    UINT64,
    DType,
    compute_dtype,
)
from dualopt.kernels.ir.nodes import Kernel, Level, Store
from dualopt.kernels.ir.reductions import Squares
from dualopt.kernels.ir.trace import (
    FIRST,
    TraceError,
    Value,
    index,
    size,
    store,
    typed,
    where,
    word,
)
from dualopt.kernels.pipeline import Pipeline, stage
from dualopt.nn.clip import GradientClip
from dualopt.optimizer import gate, percentile
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.fields import Field
from dualopt.optimizer.gate import SQUARES, cell
from dualopt.optimizer.rules import Fields, Updated
from dualopt.options import Choice, Number
from dualopt.regularizer import Regularizer


@dataclass(frozen=True)
class Definition:
    """An optimizer's rule with its declarations."""

    name: str
    rule: Callable[[Value, Value, Fields, Fields], Updated]
    hyperparameters: Mapping[str, Number | Choice]
    accumulators: Mapping[str, Accumulator]
    window: int = 1
    """How many calls' gradients are averaged for one update."""
    seed: int = 0
    """The seed of the rounding noise."""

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
    scaled: bool
    eight_bit: bool
    stochastic: bool
    percentile: int
    maximize: bool

    @property
    def needs_norm(self) -> bool:
        """Whether the gradient is measured before the update."""
        by_norm = self.clip is not None and self.clip.norm_over is not None
        return self.scaled or by_norm or self.percentile < 100


class Traced(NamedTuple):
    """The kernels for parameters of one signature, and the state that they use."""

    before_gate: list[Pipeline]
    """The accumulation and the measuring of gradients, where there are any."""
    ranking: Kernel | None
    """The upkeep of the window of percentile clipping."""
    update: Pipeline
    fields: dict[str, Field]


def state_slot(field: str) -> str:
    """Return the name of the slot of one array of state."""
    return f"state {field}"


class _Step:
    """The tracing of one signature's step."""

    def __init__(self, definition: Definition, signature: Signature) -> None:
        self.definition, self.signature = definition, signature
        self.choices = dict(signature.choices)
        self.fields = {"step": Field(INT64, per="tensor")}
        self.count = cell(state_slot("step"), INT64)
        given = Plain("gradient", signature.dtype)
        self.given = word(given.slot) != 0
        self.unscaled = given.read() * gate.UNSCALE if signature.scaled else given.read()
        self.gradient, self.present = self.unscaled, self.given
        if definition.window > 1:
            self.fields["accumulated"] = Field(compute_dtype(signature.dtype))
            self.fields["seen"] = Field(BOOL, per="tensor")
            self.sum = Plain(state_slot("accumulated"), self.fields["accumulated"].dtype)
            self.gradient = self.sum.read() / definition.window
            self.present = cell(state_slot("seen"), BOOL)
        gated = signature.scaled or definition.window > 1
        self.updating = self.present & gate.UPDATES if gated else self.present

    def number(self, name: str) -> Value:
        """Return a group's number times the parameter's own multiplier of it."""
        at = self.definition.numbers.index(name)
        value = cell("group", at=at) * cell("multipliers", at=at)
        return cell("rate") * value if name == "lr" else value

    def hyper(self, name: str) -> Any:
        if name == "step":
            return self.count + 1
        return self.choices[name] if name in self.choices else self.number(name)

    def noise(self, stream: str) -> Value:
        """Return random bits that depend on the seed, parameter, step, stream and element."""
        self.fields["noise"] = Field(INT64, "noise", per="tensor")
        key = derive(cell(state_slot("noise"), INT64).view(UINT64), self.count.view(UINT64))
        key = derive(key, typed(zlib.crc32(stream.encode()), UINT64))
        return rounding_bits(key, word(FIRST), index())

    def parameter(self) -> Codec:
        plain = Plain("parameter", self.signature.dtype)
        if self.signature.stochastic:
            return StochasticBfloat16(plain, self.noise("parameter"))
        if not self.signature.master:
            return plain
        self.fields["master"] = Field(FLOAT32)
        return Mastered(plain, state_slot("master"))

    def accumulator(self, name: str) -> Codec:
        declared, dtype = self.definition.accumulators[name], compute_dtype(self.signature.dtype)
        if declared.scalar:
            self.fields[name] = Field(FLOAT64, declared.initial, per="tensor")
            return _PerTensor(name, self.updating)
        leading = () if declared.history is None else (self.choices[declared.history],)
        layer = self.count % leading[0] if leading else 0
        exact = self.choices[declared.exact] if isinstance(declared.exact, str) else declared.exact
        signed = None if exact else not declared.nonnegative
        field = Field(dtype, declared.initial, "element", leading, signed, declared.sum_of)
        self.fields[name] = field
        if signed is None or not self.signature.eight_bit:
            return Plain(state_slot(name), dtype, layer * size() if leading else 0)
        self.fields[name] = field._replace(dtype=UINT8)
        self.fields[name + RANGE] = field._replace(dtype=INT32, per="block")
        return EightBit(
            state_slot(name), dtype, signed, dither(self.noise(state_slot(name))), layer
        )

    def as_stored(self, name: str, value: Value) -> Value:
        codec = self.accumulator(name)
        return codec.rounded(value) if isinstance(codec, EightBit) else value

    def clipped(self, x: Value) -> Value:
        clip = self.signature.clip
        if clip is None:
            return x
        norm = cell("global norm") if clip.norm_over == "all" else SQUARES.root()
        return clip.clipped(x, self.number("clip low"), self.number("clip high"), norm)

    def norm_after_scaling(self) -> Value:
        """Return the norm that percentile clipping sees: after a norm clip, before a value clip."""
        by_norm = self.signature.clip is not None and self.signature.clip.norm_over is not None
        return self.clipped(SQUARES.root()) if by_norm else SQUARES.root()

    def prepared_gradient(self, p: Value) -> Value:
        """Return the gradient as the rule sees it: clipped, then with the decay added."""
        g, decay = self.gradient, self.signature.decay
        if self.signature.percentile < 100:
            g = g * percentile.factor(self.norm_after_scaling())
        g = -self.clipped(g) if self.signature.maximize else self.clipped(g)
        if decay is not None:
            g = g + (self.number("decay") + self.number("own decay")) * decay.slope(p)
        return g

    def ranking(self) -> Kernel:
        window = Field(FLOAT64, per="tensor", leading=(percentile.WINDOW,))
        self.fields |= {"norms": window, "norm_ranks": window}
        slots, percent = (state_slot("norms"), state_slot("norm_ranks")), self.signature.percentile
        return percentile.ranking(
            self.norm_after_scaling(), percent, self.count, slots, self.updating
        )

    def accumulate(self) -> Pipeline:
        # A dropped window starts its sum again, so that each call's overflow shows by itself.
        continues = self.present & ~gate.DROPPED
        total = where(continues, self.sum.read() + self.unscaled, self.unscaled)
        stores = [store(self.present, continues | self.given), *self.sum.write(total)]
        return stage("accumulate", stores, self.given)

    def measure(self) -> Pipeline:
        wanted, window = self.present, self.definition.window
        if window > 1 and not self.signature.scaled:
            wanted = wanted & gate.closes(window)
        squares = zip(SQUARES, Squares.of(self.gradient), strict=True)
        return stage(
            "measure", [store(at, where(wanted, value, 0)) for at, value in squares], wanted
        )

    def update(self) -> Pipeline:
        definition, parameter = self.definition, self.parameter()
        p = parameter.read()
        names = list(definition.accumulators)
        state = Fields(
            "accumulators",
            names,
            lambda name: self.accumulator(name).read(),
            as_stored=self.as_stored,
        )
        hyper = Fields("hyperparameters", ["lr", "step", *definition.hyperparameters], self.hyper)
        new_p, changed = self.checked(definition.rule(p, self.prepared_gradient(p), state, hyper))
        stores = [store(self.count, self.count + self.updating), *parameter.write(new_p)]
        for name, value in changed.items():
            stores.extend(self.accumulator(name).write(value))
        if definition.window > 1:
            stores.append(store(self.present, self.present & ~gate.CLOSED))
        return stage("update", stores, self.updating)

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
        returned = {f"accumulator {key!r}": value for key, value in result[1].items()}
        for what, value in {"parameter": result[0], **returned}.items():
            if not isinstance(value, Value | Real):
                raise TraceError(
                    f"{name}.rule returned {value!r} for the {what}, "
                    "which takes a traced value or a number"
                )
        return result


@dataclass(frozen=True)
class _PerTensor:
    """The codec of a scalar accumulator."""

    name: str
    updating: Value

    def read(self) -> Value:
        return cell(state_slot(self.name))

    def write(self, value: Value | float) -> list[Store]:
        new = typed(value, FLOAT64)
        if new.node.level is not Level.TENSOR:
            raise TraceError(
                f"the accumulator {self.name!r} is one number for a tensor, but the rule gave it "
                "one for each element. Reduce them with total, mean or norm."
            )
        return [store(self.read(), where(self.updating, new, self.read()))]


def trace(definition: Definition, signature: Signature) -> Traced:
    """Run a rule once on traced values, and return the kernels of its step."""
    step = _Step(definition, signature)
    before = [step.accumulate()] if definition.window > 1 else []
    before += [step.measure()] if signature.needs_norm else []
    return Traced(
        before, step.ranking() if signature.percentile < 100 else None, step.update(), step.fields
    )
