"""The pass that takes a variable itself for the concatenation of all its sections."""

from collections.abc import Sequence

from dualopt.eager.ops.slicing import CONCAT, SECTIONS
from dualopt.eager.tensor import Tensor
from dualopt.graph.instruction import Instruction
from dualopt.graph.passes.routine import Routine


def rejoin_sections(routine: Routine) -> Routine:
    """Drop the copy, where it would have the whole's layout and neither of the two is written."""
    computed = {t for step in routine.steps if not routine.is_view(step) for t in step.results}
    wholes = {
        (*map(id, step.results), step.attrs["axis"]): step.inputs[0]
        for step in routine.steps
        if step.op is SECTIONS and step.inputs[0] in computed
    }

    def rewrite(at: int, step: Instruction) -> Sequence[Tensor] | None:
        if step.op is not CONCAT:
            return None
        whole = wholes.get((*map(id, step.inputs), step.attrs["axis"]))
        if whole is None or {whole._memory, step.results[0]._memory} & routine.written:
            return None
        return [whole]

    return routine.rewritten(rewrite) if wholes else routine
