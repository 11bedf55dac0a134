"""What is left of a program's ops when it is cloned for evaluation."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from dualopt.eager.ops.training import ALIAS, WHEN_TRAINING
from dualopt.eager.tensor import Tensor
from dualopt.graph.instruction import Block, Instruction
from dualopt.graph.variable import Tape, Variable


def evaluation(
    steps: Iterable[Instruction], known: set[Tensor], backward: Sequence[range]
) -> list[Instruction]:
    """Return the steps in their forms for evaluation, without those that are part of training.

    Args:
        known: The variables that there are. Those that the steps give are added.
        backward: The times at which backward ops were recorded.
    """
    kept = []
    for given in steps:
        if given.op.trains or any(given.time in span for span in backward):
            continue
        step = _with_blocks(given, known, backward) if given.blocks else _evaluated(given)
        if step is not None and _are_known(step.needs, known):
            kept.append(step)
            known.update(step.results)
    return kept


def _are_known(tensors: Iterable[Tensor], known: set[Tensor]) -> bool:
    return all(tensor in known for tensor in tensors if isinstance(tensor, Variable))


def _evaluated(step: Instruction) -> Instruction:
    if step.op.evaluated is not None:
        op, attrs = step.op.evaluated(**step.attrs)
        results = step.results[: len(step.results) - step.op.saves + op.saves]
        return replace(step, op=op, attrs=attrs, results=results)
    if step.op is not WHEN_TRAINING:
        return step
    return replace(step, op=ALIAS, inputs=step.inputs[1:], dtypes=step.dtypes[1:])


def _with_blocks(
    step: Instruction, known: set[Tensor], backward: Sequence[range]
) -> Instruction | None:
    """Return a branch or a loop with the results that it can still compute. A loop needs one."""
    is_loop = bool(step.arguments)
    kept = [at for at, result in enumerate(step.results) if not isinstance(result, Tape)]
    if is_loop:
        kept = [at for at in kept if _are_known([step.inputs[at]], known)]
    while True:  # a loop variable that is dropped may take others with it
        arguments = tuple(step.arguments[at] for at in kept) if is_loop else ()
        inside = {*known, *arguments}
        blocks = [
            Block(arguments, tuple(evaluation(block.steps, inside, backward)), block.results)
            for block in step.blocks
        ]
        conditions, bodies = blocks[:is_loop], blocks[is_loop:]
        still = [at for at in kept if _are_known([b.results[at] for b in bodies], inside)]
        if still == kept:
            break
        kept = still
    if is_loop and not kept:
        return None
    bodies = [replace(b, results=tuple(b.results[at] for at in kept)) for b in bodies]
    inputs = tuple(step.inputs[at] for at in kept) if is_loop else step.inputs
    return replace(
        step,
        inputs=inputs,
        dtypes=tuple(tensor._dtype for tensor in inputs),
        blocks=(*conditions, *bodies),
        results=tuple(step.results[at] for at in kept),
    )
