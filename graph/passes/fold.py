"""The pass that computes once what is the same in every run."""

from dualopt.eager.dispatch import EAGER
from dualopt.eager.tensor import Scalar, Tensor
from dualopt.graph.passes.routine import Routine
from dualopt.graph.program import Instruction

# A constant lives as long as its plan, where a computed value shares its buffer with others.
_MOST_ELEMENTS = 1 << 20


def fold_constants(routine: Routine) -> Routine:
    """Run now the steps that depend on numbers alone. Tensors that exist already can change."""
    constants: set[Tensor] = set()

    def value(at: int, step: Instruction) -> Tensor | None:
        assert step.result is not None
        if (
            step.op.random
            or not all(isinstance(t, Scalar) or t in constants for t in step.inputs)
            or routine.memory(step.result) in routine.written
            or (step.result.size > _MOST_ELEMENTS and step.result not in routine.views)
        ):
            return None
        with step.blamed():
            constant = EAGER.run(step.op, step.inputs, step.attrs, routine.device)
        constants.add(constant)
        return constant

    return routine.rewritten(value)
