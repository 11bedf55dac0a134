"""The pass that joins elementwise ops into one generated kernel."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from dualopt.eager import shapes
from dualopt.eager.op import Op
from dualopt.eager.tensor import Tensor
from dualopt.graph.passes.routine import Routine
from dualopt.graph.program import Instruction
from dualopt.kernels.codecs.plain import rounded
from dualopt.kernels.dtypes import DType
from dualopt.kernels.ir.trace import Value
from dualopt.kernels.pointwise import bind_pointwise

_MOST_OPS, _MOST_INPUTS = 32, 12  # beyond these a kernel spills registers, and compiles slowly


class _Link(NamedTuple):
    op: Op
    operands: tuple[int, ...]
    """Positions among the chain's inputs, which the links' results follow."""
    dtype: DType


@dataclass(frozen=True)
class Chain:
    """Elementwise ops as one formula. Each result is rounded as if it had been stored."""

    inputs: int
    links: tuple[_Link, ...]

    def __call__(self, *inputs: Value) -> Value:
        values = list(inputs)
        for op, operands, dtype in self.links:
            assert op.formula is not None
            values.append(rounded(op.formula(*(values[at] for at in operands)), dtype))
        return values[-1]

    def __str__(self) -> str:
        names = [f"x{k}" for k in range(self.inputs)] + [f"t{k}" for k in range(len(self.links))]
        calls = [f"{op.name}({', '.join(names[k] for k in at)})" for op, at, _ in self.links]
        steps = [f"t{k} = {call}" for k, call in enumerate(calls[:-1])]
        return f"{{{'; '.join([*steps, calls[-1]])}}}"


FUSED = Op(
    "fused",
    lambda *inputs, chain: (shapes.broadcast(*(x.shape for x in inputs)), chain.links[-1].dtype),
    bind=lambda device, out, *inputs, chain: bind_pointwise(device, chain, out, *inputs),
    in_place=True,
)


class _Group:
    """Steps, latest first, of which only the latest has a result that others read."""

    def __init__(self, last: Instruction, epoch: int) -> None:
        self.steps, self._epoch = [last], epoch
        self._inputs = set(last.inputs)

    def take(self, step: Instruction, epoch: int) -> bool:
        """Add a step whose result only this group reads, if that saves work and changes nothing."""
        (result,), (last,) = step.results, self.steps[0].results
        inputs = (self._inputs - {result}) | set(step.inputs)
        fits = len(self.steps) < _MOST_OPS and len(inputs) <= _MOST_INPUTS
        if not fits or epoch != self._epoch or result._shape != last._shape:
            return False
        self.steps.append(step)
        self._inputs = inputs
        return True

    def joined(self) -> Instruction:
        """Return the one step that does them all."""
        if len(self.steps) == 1:
            return self.steps[0]
        steps = self.steps[::-1]
        inputs = tuple(dict.fromkeys(t for s in steps for t in s.inputs if t in self._inputs))
        results = [step.results[0] for step in steps]
        position = {tensor: at for at, tensor in enumerate((*inputs, *results))}
        links = tuple(
            _Link(step.op, tuple(position[t] for t in step.inputs), result._dtype)
            for step, result in zip(steps, results, strict=True)
        )
        attrs, dtypes = {"chain": Chain(len(inputs), links)}, tuple(t._dtype for t in inputs)
        return replace(steps[-1], op=FUSED, inputs=inputs, attrs=attrs, dtypes=dtypes)


def _is_exact(step: Instruction) -> bool:
    if step.op.formula is None or len(step.results) != 1:
        return False
    return step.op.exact(step.results[0]._dtype, *step.dtypes)


def fuse_chains(routine: Routine) -> Routine:
    """Join each elementwise step to its readers, where those are all in one kernel."""
    readers: defaultdict[Tensor, set[_Group | None]] = defaultdict(set)
    readers.update({fetch: {None} for fetch in routine.fetches})
    kept: list[Instruction | _Group] = []
    for step, epoch in zip(reversed(routine.steps), reversed(routine.epochs), strict=True):
        group = None
        if not _is_exact(step):
            kept.append(step)
        else:
            own = readers[step.results[0]]
            group = next(iter(own)) if len(own) == 1 else None
            if group is None or not group.take(step, epoch):
                kept.append(group := _Group(step, epoch))
        for tensor in step.inputs:
            readers[tensor].add(group)
    steps = [item.joined() if isinstance(item, _Group) else item for item in reversed(kept)]
    return replace(routine, steps=steps)
