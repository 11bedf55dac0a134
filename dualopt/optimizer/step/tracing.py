"""Tracing a step: a rule, with the clip, decay and storage around it, becomes kernels.

This is the only place that says what a step computes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

from dualopt.kernels.codecs.plain import PerTensor, Plain
from dualopt.kernels.dtypes import BOOL, FLOAT64, INT64, compute_dtype
from dualopt.kernels.ir.access import store, word
from dualopt.kernels.ir.nodes import Kernel, Level, Node, Store
from dualopt.kernels.ir.reductions import Squares
from dualopt.kernels.ir.shaped import extent_of, fits
from dualopt.kernels.ir.trace import Operand, TraceError, Value, typed, where
from dualopt.kernels.pipeline import Pipeline
from dualopt.kernels.settings import Scope
from dualopt.kernels.staging import stage
from dualopt.optimizer.definition import Builtin, Definition
from dualopt.optimizer.language.context import Context, Form, NeedsForm, Probe, tracing
from dualopt.optimizer.language.sums import over_parameters
from dualopt.optimizer.rules import Fields, Updated
from dualopt.optimizer.state import layout
from dualopt.optimizer.state.layout import Initial, Layout
from dualopt.optimizer.step import gate, overall, percentile, slots
from dualopt.optimizer.step.cautious import cautiously, is_decay, without
from dualopt.optimizer.step.gate import SQUARES
from dualopt.optimizer.step.overall import Sharing
from dualopt.optimizer.step.signature import Signature
from dualopt.optimizer.step.slots import cell
from dualopt.optimizer.step.storage import Storage

START = "start"
"""The name of a pass that only a parameter's first step makes."""


class Outcome(NamedTuple):
    """What one run of a rule gave, before it is cut into kernels."""

    stores: tuple[Store, ...]
    changed: Mapping[str, Value]
    context: Context
    gradient: Node
    decay: Node
    """The coefficient of the decay that is added to the gradient."""
    moves: tuple[tuple[Node, Node], ...]
    """The old and the new value of the parameter's element, and of each accumulator's."""


class Traced(NamedTuple):
    """The kernels for parameters of one signature, and the state that they use."""

    before_gate: list[Pipeline]
    """The accumulation, the measuring of gradients and the start, where there are any."""
    ranking: Kernel | None
    """The upkeep of the last norms, for percentile clipping."""
    terms: list[Pipeline]
    """What gives a parameter's terms for each round of overall sums."""
    update: Pipeline
    layout: Layout
    sharing: Sharing
    reports: tuple[str, ...]
    outcome: Outcome

    @property
    def uses_axes(self) -> bool:
        """Whether a pass over the elements goes by rows of the last axis."""
        passes = (step for own in (*self.terms, self.update) for step in own.passes)
        return any(step.words and step.size is None for step in passes)


