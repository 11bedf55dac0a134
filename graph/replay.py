"""Calling a program like a function: its ops are run at once, or appended to another program."""

from collections.abc import Mapping, Sequence
from functools import partial

from dualopt.eager.autocast import casting
from dualopt.eager.dispatch import apply, apply_all, apply_write
from dualopt.eager.shapes import resolved
from dualopt.eager.tensor import Tensor
from dualopt.graph.control.branches import COND, branch
from dualopt.graph.control.loops import WHILE_LOOP, loop
from dualopt.graph.instruction import Block, Instruction
from dualopt.graph.program import Program


class _Replay:
    """What stands for each of a program's variables."""

    def __init__(self, values: Mapping[Tensor, Tensor]) -> None:
        self._values = dict(values)

    def tensors(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [self._values.get(tensor, tensor) for tensor in tensors]

    def apply(self, steps: Sequence[Instruction]) -> None:
        for step in steps:
            self._values.update(zip(step.results, self._results(step), strict=True))

    def _call(self, block: Block, arguments: Sequence[Tensor] = ()) -> list[Tensor]:
        self._values.update(zip(block.arguments, arguments, strict=True))
        self.apply(block.steps)
        return self.tensors(block.results)

    def _results(self, step: Instruction) -> Sequence[Tensor]:
        op, operands = step.op, self.tensors(step.inputs)
        blocks = [partial(self._call, block) for block in step.blocks]
        if op is COND:
            return branch(operands, blocks)
        if op is WHILE_LOOP:
            return loop(lambda values: blocks[0](values)[0], blocks[1], operands)
        attrs = {k: resolved(a, lambda v: self._values[v]._shape) for k, a in step.attrs.items()}
        if not step.results:
            apply_write(op, operands, **attrs)
            return ()
        return apply_all(op, *operands, **attrs) if op.several else [apply(op, *operands, **attrs)]


def replay(
    program: Program, inputs: Mapping[Tensor, Tensor], outputs: Sequence[Tensor]
) -> list[Tensor]:
    """Apply a program's ops in the current mode, with `inputs` in the places of its feeds."""
    values = _Replay(inputs)
    with casting(None):  # the program holds the casts that it was recorded with
        values.apply(program._instructions)
    return values.tensors(outputs)
