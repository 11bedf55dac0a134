"""`recompute`: a function's activations are dropped, and computed again for the backward pass.

The function runs once, and builds its usual graph. Then each origin in that graph lets go of the
values that a list of the function's ops can make again. So the reverse walk visits the same origins
in the same order as without it, and no Python code, write or draw happens twice.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dualopt.autograd.keys import from_key, giving_key
from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import mode, results_of, taping
from dualopt.eager.op import Op, like_input
from dualopt.eager.ops.creation import CAST
from dualopt.eager.origins import OneOfSeveral, Origin, changed_error
from dualopt.eager.tensor import Scalar, Tensor, tick
from dualopt.eager.tracking import is_grad_enabled, running_walk, tracked
from dualopt.graph.nests import tensors_in
from dualopt.graph.recorder import Recorder
from dualopt.graph.variable import Variable
from dualopt.kernels.device import Device
from dualopt.kernels.settings import Scope


class _Round:
    """Tells one recomputation from any other."""

    def __repr__(self) -> str:
        return "<backward>"


_AGAIN = Op("recompute", like_input, view=lambda device, shape, x, during: x[...])
"""A view that is like no other, so that a plan does not merge the ops on it with the first ones."""


def _identity(tensor: Tensor) -> int:
    """Return what a tensor has in common with its detached twins, for as long as it lives."""
    return id(tensor._source if isinstance(tensor, Variable) else tensor._data)


class _Ran(NamedTuple):
    op: Op
    inputs: Sequence[Tensor]
    attrs: dict[str, Any]
    results: Sequence[Tensor]
    time: int

    @property
    def reads(self) -> Sequence[Tensor]:
        """The inputs whose values matter."""
        return self.inputs[:1] if self.op.view else self.inputs


class _Tape:
    """Notes the ops of one mode as they run, each in a form in which it can be repeated."""

    def __init__(self) -> None:
        self.mode, self.began = mode.get(), tick()
        self.ran: list[_Ran] = []

    def run(
        self, op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any], on: Device | None
    ) -> tuple[Tensor, ...]:
        if (current := mode.get()) is not self.mode:
            return results_of(current, op, inputs, attrs, on)
        if op.random:
            *results, key = current.run_all(giving_key(op), inputs, attrs, on)
            op, inputs = from_key(op), (*inputs, key)
        else:
            results = list(results_of(current, op, inputs, attrs, on))
        self.ran.append(_Ran(op, inputs, attrs, results, tick()))
        return tuple(results)

    def _is_repeatable(self, step: _Ran, made: dict[int, Any]) -> bool:
        if any(self.mode.last_write(t._memory) > step.time for t in (*step.reads, *step.results)):
            return False
        if not step.inputs:
            return True
        first = step.inputs[0]
        # Such a copy keeps a running statistic from a later pass that moves it.
        is_snapshot = step.op is CAST and first.ndim < 2 and _identity(first) not in made
        return not is_snapshot and _identity(step.results[0]) != _identity(first)

    def repeatable(self, outputs: Sequence[Tensor]) -> dict[int, _Ran]:
        """Return the step that can make each value again. The outputs are held anyway."""
        kept, made = set(map(_identity, outputs)), dict[int, _Ran]()
        for step in self.ran:
            if self._is_repeatable(step, made):
                made.update((v, step) for v in map(_identity, step.results) if v not in kept)
        return made

    def origins(self) -> Iterator[list[Origin]]:
        """Yield the origins that each op has given its results, unless they have been freed."""
        for step in self.ran:
            found = [
                origin
                for origin in (result._origin for result in step.results)
                if origin is not None and type(origin) in (Origin, OneOfSeveral)
                if origin.time > self.began and origin.result is not None and not origin.dropped
            ]
            if found:
                yield found


class _Step(NamedTuple):
    """An op to repeat. A number stands for a value that is made again."""

    op: Op
    operands: tuple[Tensor | int, ...]
    attrs: dict[str, Any]
    on: Device | None
    results: tuple[int, ...]


class _Recipe:
    """The ops that make some origins' values again, from the tensors that are kept."""

    def __init__(self, tape: _Tape, made: dict[int, _Ran], wants: list[list[int | None]]) -> None:
        self.wants, self._time = wants, tick()
        needed = {value for values in wants for value in values}
        kept: dict[int, Tensor] = {}
        read: dict[Tensor, None] = {}

        def operand(x: Tensor) -> Tensor | int:
            if (value := _identity(x)) in made:
                needed.add(value)
                return value
            # An output's origin leads here, so holding the output itself would make a cycle.
            return kept.setdefault(value, x if x.is_leaf else x.detach())

        self._steps: list[_Step] = []
        for step in reversed(tape.ran):
            results = tuple(map(_identity, step.results))
            if any(value in needed and made.get(value) is step for value in results):
                operands = tuple(x if isinstance(x, Scalar) else operand(x) for x in step.inputs)
                on = step.results[0]._device
                self._steps.append(_Step(step.op, operands, step.attrs, on, results))
                read.update((kept[v], None) for v in map(_identity, step.reads) if v in kept)
        self._steps.reverse()
        self.reads = list(read)

    def follow(self) -> dict[object, list[Tensor | None]]:
        """Run or record the ops, and return the values for each item of `wants`."""
        current, during = mode.get(), _Round()
        for tensor in self.reads:
            if current.last_write(tensor._memory) > self._time:
                raise changed_error(tensor, "a recomputed function")
        values: dict[Tensor | int, Tensor] = {}

        def value(x: Tensor | int) -> Tensor:
            if isinstance(x, Tensor) and x not in values:
                values[x] = (
                    x
                    if isinstance(x, Scalar)
                    else current.run(_AGAIN, [x], {"during": during}, None)
                )
            return values[x]

        with tracked(False):
            for op, operands, attrs, on, results in self._steps:
                found = results_of(current, op, list(map(value, operands)), attrs, on)
                values.update(zip(results, found, strict=True))
        return {
            (self, at): [None if v is None else values[v] for v in wanted]
            for at, wanted in enumerate(self.wants)
        }


