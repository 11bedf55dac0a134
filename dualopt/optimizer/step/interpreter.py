"""The interpreter: ahead of a step, the rule runs for each parameter with values that can be read.

The launches that come before the update are run, and undone afterwards. In between, the rule is
traced again, and each value that it looks at is evaluated. The step itself is the ordinary one.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from dualopt.eager.dispatch import EAGER, in_mode
from dualopt.eager.tensor import Tensor
from dualopt.graph.plan import Plan
from dualopt.graph.workspace import Workspace
from dualopt.kernels.caller import users_frame
from dualopt.kernels.device import HostArray
from dualopt.kernels.dtypes import BOOL
from dualopt.kernels.interrupts import uninterrupted
from dualopt.kernels.ir.nodes import Node
from dualopt.kernels.ir.shaped import Shape
from dualopt.kernels.ir.trace import TraceError, Value, as_float, reader
from dualopt.kernels.launch import Array, Column, some_entries
from dualopt.kernels.settings import Scope
from dualopt.optimizer.definition import Definition
from dualopt.optimizer.language.context import Form
from dualopt.optimizer.language.matrices import MatrixCall, MatrixFunction
from dualopt.optimizer.state import layout
from dualopt.optimizer.state.placement import Placement
from dualopt.optimizer.step.entries import Entry
from dualopt.optimizer.step.evaluation import Evaluator, shape_of
from dualopt.optimizer.step.merging import runner_of
from dualopt.optimizer.step.overall import sum_slot
from dualopt.optimizer.step.plan import Preview
from dualopt.optimizer.step.slots import cell
from dualopt.optimizer.step.tracing import Outcome, outcome_of

_WRITTEN_EARLY = (layout.ACCUMULATED, layout.SEEN, layout.NORMS, layout.NORM_RANKS)
_TESTS: dict[str, Any] = {
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "xor": np.logical_xor,
}


def _stand_in(n: Node) -> Any:
    if n.op == "const":
        return n.number
    return _TESTS[n.op](*map(_stand_in, n.args)) if n.dtype == BOOL and n.op in _TESTS else 1


@dataclass(eq=False)
class _StandIns:
    """The reader while a kernel is built. Ones set off few of a rule's checks, unlike NaN or 0."""

    shape: Shape
    on_use: Callable[[], None] | None
    is_real = False

    def numbers(self, value: Value) -> HostArray:
        """Return ones, or for a condition what it makes of ones."""
        if self.on_use is not None:
            self.on_use()
            self.on_use = None
            warnings.warn(
                "this run of the rule builds its kernel, so each value reads as 1. The runs on "
                "real values follow. To skip this one, put the line under "
                "`if dualopt.optimizer.rules.parameter_name():`.",
                stacklevel=users_frame()[1],
            )
        return np.full(shape_of(value, self.shape), _stand_in(value.node), value.dtype)


def stand_ins(shape: Shape, on_use: Callable[[], None]) -> Scope:
    """Return the scope in which a rule that reads its values can be traced for a kernel."""
    return Scope((reader, _StandIns(shape, on_use)))