class _Step:
    """The tracing of one signature's step."""

    def __init__(self, definition: Definition, signature: Signature) -> None:
        self.definition, self.signature = signature.rule or definition, signature
        self.choices, self.calls = dict(signature.choices), definition.accumulate_steps
        self.dtype = compute_dtype(signature.dtype)
        self.storage = Storage(self.definition, signature)
        self.changed: Mapping[str, Value] = {}
        self.moves: list[tuple[Node, Node]] = []
        self.split = signature.form is not None and signature.form.split
        self.count = self.storage.count
        given = Plain(slots.GRADIENT, signature.gradient_dtype)
        self.given = (word(given.slot) != 0) & gate.SOUND
        self.unscaled = given.read().astype(self.dtype)
        if signature.scaled:
            self.unscaled = self.unscaled * gate.UNSCALE
        if signature.scaled_outside:
            self.given = self.given & (cell(slots.OUTSIDE_OVERFLOW) == 0)
            self.unscaled = self.unscaled * (1 / cell(slots.OUTSIDE_SCALE).astype(FLOAT64))
        self.gradient, self.present = self.unscaled, self.given
        if self.calls > 1:
            self.sum = self.storage.keep(layout.ACCUMULATED, Plain("", self.dtype))
            self.gradient = self.sum.read() / self.calls
            self.present = self.storage.keep(layout.SEEN, PerTensor("", BOOL)).read()
        gated = signature.scaled or self.calls > 1
        self.updating = self.present & gate.UPDATES & gate.SOUND if gated else self.present
        self.context = Context(
            signature.form, self.dtype, self.count + 1, self.updating, self.calls > 1
        )

    def number(self, name: str | Builtin) -> Value:
        """Return a group's number times the parameter's own multiplier of it."""
        at = self.definition.numbers.index(name)
        value = cell(slots.GROUP, at) * cell(slots.MULTIPLIERS, at)
        return cell(slots.RATE) * value if name == "lr" else value

    def hyper(self, name: str) -> Any:
        if name == "step":
            return self.context.step
        return self.choices[name] if name in self.choices else self.number(name)

    def write(self, name: str, changed: Mapping[str, Value]) -> list[Store]:
        codec, value = self.storage.accumulator(name), changed[name]
        if not self.definition.accumulators[name].scalar:
            self.check_shape(f"the accumulator {name!r}", value, codec.read())
            self.moves.append((self.storage.read(name).node, typed(value, self.dtype).node))
            return self.storage.write(name, changed)
        new = typed(value, FLOAT64)
        if new.node.level is not Level.TENSOR:
            raise TraceError(
                f"the accumulator {name!r} is one number for a tensor, but the rule gave it "
                "one for each element. Reduce them with total, mean or norm."
            )
        return codec.write(where(self.updating, new, codec.read()))  # no guard skips this store

    def check_shape(self, what: str, value: Operand, old: Value) -> None:
        whole = self.context.shape
        if whole is not None and not fits(extent_of(value, whole), extent_of(old, whole), whole):
            wanted, given = (list(extent_of(x, whole) or whole) for x in (old, value))
            raise TraceError(f"{what} has the shape {wanted}, but the rule gave it {given}")

    def clipped(self, x: Value) -> Value:
        clip = self.signature.clip
        if clip is None:
            return x
        norm = cell(slots.GLOBAL_NORM) if clip.norm_over == "all" else SQUARES.root()
        return clip.clipped(x, self.number(Builtin.CLIP_LOW), self.number(Builtin.CLIP_HIGH), norm)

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
        return g if decay is None else g + self.decay() * decay.slope(p)

    def decay(self) -> Value:
        return self.number(Builtin.DECAY) + self.number(Builtin.OWN_DECAY)

    def ranking(self) -> Kernel:
        kept = PerTensor("", FLOAT64, (percentile.KEPT,))
        names = (
            self.storage.keep(layout.NORMS, kept).name,
            self.storage.keep(layout.NORM_RANKS, kept).name,
        )
        percent = self.signature.percentile
        return percentile.ranking(
            self.norm_after_scaling(), percent, self.count, names, self.updating
        )

    def accumulate(self) -> Pipeline:
        # A dropped accumulation starts its sum again, so that each call's overflow shows alone.
        continues = self.present & ~(gate.DROPPED & gate.SOUND)
        total = where(continues, self.sum.read() + self.unscaled, self.unscaled)
        stores = [store(self.present, continues | self.given), *self.sum.write(total)]
        return stage("accumulate", stores, self.given)

    def measure(self) -> Pipeline:
        wanted = self.present
        if self.calls > 1 and not self.signature.scaled:
            wanted = wanted & gate.closes(self.calls)
        squares = zip(SQUARES, Squares.of(self.gradient), strict=True)
        return stage(
            "measure", [store(at, where(wanted, value, 0)) for at, value in squares], wanted
        )

    def start(self) -> list[Pipeline]:
        """Return what copies the weights until the first update, as they may change till then."""
        kept = self.storage.quantities.items()
        names = [n for n, own in kept if own.initial is Initial.PARAMETER and not own.optional]
        p = self.storage.parameter().read()
        stores = [s for name in names for s in self.storage.accumulator(name).write(p)]
        return [stage(START, stores, self.count == 0)] if stores else []

    def fields(self) -> tuple[Fields, Fields]:
        """Return a rule's `state` and `hyper`."""
        state = Fields(
            "accumulators",
            list(self.definition.accumulators),
            self.storage.read,
            as_stored=self.storage.as_stored,
        )
        names = ["lr", "step", *self.definition.hyperparameters]
        return state, Fields("hyperparameters", names, self.hyper)

    def cautious(self, p: Value, g: Value, new: Value) -> Value:
        forms = {"update": self.signature.cautious, "decay": self.signature.cautious_decay}
        if not any(forms.values()):
            return new
        names = [n for n in self.definition.numbers if isinstance(n, str) and is_decay(n)]
        decays = [*map(self.number, names), *map(self.number, (Builtin.DECAY, Builtin.OWN_DECAY))]
        return cautiously(p, without(decays, g), new, without(decays, new), **forms)

    def average(self, new: Value) -> list[Store]:
        codec = self.storage.copy_of_weights(layout.AVERAGE)
        old, weight = codec.read(), 1 - self.number(Builtin.EMA_DECAY)
        return codec.write(where(self.count == 0, new, old + weight * (new - old)))

    def update(self) -> tuple[list[Store], list[Store]]:
        """Return the stores for each parameter, and those for all the rule's parameters."""
        parameter, declared = self.storage.parameter(), self.definition.accumulators
        p = parameter.read()
        g = self.prepared_gradient(p)
        returned, changed = self.checked(self.call_rule(p, g))
        self.changed = changed
        self.check_shape("the parameter", returned, p)
        new_p = self.cautious(p, g, typed(returned, self.dtype))
        self.moves.append((p.node, new_p.node))
        stores = [*self.counting(), *parameter.write(new_p)]
        self.storage.check_pairs(changed)
        for name in changed:
            stores += [] if declared[name].per == "optimizer" else self.write(name, changed)
        if self.signature.averaged:
            stores += self.average(new_p)
        return stores, self.shared_stores(changed)

    def counting(self) -> list[Store]:
        stores = [store(self.count, self.count + self.updating)]
        if self.calls > 1:
            stores.append(store(self.present, self.present & ~(gate.CLOSED & gate.SOUND)))
        return stores

    def evaluation(self) -> list[Store] | None:
        """Return the stores of the weights to evaluate with, if there are any."""
        p = self.storage.parameter().read()
        if self.signature.averaged:
            weights: Value | None = self.storage.copy_of_weights(layout.AVERAGE).read()
        else:
            weights = self.definition.methods.evaluation_weights(p, *self.fields())
        if weights is None:
            return None
        self.check_shape("the parameter", weights, p)
        return Plain(slots.PARAMETER, self.signature.dtype).write(weights)

    def shared_stores(self, changed: Mapping[str, Value]) -> list[Store]:
        declared = self.definition.accumulators
        if not (names := self.definition.shared):
            return []
        for name in names:
            self.storage.keep(name, PerTensor("", FLOAT64), initial=declared[name].initial)
        self.storage.keep(layout.SHARED_STEP, PerTensor("", INT64))
        updates, count = over_parameters(1) > 0, cell(overall.newest_slot(layout.SHARED_STEP))
        stores = [store(count, count + updates)]
        for name in filter(changed.__contains__, names):
            old, new = cell(overall.newest_slot(name)), typed(changed[name], FLOAT64)
            overall.check_shared(name, new)
            stores.append(store(old, where(updates, new, old)))
        return stores

    def staged(self, name: str, stores: Sequence[Store], reports: Sequence[Store] = ()) -> Pipeline:
        by_rows, shape = self.signature.by_rows, self.context.shape
        return stage(
            name,
            stores,
            self.updating,
            by_rows=by_rows,
            shape=shape,
            split=self.split,
            reports=reports,
        )

    def terms(self, sums: overall.Sums) -> list[Pipeline]:
        return [self.staged(f"overall{at}", sums.terms(at)) for at in range(len(sums.rounds))]

    def reports(self) -> list[Store]:
        places = (cell(slots.report_slot(k)) for k in range(len(self.context.reports)))
        pairs = zip(places, self.context.reports.values(), strict=True)
        return [store(old, where(self.updating, new, old)) for old, new in pairs]

    def outcome(self, stores: Sequence[Store]) -> Outcome:
        inputs = self.gradient.node, self.decay().node, tuple(self.moves)
        return Outcome((*stores, *self.reports()), self.changed, self.context, *inputs)

    def call_rule(self, p: Value, g: Value) -> Any:
        """Call the rule, and explain an attribute that it looked for in the wrong place."""
        definition = self.definition
        try:
            return definition.methods.rule(p, g, *self.fields())
        except AttributeError as error:
            if isinstance(error.obj, Value):
                error.add_note(
                    "In a rule, p, g and the state are traced values, which have no tensor "
                    "methods. Use arithmetic, abs() and the functions of dualopt.optimizer.rules, "
                    "such as sqrt(g), mean(g) and shape()."
                )
            elif error.name in (*definition.hyperparameters, "lr"):
                error.add_note(f"A rule reads this hyperparameter as hyper.{error.name}.")
            elif error.name in definition.accumulators:
                error.add_note(f"A rule reads this accumulator as state.{error.name}.")
            raise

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


