"""Loops, on flat lists of tensors: run at once, or recorded as a condition and a body."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from dualopt.eager.dispatch import Mode, mode
from dualopt.eager.hooks import hooks_of, through_hooks
from dualopt.eager.op import Op
from dualopt.eager.ops.creation import clone
from dualopt.eager.ops.operands import as_tensor
from dualopt.eager.regions import Inside, Region, Shares, enclose, has_gradient
from dualopt.eager.shapes import Spec
from dualopt.eager.sparse import Held, added, held
from dualopt.eager.tensor import Tensor, tick
from dualopt.graph.absent import no_gradient
from dualopt.graph.control.forms import check_predicate, is_true, joined, spec_of
from dualopt.graph.control.gradients import Passage
from dualopt.graph.control.recorded import Recorded, retained_error
from dualopt.graph.instruction import Block
from dualopt.graph.recorder import Recorder
from dualopt.graph.variable import Variable

Condition = Callable[[Sequence[Tensor]], Tensor | bool]
Body = Callable[[Sequence[Tensor]], Sequence[Tensor]]

WHILE_LOOP = Op("while_loop")
"""Its inputs are the first values of the arguments that its condition and its body share."""
WHILE_LOOP_GRAD = Op("while_loop_grad", trains=True)
"""Its inputs are a loop's tape and the first arguments of a block that runs once an iteration."""


def loop(condition: Condition, body: Body, initial: Sequence[Tensor]) -> list[Tensor]:
    """Replace copies of `initial` by the body's results while the condition holds."""
    values = list(map(clone, initial))
    if isinstance(current := mode.get(), Recorder):
        return _record(current, condition, body, values)
    began = tick()
    while is_true(condition(values)):
        since = tick()
        results = body(values)
        carried_specs(values, results)
        pairs = zip(values, results, strict=True)
        copies = [new.detach() if new is old else clone(new) for old, new in pairs]
        values = enclose(results, since, copies)
    return enclose(values, began, [value.detach() for value in values])


def carried_specs(before: Sequence[Tensor], after: Sequence[Tensor]) -> list[Spec]:
    """Return the forms that loop variables have both before and after an iteration."""
    pairs = enumerate(zip(before, after, strict=True))
    return [joined(pair, f"loop variable {at} and its next value") for at, pair in pairs]


def result_specs(initial: Sequence[Tensor], blocks: Sequence[Block]) -> list[Spec]:
    """Return the forms of the results of a `while_loop`, whose blocks must fit every iteration."""
    condition, body = blocks
    specs = list(map(spec_of, body.arguments))
    fitting = (carried_specs(body.arguments, values) == specs for values in (initial, body.results))
    if len(condition.results) != 1 or not all(fitting):
        raise ValueError("while_loop has one predicate, and arguments that fit all their values")
    return specs


@dataclass(frozen=True)
class _Carried:
    """What a recording of the body assumes of every iteration."""

    specs: list[Spec]
    differentiable: set[int]
    gradients: Passage
    """For the tensors whose `.grad` an iteration changes. Those follow the loop variables."""

    def covers(self, other: "_Carried") -> bool:
        """Return whether another, which has all of this one's gradients, assumes no less."""
        same_values = (self.specs, self.differentiable) == (other.specs, other.differentiable)
        own, others = self.gradients.is_sparse, other.gradients.is_sparse
        return same_values and list(own.values()) == list(others.values())

    def only(self, leaves: set[Tensor]) -> "_Carried":
        """Return these assumptions without the gradients of any other leaves."""
        kinds = {leaf: kind for leaf, kind in self.gradients.is_sparse.items() if leaf in leaves}
        return replace(self, gradients=Passage(kinds))


class _Iteration(NamedTuple):
    condition: Block
    body: Block
    inside: Inside
    found: _Carried
    """What the next iteration begins with."""
    changes: dict[Tensor, Held]
    """What it leaves in each `.grad` that it changes."""


