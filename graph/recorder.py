"""The recorder: the mode that appends ops to a program."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from dualopt.eager import paths
from dualopt.eager.dispatch import taping
from dualopt.eager.leaves import changing
from dualopt.eager.op import Op
from dualopt.eager.ops.layout import contiguous
from dualopt.eager.origins import Origin, changed_error
from dualopt.eager.parameter import living_parameters
from dualopt.eager.shapes import Spec, size_sources
from dualopt.eager.sparse import Held, held, rows_of
from dualopt.eager.tensor import Memory, Tensor, tick
from dualopt.eager.tracking import is_grad_enabled
from dualopt.graph.absent import CHANGED, REQUIRE, Reason
from dualopt.graph.aliases import Aliases
from dualopt.graph.drafts import Draft, caused, last_writes
from dualopt.graph.hooks import record_hook
from dualopt.graph.instruction import Block, Instruction, users_line
from dualopt.graph.program import Initialization, Program
from dualopt.graph.variable import Tape, Variable, foreign, source_of
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import UINT8
from dualopt.kernels.settings import Scope


class Recorder:
    """The mode that appends each op to `main`, and each new parameter to `startup`."""

    is_for_file = False

    def __init__(self, main: Program, startup: Program) -> None:
        self.main, self.startup = main, startup
        self._visits: list[tuple[int, Origin]] = []
        """When each op was visited by a reverse walk, since the program's first block."""
        self._read: set[Tensor] = set()
        """The gradients that the user has got from `.grad` since then."""
        self._aliases = Aliases()
        self._open: list[Draft] = []

    def _check_readable(self, reader: str, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if isinstance(tensor, Variable):
                if tensor._source not in self.main._variables:
                    raise ValueError(f"{reader}: {foreign(tensor)}")
            elif not (tensor.is_leaf or tensor.stop_gradient) and is_grad_enabled():
                raise ValueError(
                    f"{reader}: an input was computed from parameters before recording began, so "
                    "the program would keep its old values. Compute it in the recorded code, "
                    "or detach() it to use it as a constant."
                )

    def _append(
        self,
        op: Op,
        inputs: Sequence[Tensor],
        attrs: dict[str, Any],
        results: tuple[Variable, ...],
        blocks: tuple[Block, ...] = (),
    ) -> None:
        self._check_readable(op.name, inputs)
        if self.main._backward.has_blocks:
            self._check_readable(op.name, size_sources(tuple(attrs.values())))
            self._aliases.check(inputs, self.main._backward.written)
        sources, dtypes = tuple(map(source_of, inputs)), tuple(t._dtype for t in inputs)
        line = users_line()
        self.main._append(Instruction(op, sources, attrs, results, line, tick(), dtypes, blocks))

    def _next_name(self) -> str:
        return f"%{len(self.main) + self.main._left_out}"

    def run(
        self, op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any], on: Device | None
    ) -> Tensor:
        return self.run_all(op, inputs, attrs, on)[0]

    def run_all(
        self, op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any], on: Device | None
    ) -> tuple[Tensor, ...]:
        specs = op.specs((Spec(t._shape, t._dtype) for t in inputs), attrs)
        memory = inputs[0]._memory if op.view else None
        stem = self._next_name()
        results = tuple(
            Variable(f"{stem}.{at}" if op.several else stem, shape, dtype, memory)
            for at, (shape, dtype) in enumerate(specs)
        )
        self._append(op, inputs, attrs, results)
        return results

    def write(self, op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any]) -> None:
        assert op.writes is not None
        self._append(op, inputs, attrs, ())
        now, targets = tick(), list(op.writes(*inputs, **attrs))
        self.main._backward.written.update({t._memory: now for t in targets})
        if self.main._backward.has_blocks and changing.get():
            self._cause_last(targets)

    def arguments(self, specs: Sequence[Spec]) -> list[Variable]:
        """Return new variables for a block to be given."""
        stem = self._next_name()
        found = [Variable(f"{stem}.{at}", *spec) for at, spec in enumerate(specs)]
        self.main._left_out += 1
        self.main._variables.update(found)
        return found

    @contextmanager
    def block(
        self,
        arguments: Sequence[Variable] = (),
        *,
        forward: Block | None = None,
        gradients: Callable[[], Mapping[Tensor, Tensor]] = dict,
    ) -> Iterator[Draft]:
        """Record the body's ops into a block, and leave the program and its gradients as they were.

        Args:
            forward: The block whose gradient this is, and whose variables it may read.
            gradients: Gives what some `.grad`s hold as the block begins.
        """
        main, start, own = self.main, len(self.main), set[Tensor](arguments)
        frozen = {x: x.stop_gradient for x in self._known_tensors() if x not in own}
        lent = [] if forward is None else forward.variables
        main._variables.update(arguments, lent)
        main._backward.has_blocks = True
        self._open.append(draft := Draft(list(arguments), frozen))
        try:
            with (
                self._gradients_apart(gradients()) as draft.gradients,
                paths.apart() as draft.state,
                Scope((taping, None)),  # outside the block, `recompute` could not repeat its ops
            ):
                yield draft
                self._check_readable("a result of a branch or a loop's body", draft.results)
        finally:
            self._open.pop()
            steps = tuple(main._instructions[start:])
            del main._instructions[start:]
            main._left_out += len(steps)
            draft.block = Block(tuple(draft.arguments), steps, tuple(map(source_of, draft.results)))
            main._variables.difference_update(draft.block.variables, lent)
        for leaf in [x for x in draft.gradients if isinstance(x, Variable)]:
            if leaf._source not in main._variables:
                del draft.gradients[leaf]
        draft.check_frozen()

    def _known_tensors(self) -> Iterable[Tensor]:
        """Return the tensors that a block may have got from outside."""
        return [*self.main._variables, *living_parameters()]

    def check_hookable(self, tensor: Tensor) -> None:
        if self._open:
            self._open[-1].check_hookable(tensor)

    @contextmanager
    def _gradients_apart(self, given: Mapping[Tensor, Tensor]) -> Iterator[dict[Tensor, Held]]:
        """Undo what the body does to gradients, and put its changes in the dict that this gives."""
        changes: dict[Tensor, Held] = {}
        put_back = self._save_gradients()
        try:
            self.main._backward.gradients.update(given)
            yield changes
            after = self.held_gradients(self._with_gradients())
        finally:
            put_back()
        before = self.held_gradients([*self._with_gradients(), *after])
        for leaf, old in (before | {x: held(g) for x, g in given.items()}).items():
            if list(map(id, new := after.get(leaf, ()))) != list(map(id, old)):
                changes[leaf] = new

    def _save_gradients(self) -> Callable[[], None]:
        """Return the call that makes all that is known of gradients as it is now."""
        state = self.main._backward
        gradients, reached, written = dict(state.gradients), dict(state.reached), {**state.written}

        def put_back() -> None:
            state.gradients, state.reached = gradients, reached
            state.written.clear()  # another branch does not see this one's writes
            state.written.update(written)

        return put_back

    def _with_gradients(self) -> Iterable[Tensor]:
        """Return the tensors whose `.grad` the recording may have changed."""
        return self.main._backward.gradients

    def control(
        self,
        op: Op,
        inputs: Sequence[Tensor],
        blocks: Sequence[Block],
        specs: Sequence[Spec],
        *,
        taped: bool = False,
    ) -> tuple[Variable, ...]:
        """Append an op with blocks, and return its results. If it is `taped`, its tape is last."""
        stem = self._next_name()
        results = [Variable(f"{stem}.{at}", *spec) for at, spec in enumerate(specs)]
        results += [Tape(f"{stem}.{len(specs)}", (), UINT8)] if taped else []
        self._append(op, inputs, {}, tuple(results), tuple(blocks))
        self.main._backward.written.update(last_writes(self.main._instructions[-1]))
        return tuple(results)

    def check_loop(self, since: int) -> None:
        """Raise if the loop just recorded changes what its next iteration takes to be unchanged."""
        for origin in (origin for time, origin in self._visits if origin.time < since < time):
            for tensor in origin.uses() if origin.op.reads_values else ():
                if self.last_write(tensor._memory) > since:
                    raise changed_error(tensor, "an op before the loop")

    def held_gradients(self, tensors: Iterable[Tensor]) -> dict[Tensor, Held]:
        """Return what holds each tensor's gradient."""
        listed = list(tensors)
        return dict(zip(listed, map(held, self.gradients(listed)), strict=True))

    def put_gradients(
        self,
        gradients: Mapping[Tensor, Tensor],
        sources: Sequence[Mapping[Tensor, Held]],
        since: int,
    ) -> None:
        """Give tensors the copies that an op with blocks has made, of one of the `sources`."""
        self.main._backward.gradients.update(gradients)
        for leaf, copy in gradients.items():
            self._aliases.copied(copy, (x for found in sources for x in found.get(leaf, ())), since)

    def last_write(self, memory: Memory) -> int:
        return self.main._backward.written.get(memory, 0)

    def gradients(self, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        return [self.main._backward.gradients.get(tensor) for tensor in tensors]

    def set_gradient(self, tensor: Tensor, gradient: Tensor) -> None:
        if self.main._backward.has_blocks and type(gradient) is Variable and not rows_of(gradient):
            gradient = contiguous(gradient)  # a sum with an absent gradient is its other term
        self.main._backward.gradients[tensor] = gradient

    def clear_gradients(self, tensors: Sequence[Tensor], *, set_to_zero: bool) -> None:
        for tensor in tensors:
            self.main._backward.gradients.pop(tensor, None)

    def note_read(self, gradient: Tensor) -> None:
        self._aliases.expose(gradient)
        if self.main._backward.has_blocks:
            self._read.add(gradient)

    def replace_gradient(self, tensor: Tensor, gradient: Tensor) -> None:
        for old_or_new in (self.main._backward.gradients.get(tensor, gradient), gradient):
            if old_or_new in self._read:
                self.require(old_or_new, CHANGED)
        self._aliases.expose(gradient)
        self.main._backward.gradients[tensor] = gradient

    def require(self, gradient: Tensor, why: str, if_any: Sequence[Tensor] = ()) -> None:
        if self.main._backward.has_blocks:
            self.write(REQUIRE, held(gradient)[:1], {"why": Reason(why)})
            self._cause_last([held(other)[0] for other in if_any])

    def _cause_last(self, gradients: Iterable[Tensor]) -> None:
        """Have the latest op skipped in a run that has none of these gradients."""
        steps = self.main._instructions
        steps[-1] = replace(steps[-1], causes=tuple(map(source_of, gradients)))

    def cleared_gradient(self, tensor: Tensor) -> Tensor | None:
        return None

    def check_loss(self, loss: Tensor) -> None:
        if source_of(loss) not in self.main._variables and not loss.is_leaf:
            raise ValueError(
                "the loss was not recorded into this program, so its gradient cannot be. "
                "Compute it under the same program_guard as its backward pass."
            )

    def shares(
        self, origin: Origin, pending: dict[Origin, Tensor]
    ) -> Iterable[tuple[Tensor, Tensor]]:
        if not self.main._backward.has_blocks:
            return origin.contributions(pending, self)
        start, before = len(self.main), dict(pending)
        self._visits.append((tick(), origin))
        shares = list(origin.contributions(pending, self))
        self._give_causes(start, [g for taken, g in before.items() if taken not in pending])
        return shares

    def _give_causes(self, start: int, gradients: Sequence[Tensor]) -> None:
        """Have the latest ops skipped in a run that has none of these gradients."""
        steps, causes = self.main._instructions, tuple(map(source_of, gradients))
        steps[start:] = (caused(step, causes) for step in steps[start:])

    def end_walk(
        self, loss: Tensor, reached: list[Tensor], began: int, used_up: Sequence[Origin]
    ) -> None:
        self.main._backward.reached[loss] = reached
        self.main._backward.spans.append(range(began, tick()))

    def end_grad(
        self, inputs: Sequence[Tensor], leaves: list[Tensor], began: int, used_up: Sequence[Origin]
    ) -> None:
        self.main._backward.spans.append(range(began, tick()))

    def call_hook(self, hook: Callable[[Tensor], Tensor], gradient: Tensor) -> Tensor:
        start, result = len(self.main), record_hook(hook, gradient, self.main)
        if self.main._backward.has_blocks:
            self._give_causes(start, [gradient])
        return result

    def reached_from(self, loss: Tensor) -> list[Tensor] | None:
        return self.main._backward.reached.get(loss)

    def note_parameter(self, parameter: Tensor, initialize: Callable[[Tensor], None]) -> None:
        entries = self.startup._initializations
        if len(entries) % 1024 == 0:
            entries[:] = [entry for entry in entries if entry.parameter() is not None]
        entries.append(Initialization(weakref.ref(parameter), initialize))