class _Dropped:
    """What one op's origins have let go of."""

    def __init__(self, recipe: _Recipe, position: int) -> None:
        self._recipe, self._key, self.reads = recipe, (recipe, position), recipe.reads

    def restored(self, held: Sequence[Tensor]) -> Sequence[Tensor]:
        """The walk holds each value only until the last origin that wants it has taken it."""
        walk = running_walk()
        if self._key not in walk.recomputed:
            walk.recomputed.clear()
            began = tick()
            walk.recomputed.update(self._recipe.follow())
            walk.recomputations.append(range(began, tick()))
        pairs = zip(held, walk.recomputed.pop(self._key), strict=True)
        return [x if value is None else _in_place_of(x, value) for x, value in pairs]


def _in_place_of(tensor: Tensor, value: Tensor) -> Tensor:
    """Return `value` at the place that `tensor` has in the graph."""
    twin = value.detach()
    twin._shape, twin._origin, twin.stop_gradient = (
        tensor._shape,
        tensor._origin,
        tensor.stop_gradient,
    )
    return twin


def _drop_values(tape: _Tape, outputs: Sequence[Tensor]) -> None:
    made, groups = tape.repeatable(outputs), list(tape.origins())
    hollows: dict[Tensor, Tensor] = {}

    def value_of(x: Tensor) -> int | None:
        gets_gradient = x.is_leaf and not x.stop_gradient
        return None if gets_gradient or _identity(x) not in made else _identity(x)

    def hollow(x: Tensor) -> Tensor:
        if isinstance(x, Variable):  # a plan keeps only what its ops read
            return x
        if x not in hollows:
            hollows[x] = _in_place_of(x, x)
            del hollows[x]._data
        return hollows[x]

    recipe = _Recipe(tape, made, [list(map(value_of, group[0].held())) for group in groups])
    for position, (group, values) in enumerate(zip(groups, recipe.wants, strict=True)):
        if any(value is not None for value in values):
            pairs = zip(group[0].held(), values, strict=True)
            held = [x if value is None else hollow(x) for x, value in pairs]
            for origin in group:
                origin.drop(held, _Dropped(recipe, position))


@checked
def recompute(
    function: Callable[..., Any],
    *args: Any,
    preserve_rng_state: bool = True,
    use_reentrant: bool = True,
    **kwargs: Any,
) -> Any:
    """Return `function(*args, **kwargs)`, but keep only its inputs and outputs for `backward()`.

    The backward pass runs the function's ops again, with the same casts and random numbers. Results
    and gradients have the bits of a plain call. The function itself is called only once.

    Args:
        preserve_rng_state, use_reentrant: Paddle's choices of a method. Ours is exact with either.

    >>> block = nn.Sequential(nn.Linear(4, 16), nn.GELU(), nn.Dropout(), nn.Linear(16, 4))
    >>> dualopt.autograd.recompute(block, dualopt.ones([2, 4])).sum().backward()
    >>> block[0].weight.grad.shape
    [4, 16]
    """
    if not callable(function):
        raise TypeError(f"recompute takes a function or a Layer, got {type(function).__name__}")
    outer, current = taping.get(), mode.get()
    is_nested = isinstance(outer, _Tape) and outer.mode is current
    if (
        is_nested
        or not is_grad_enabled()
        or (isinstance(current, Recorder) and current.is_for_file)
    ):
        return function(*args, **kwargs)
    with Scope((taping, tape := _Tape())):
        result = function(*args, **kwargs)
    _drop_values(tape, tensors_in(result))
    return result