def trace(definition: Definition, signature: Signature) -> Traced:
    """Run a rule once on traced values, and return the kernels of its step."""
    step = _Step(definition, signature)
    before = [step.accumulate()] if definition.accumulate_steps > 1 else []
    before += [step.measure()] if signature.needs_norm else []
    ranking = step.ranking() if signature.percentile < 100 else None
    with Scope((tracing, step.context)):
        own, shared = step.update()
    before += step.start()
    sums = overall.Sums(step.context.overalls)
    terms = step.terms(sums)
    update = step.staged("update", sums.known_in(own), reports=sums.known_in(step.reports()))
    names = (*step.definition.shared, layout.SHARED_STEP) if shared else ()
    sharing = Sharing(sums.rounds, sums.known_in(shared), names)
    kept = Layout(step.storage.quantities)
    outcome = step.outcome([*own, *shared])
    return Traced(before, ranking, terms, update, kept, sharing, (*step.context.reports,), outcome)


def outcome_of(definition: Definition, signature: Signature, form: Form, probe: Probe) -> Outcome:
    """Run a rule again, for the interpreter."""
    step = _Step(definition, signature)
    step.context.form, step.context.probe = form, probe
    with Scope((tracing, step.context)):
        own, shared = step.update()
    return step.outcome([*own, *shared])


