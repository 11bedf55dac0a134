"""The pass that computes once what is the same in every run."""

from collections.abc import Sequence

from dualopt.eager.dispatch import EAGER, results_of
from dualopt.eager.tensor import Scalar, Tensor
from dualopt.graph.instruction import Instruction
from dualopt.graph.passes.routine import Routine

# A constant lives as long as its plan, where a computed value shares its buffer with others.
_MOST_ELEMENTS = 1 << 20


def fold_constants(routine: Routine) -> Routine:
    """Run now the steps that depend on numbers alone. Tensors that exist already can change."""
    constants: set[Tensor] = set()

    def value(at: int, step: Instruction) -> Sequence[Tensor] | None:
        if (
            step.op.random
            or not all(isinstance(t, Scalar) or t in constants for t in step.inputs)
            or any(routine.memory(result) in routine.written for result in step.results)
            or (sum(t.size for t in step.results) > _MOST_ELEMENTS and not routine.is_view(step))
        ):
            return None
        with step.blamed():
            results = results_of(EAGER, step.op, step.inputs, step.attrs, routine.device)
        constants.update(results)
        return results

    return routine.rewritten(value)