class _EarlierIterations(Region):
    """Stands for what a loop variable came from, which a walk within the body cannot see.

    Args:
        past: Stands for all that is older than the iteration, on which the variable may depend.
    """

    def __init__(self, past: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._past = list(past)

    def shares(self, seeds: Mapping[int, Tensor], current: Mode) -> Shares:
        raise RuntimeError(
            "a gradient taken inside a recorded loop's body reached a loop variable, and cannot "
            "go on to earlier iterations. detach() it, or take the gradient after the loop."
        )

    def sources(self) -> list[Tensor]:
        return self._past


def _record_iteration(
    recorder: Recorder, condition: Condition, body: Body, carried: _Carried
) -> _Iteration:
    count, passage = len(carried.specs), carried.gradients
    arguments = recorder.arguments([*carried.specs, *passage.specs])
    values = arguments[:count]
    _EarlierIterations().adopt(0, past := values[0].detach())
    earlier = _EarlierIterations([past])
    for at in carried.differentiable:
        earlier.adopt(at, values[at])
    given = partial(passage.unpacked, arguments[count:])
    with recorder.block(arguments, gradients=given) as test:
        test.results = [as_tensor(predicate := condition(values))]
    check_predicate(predicate)
    if test.gradients or any(map(hooks_of, values)):
        raise RuntimeError(
            "a loop's condition must not change gradients or register hooks. Do that in its body."
        )
    with recorder.block(arguments, gradients=given) as iteration:
        since = tick()
        results = body(values)
        left = recorder.held_gradients(passage.is_sparse)
        iteration.results = [*results, *passage.packed(left)]
    if test.state or iteration.state:
        raise RuntimeError(
            "a recorded loop's body must end each step that it begins, and no other. Call a "
            "scaler's unscale_() and step() in the same iteration, and under step_in_backward(), "
            "backward() and step()."
        )
    inside, left = Inside.of(results, since), left | iteration.gradients
    found = _Carried(
        carried_specs(values, results),
        carried.differentiable | set(inside.results),
        Passage.of([recorder.held_gradients(left), left]),
    )
    if predicate is True and carried.covers(found):
        raise RuntimeError(
            "this loop would never end: its condition is Python's True, and depends on no tensor. "
            "Keep what it tests in loop_vars, or write a Python loop, which a program unrolls."
        )
    return _Iteration(test.block, iteration.block, inside, found, iteration.gradients)


def _settled(
    record: Callable[[_Carried], _Iteration], carried: _Carried
) -> tuple[_Carried, _Iteration]:
    """Record the body, and again with wider assumptions until an iteration ends as it began."""
    iteration = record(carried)
    while not carried.covers(iteration.found):
        before, carried = carried, iteration.found
        iteration = record(carried)
        # If the body has not met the new leaves again, it makes others in each iteration.
        if before.covers(carried.only({*before.gradients.is_sparse, *iteration.changes})):
            break
    return carried, iteration


def _record(
    recorder: Recorder, condition: Condition, body: Body, initial: list[Tensor]
) -> list[Tensor]:
    wanted = {at for at, value in enumerate(initial) if has_gradient(value)}
    assumed, began = _Carried(list(map(spec_of, initial)), wanted, Passage({})), tick()
    carried, iteration = _settled(partial(_record_iteration, recorder, condition, body), assumed)
    passage, blocks = carried.gradients, [iteration.condition, iteration.body]
    before = recorder.held_gradients(passage.is_sparse)
    inputs = [*initial, *passage.packed(before)]
    specs, taped = [*carried.specs, *passage.specs], bool(carried.differentiable)
    results = recorder.control(WHILE_LOOP, inputs, blocks, specs, taped=taped)
    recorder.check_loop(began)
    left = passage.unpacked(results[len(initial) :])
    recorder.put_gradients(left, [before], since=began)  # the first iteration has a copy already
    recorder.put_gradients(left, [iteration.changes], since=tick())
    if taped:
        ends = {at: _Ends(initial[at], results[at].detach()) for at in carried.differentiable}
        region = _Iterations(results[-1], iteration, ends)
        for at in ends:
            region.adopt(at, results[at])
    return list(results[: len(initial)])


class _Ends(NamedTuple):
    """A loop variable's values before the first iteration and after the last."""

    first: Tensor
    last: Tensor


def _whole(variable: Tensor, gradient: Tensor | None) -> Tensor:
    """Return the gradient that a loop variable passes to the iteration before."""
    if gradient is None:
        return no_gradient(variable)
    if variable._origin is not None and variable._origin.retains is not None:
        raise retained_error()
    return through_hooks(list(hooks_of(variable).values()), gradient)


class _Iterations(Recorded):
    def __init__(self, tape: Variable, iteration: _Iteration, ends: dict[int, _Ends]) -> None:
        super().__init__([iteration.inside])
        self._tape, self._body, self._ends = tape, iteration.body, ends

    def sources(self) -> list[Tensor]:
        arguments = set(self._body.arguments)
        outside = (tensor for tensor in super().sources() if tensor not in arguments)
        return [*outside, *(x.first for x in self._ends.values() if not x.first.stop_gradient)]

    def shares(self, seeds: Mapping[int, Tensor], current: Mode) -> Shares:
        """Carry the loop variables' gradients back, and a running sum for each outside tensor."""
        recorder, ends = self.recorder(current), self._ends
        variables = [self._body.arguments[at] for at in ends]
        carried = recorder.arguments(list(map(spec_of, variables)))
        with recorder.block(carried, forward=self._body) as draft:
            given = dict(zip(ends, carried, strict=True))
            found = self.gradients(self.insides[0], given, self._body)
            earlier = [_whole(x, found.pop(x, None)) for x in variables]
            passage = Passage.of([{tensor: held(share) for tensor, share in found.items()}])
            draft.arguments += (running := recorder.arguments(passage.specs))
            sums = {
                x: held(added(total, found[x])) for x, total in passage.unpacked(running).items()
            }
            draft.results = [*earlier, *passage.packed(sums)]
        last = [seeds[at] if at in seeds else no_gradient(x.last) for at, x in ends.items()]
        inputs = [self._tape, *last, *passage.packed({})]
        specs = list(map(spec_of, draft.block.arguments))
        results = recorder.control(WHILE_LOOP_GRAD, inputs, [draft.block], specs)
        first = zip((x.first for x in ends.values()), results, strict=False)
        shares = [*first, *passage.unpacked(results[len(ends) :]).items()]
        return [(tensor, share) for tensor, share in shares if not tensor.stop_gradient]
