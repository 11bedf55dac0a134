"""The pass that computes a common subexpression once."""

from collections.abc import Hashable, Sequence
from typing import Any

from dualopt.eager.tensor import Scalar, Tensor
from dualopt.graph.instruction import Instruction
from dualopt.graph.passes.routine import Routine


def _key(item: Any) -> Hashable:
    """Return what tells an operand or an attribute from others, as 0.0 from -0.0 and from 0."""
    if isinstance(item, Tensor):
        return (item._dtype, item._data.tobytes()) if isinstance(item, Scalar) else id(item)
    if type(item) is tuple:
        return tuple(map(_key, item))
    return isinstance(item, bool), item.hex() if isinstance(item, float) else item


def merge_repeats(routine: Routine) -> Routine:
    """Drop each step that repeats an earlier one on the same values."""
    results = [result for step in routine.steps for result in step.results]
    steady = {t._memory for t in (*routine.feeds.values(), *results)} - routine.written
    seen: dict[Hashable, Sequence[Tensor]] = {}

    def earlier(at: int, step: Instruction) -> Sequence[Tensor] | None:
        is_view = routine.is_view(step)
        if step.op.random or not (is_view or all(t._memory in steady for t in step.results)):
            return None
        fixed = all(isinstance(t, Scalar) or routine.memory(t) in steady for t in step.inputs)
        epoch = None if fixed or is_view else routine.epochs[at]
        key = (step.op, epoch, _key(step.inputs), _key(tuple(sorted(step.attrs.items()))))
        first = seen.setdefault(key, step.results)
        return None if first is step.results else first

    return routine.rewritten(earlier)
