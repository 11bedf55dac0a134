"""The pass that joins ops into one generated kernel: elementwise ones, a line op, column sums."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dualopt.eager.lines import LineForm
from dualopt.eager.op import Op
from dualopt.eager.ops.creation import CAST
from dualopt.eager.ops.layout import SUM_TO
from dualopt.eager.shapes import Shape, Spec
from dualopt.eager.tensor import Tensor
from dualopt.graph.instruction import Instruction
from dualopt.graph.passes.routine import Routine
from dualopt.graph.variable import Variable
from dualopt.kernels.calls import Call
from dualopt.kernels.codecs.plain import rounded
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOATS, DType
from dualopt.kernels.ir.trace import Value
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import Formula, values_of

# Beyond these a kernel spills registers, and compiles slowly.
_MOST_OPS, _MOST_INPUTS, _MOST_RESULTS = 32, 12, 8
# What comes before a line op is computed again in each of its sweeps.
_CHEAP = frozenset({"cast", "add", "subtract", "multiply", "divide", "neg", "where", "relu"})


class _Link(NamedTuple):
    op: Op
    formula: Formula
    operands: tuple[int, ...]
    """Positions among the chain's inputs, which the links' results follow."""
    dtypes: tuple[DType | None, ...]
    """For each result; None for the terms of a sum."""


@dataclass(frozen=True)
class Chain:
    """Ops as one formula. Each result is rounded as if it had been stored."""

    inputs: int
    links: tuple[_Link, ...]
    results: tuple[int, ...]

    def __call__(self, *inputs: Value) -> tuple[Value, ...]:
        values = list(inputs)
        for _, formula, operands, dtypes in self.links:
            found = zip(values_of(formula, *(values[at] for at in operands)), dtypes, strict=True)
            values += [value if dtype is None else rounded(value, dtype) for value, dtype in found]
        return tuple(values[at] for at in self.results)

    def __str__(self) -> str:
        names, steps = [f"x{k}" for k in range(self.inputs)], []
        for op, _, operands, dtypes in self.links:
            call = f"{op.name}({', '.join(names[at] for at in operands)})"
            names += [f"t{len(names) - self.inputs + k}" for k in range(len(dtypes))]
            steps.append(f"{', '.join(names[-len(dtypes) :])} = {call}")
        if self.results == (len(names) - 1,) and len(dtypes) == 1:
            return f"{{{'; '.join([*steps[:-1], call])}}}"
        return f"{{{'; '.join([*steps, ', '.join(names[at] for at in self.results)])}}}"


class _Fused(NamedTuple):
    form: LineForm
    specs: tuple[tuple[Shape, DType], ...]

    @property
    def links(self) -> tuple[_Link, ...]:
        assert isinstance(self.form.formula, Chain)
        return self.form.formula.links

    def __str__(self) -> str:
        return str(self.form.formula)

    def __repr__(self) -> str:
        return str(self)


def _infer(*inputs: Spec, chain: _Fused) -> Any:
    return chain.specs


def _bind(device: Device, outs: tuple[Array, ...], *inputs: Array, chain: _Fused) -> Call:
    return chain.form.bind(device, outs, inputs)


FUSED = Op("fused", _infer, bind=_bind, several=True, in_place=True)
_FUSED_SUMS = Op("fused_sums", _infer, bind=_bind, several=True)
"""For a first result that is reduced, and so can take no input's place."""


def _form(step: Instruction) -> LineForm | None:
    """Return a step as a formula, if it has one with its own bits."""
    op = step.op
    if op.lines is not None:
        return op.lines(*(Spec(t._shape, t._dtype) for t in step.inputs), **step.attrs)
    if op.formula is None or len(step.results) != 1:
        return None
    is_exact = op.exact(step.results[0]._dtype, *step.dtypes)
    return LineForm(op.formula, whole_lines=False) if is_exact else None


def _extent(step: Instruction) -> Shape:
    """Return the shape whose elements a step visits."""
    return (step.results if step.op.lines is None else step.inputs)[0]._shape


def _sums(step: Instruction, form: LineForm) -> Sequence[Variable]:
    return step.results[len(step.results) - len(form.summed) :]


