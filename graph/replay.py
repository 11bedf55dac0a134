"""Calling a program like a function: its ops are run at once, or appended to another program."""

from collections.abc import Mapping, Sequence

from dualopt.eager.autocast import casting
from dualopt.eager.dispatch import apply, apply_all, apply_write
from dualopt.eager.shapes import resolved
from dualopt.eager.tensor import Tensor
from dualopt.graph.program import Program


def replay(
    program: Program, inputs: Mapping[Tensor, Tensor], outputs: Sequence[Tensor]
) -> list[Tensor]:
    """Apply a program's ops in the current mode, with `inputs` in the places of its feeds."""
    values = dict(inputs)
    with casting(None):  # the program holds the casts that it was recorded with
        for step in program._instructions:
            operands = [values.get(tensor, tensor) for tensor in step.inputs]
            attrs = {
                name: resolved(a, lambda v: values[v]._shape) for name, a in step.attrs.items()
            }
            if not step.results:
                apply_write(step.op, operands, **attrs)
            elif step.op.several:
                values.update(
                    zip(step.results, apply_all(step.op, *operands, **attrs), strict=True)
                )
            else:
                values[step.results[0]] = apply(step.op, *operands, **attrs)
    return [values.get(output, output) for output in outputs]