def trace_evaluation(definition: Definition, signature: Signature, kept: Layout) -> Traced | None:
    """Return kernels like a step's that only write the weights to evaluate with, if any."""
    step = _Step(definition, signature)
    step.updating = step.count > 0
    step.context = replace(step.context, step=step.count, updating=step.updating, accumulates=False)
    try:
        with Scope((tracing, step.context)):
            stores = step.evaluation()
    except NeedsForm:
        raise TraceError("evaluation_weights can ask for the shape only if the rule does") from None
    if stores is None:
        return None
    if unknown := [name for name in step.storage.quantities if name not in kept.quantities]:
        raise TraceError(f"evaluation_weights reads {unknown[0]!r}, which the rule never touches")
    sums = overall.Sums(step.context.overalls)
    terms = step.terms(sums)
    update = step.staged("evaluation", sums.known_in(stores))
    sharing = Sharing(sums.rounds, (), tuple(step.definition.shared))
    return Traced([], None, terms, update, kept, sharing, (), step.outcome(stores))


def trace_elsewhere(definition: Definition, signature: Signature, owners: Traced) -> Traced:
    """Return the step of another rank's parameter. Only its count and shared state are kept."""
    step, shared = _Step(definition, signature), owners.sharing.accumulators
    return owners._replace(
        before_gate=[step.accumulate()] if definition.accumulate_steps > 1 else [],
        ranking=None,
        terms=[Pipeline((), {})] * len(owners.terms),
        update=stage("count", step.counting()),
        layout=Layout(
            step.storage.quantities | {name: owners.layout.quantities[name] for name in shared}
        ),
    )