class _Run:
    """One run of a rule on one parameter's real values: its `Reader` and its `Probe`."""

    is_real = True

    def __init__(
        self, definition: Definition, entry: Entry, kernel: Outcome, evaluator: Evaluator
    ) -> None:
        self.name, self._target = entry.target.member.key, entry.target
        self._definition, self._kernel, self._evaluator = definition, kernel, evaluator
        self._rule, self._shape = self._target.signature.rule or definition, entry.dense.shape
        self._device = self._target.shard.tensor._device
        self._calls: Iterator[MatrixCall] = iter(kernel.context.calls)
        for total in kernel.context.overalls:
            evaluator.known[total.node] = cell(sum_slot(total.node.attr)).node

    def run(self, placement: Placement) -> None:
        """Run the rule, and raise unless the step may go on."""
        axis = placement.output_axis_of(self._target.member)
        form = Form(self._shape, axis, not self._device.is_host)
        with Scope((reader, self)):
            found = outcome_of(self._definition, self._target.signature, form, self)
        if found.stores != self._kernel.stores:
            self._differs("computes something else")
        for name, value in found.changed.items():
            if self._rule.accumulators[name].nonnegative:
                self._check_sign(name, as_float(value))

    def _check_sign(self, name: str, value: Value) -> None:
        numbers = self.numbers(value)
        if len(negative := np.argwhere(numbers < 0)):
            first = tuple(negative[0].tolist())
            place = f" at {list(first)} ({len(negative)} of {numbers.size} are negative)"
            raise ValueError(
                f"{self._rule.name} declares the accumulator {name!r} with nonnegative=True, but "
                f"for parameter {self.name!r} the rule gave it {numbers[first]!s}"
                f"{place if first else ''}. 8-bit state would lose that sign. Correct the rule, "
                "or remove nonnegative=True."
            )

    def _differs(self, how: str) -> NoReturn:
        raise TraceError(
            f"for parameter {self.name!r}, {self._rule.name}.rule {how} on real values than in its "
            "kernel, so this step has changed nothing. Python may look at values, but the result "
            "must not depend on what it sees, on parameter_name(), or on an attribute that "
            "changes. Use where(condition, a, b), a hyperparameter or a group."
        )

    def numbers(self, value: Value) -> HostArray:
        """Return a value's numbers."""
        if self._evaluator.lacks(value, "overall"):
            self._differs("takes other overall() sums")
        return self._evaluator.numbers(value)

    def call(self, function: MatrixFunction, when: Value, values: Sequence[Value]) -> MatrixCall:
        """Run a matrix function on tensors, and return the kernel's call that it stands for."""
        own, device = next(self._calls, None), self._device
        if own is None or own.arguments != tuple(value.node for value in (when, *values)):
            self._differs("gives matrix() other values")
        if self.numbers(when):
            arrays = map(self._evaluator.computed, values)
            stacks = [x.reshape(to) for x, to in zip(arrays, function.shapes(1), strict=True)]
            results = self._kernels_results(own.function, stacks)
            with in_mode(EAGER):
                _, found = function.applied([Tensor(stack, device) for stack in stacks])
            if self._bits([x._data for x in found]) != self._bits(results):
                self._differs(f"gets other results from {function.name}")
        else:
            results = [device.zeros(shape_of(x, self._shape), x.dtype) for x in own.items]
        for item, result in zip(own.items, results, strict=True):
            self._evaluator.give(item, result)
        return own

    def _kernels_results(self, function: MatrixFunction, stacks: Sequence[Array]) -> list[Array]:
        program, results, _ = function.for_one
        shapes = {name: feed._shape for name, feed in program._feeds.items()}
        plan = Plan(program, Workspace(self._device), shapes, results)
        return plan.run(stacks, self._device.copy)

    def _bits(self, arrays: Sequence[Array]) -> list[Any]:
        hosts = map(self._device.download, arrays)
        return [(x.shape, x.dtype, np.where(x != x, np.zeros_like(x), x).tobytes()) for x in hosts]


def _runs(definition: Definition, preview: Preview) -> Iterator[tuple[int, _Run]]:
    """Yield a run for each parameter that this call updates, after its position."""
    by_position = {e.target.member.position: e for e in preview.entries.by_parameter.values()}
    for batch, columns in preview.batches:
        for at, position in enumerate(batch.columns.position.tolist()):
            entry, kernel = by_position[position], batch.traced.outcome
            own: dict[str, Column] = {
                name: some_entries(column, slice(at, at + 1)) for name, column in columns.items()
            }
            where = preview.entries.device, entry.dense.shape, own, preview.live
            evaluator = Evaluator(*where, by_rows=entry.target.signature.by_rows)
            if evaluator.numbers(kernel.context.updating):
                yield position, _Run(definition, entry, kernel, evaluator)


@contextmanager
def _previewed(preview: Preview) -> Iterator[None]:
    """Run the launches before the update, and afterwards restore what they have changed."""
    entries, device, written = preview.entries, preview.entries.device, list(preview.written)
    for entry in entries.by_parameter.values():
        names = entries.batches[entry.target.signature].traced.layout.arrays
        written += [x for name, x in zip(names, entry.state, strict=True) if name in _WRITTEN_EARLY]
    saved = list(map(device.copy, written))
    try:
        for target, source in preview.copies:
            target[...] = source
        if preview.steps:
            runner = runner_of(device, preview.steps)
            runner.run(preview.live)
        yield
    finally:
        with uninterrupted():
            for array, old in zip(written, saved, strict=True):
                device.write(array, old)


def interpret(definition: Definition, placement: Placement, preview: Preview) -> None:
    """Run the rule for each parameter that a prepared step will update, and change nothing."""
    shared = any(signature.peers is not None for signature in preview.entries.batches)
    if shared or placement.ranks is not None or placement.norms is not None:
        raise ValueError(
            "interpreted() needs whole parameters and their clip in one process and on one "
            "device, but this optimizer's are spread over several. Debug the rule unsharded."
        )
    with preview.entries.device.active(), _previewed(preview):
        runs = sorted(_runs(definition, preview), key=lambda pair: -pair[0])
        while runs:  # each run's scratch goes with it
            runs.pop()[1].run(placement)