class _Group:
    """Steps, latest first, that run as one at the place of the latest."""

    def __init__(self, last: Instruction, form: LineForm, epoch: int, live: set[Variable]) -> None:
        self._members, self._epoch, self._shape = [(last, form)], epoch, _extent(last)
        self._inputs, self._live = set(last.inputs), live

    def take(self, step: Instruction, form: LineForm, epoch: int, live: set[Variable]) -> bool:
        """Add a step that this group is the first to read, if that saves work.

        Args:
            live: Those of its results that others read too.
        """
        inputs = (self._inputs - set(step.results)) | set(step.inputs)
        if (
            (epoch, _extent(step)) != (self._epoch, self._shape)
            or len(self._members) >= _MOST_OPS
            or len(inputs) > _MOST_INPUTS
            or len(self._live | live) > _MOST_RESULTS
            or not self._inputs.isdisjoint(_sums(step, form))
        ):
            return False
        is_cheap = step.op.name in _CHEAP and step.results[0]._dtype in FLOATS
        if not is_cheap and any(other.whole_lines for _, other in self._members):
            return False
        self._members.append((step, form))
        self._inputs, self._live = inputs, self._live | live
        return True

    def joined(self) -> Instruction:
        """Return the one step that does them all."""
        members = self._members[::-1]
        last = members[-1][0]
        absorbed_cast = last.op is SUM_TO and last.results[0]._dtype != last.inputs[0]._dtype
        if len(members) == 1 and not absorbed_cast:
            return last
        inputs = tuple(dict.fromkeys(t for s, _ in members for t in s.inputs if t in self._inputs))
        made = [t for step, _ in members for t in step.results]
        sums = dict.fromkeys(t for member in members for t in _sums(*member))
        line_op, line_form = next((m for m in members if m[1].whole_lines), (None, None))
        stored = [t for t in made if t in self._live and t not in sums]
        if line_op is not None and not stored:  # only a kernel that stores lines walks them whole
            stored = [line_op.results[0]]
        stored.sort(key=lambda t: t._shape != self._shape)
        numbers = line_form.numbers if line_form else ()
        given = len(inputs) + len(numbers)
        position = {t: at for at, t in (*enumerate(inputs), *enumerate(made, given))}
        links = tuple(
            _Link(
                step.op,
                form.formula,
                (*map(position.__getitem__, step.inputs), *range(given - len(form.numbers), given)),
                tuple(None if t in sums else t._dtype for t in step.results),
            )
            for step, form in members
        )
        results, check = (*stored, *sums), None
        if line_op is not None and line_form is not None and line_form.check is not None:
            check = (position[line_op.inputs[line_form.check[0]]], line_form.check[1])
        chain = Chain(given, links, tuple(position[t] for t in results))
        summed = tuple(dtype for _, form in members for dtype in form.summed)
        form = LineForm(chain, numbers, summed, line_op is not None, check)
        return replace(
            line_op or last,
            op=FUSED if stored and stored[0]._shape == self._shape else _FUSED_SUMS,
            inputs=inputs,
            attrs={"chain": _Fused(form, tuple((t._shape, t._dtype) for t in results))},
            results=results,
            dtypes=tuple(t._dtype for t in inputs),
        )


def _with_early_sums(routine: Routine) -> Routine:
    """Move each bias's sum up to the step that makes its terms, and have it do its own cast."""
    steps, epochs = routine.steps, routine.epochs
    reads = Counter((*routine.fetches, *(t for step in steps for t in step.inputs)))
    reader: dict[Tensor, int] = {t: at for at, step in enumerate(steps) for t in step.inputs}
    maker: dict[Tensor, int] = {t: at for at, step in enumerate(steps) for t in step.results}
    slots = [[step] for step in steps]
    for at, step in enumerate(steps):
        if step.op is not SUM_TO or _form(step) is None:
            continue
        moved, cast = step, reader.get(step.results[0], at)
        is_cast = steps[cast].op is CAST and steps[cast].results[0]._dtype in FLOATS
        if is_cast and reads[step.results[0]] == 1 and epochs[cast] == epochs[at]:
            moved, slots[cast] = replace(step, results=steps[cast].results), []
        source = maker.get(step.inputs[0], at)
        can_fuse = epochs[source] == epochs[at] and slots[source][:1] == [steps[source]]
        del slots[at][0]
        slots[source if can_fuse and _form(steps[source]) else at].append(moved)
    return replace(routine, steps=[step for slot in slots for step in slot])


def fuse_chains(routine: Routine) -> Routine:
    """Join each step that has a formula to the kernel that is the first to read its results."""
    routine = _with_early_sums(routine)
    # For each tensor, the places and the groups of the steps that read it.
    readers = defaultdict[Tensor, dict[int, _Group | None]](dict)
    readers.update({fetch: {len(routine.steps): None} for fetch in routine.fetches})
    kept: list[Instruction | _Group] = []
    for at, step in reversed(list(enumerate(routine.steps))):
        place, group, epoch = at, None, routine.epochs[at]
        if routine.is_view(step) or (form := _form(step)) is None:
            kept.append(step)
        else:
            later = {p: reader for t in step.results for p, reader in readers[t].items()}
            group = later.get(place := min(later, default=at))
            shared = {t for t in step.results if readers[t].keys() - {place}}
            if group is None or not group.take(step, form, epoch, shared):
                live = {t for t in step.results if readers[t]} or set(step.results)
                kept.append(group := _Group(step, form, epoch, live))
                place = at
        for tensor in step.inputs:
            readers[tensor][place] = group
    steps = [item.joined() if isinstance(item, _Group) else item for item in reversed(kept)]
    return replace(routine, steps=steps)
