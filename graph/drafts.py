"""Blocks while they are recorded: what they leave, and what they must leave alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from dualopt.eager.paths import Changes
from dualopt.eager.sparse import Held
from dualopt.eager.tensor import Memory, Tensor, tick
from dualopt.eager.tracking import running_walk
from dualopt.graph.instruction import Block, Instruction, all_steps
from dualopt.graph.variable import Variable


@dataclass
class Draft:
    """A block that is being recorded. The body of `Recorder.block` sets its `results`."""

    arguments: list[Variable]
    frozen: dict[Tensor, bool]
    """The `stop_gradient` of the tensors from outside it, as it began."""
    began: int = field(default_factory=tick)
    results: Sequence[Tensor] = ()
    block: Block = field(init=False)
    gradients: dict[Tensor, Held] = field(init=False)
    """What the block leaves in each `.grad` that it changes."""
    state: Changes = field(init=False)

    def check_frozen(self) -> None:
        """Raise if an outside tensor has been frozen or unfrozen."""
        for tensor in (x for x, was in self.frozen.items() if x.stop_gradient is not was):
            raise RuntimeError(
                "a branch or a loop's body changes stop_gradient of "
                f"{getattr(tensor, 'name', 'a tensor')}, which is from outside it and would be "
                "changed whether or not it runs. Set it outside, or on a detach() of the tensor."
            )

    def check_hookable(self, tensor: Tensor) -> None:
        """Raise if a tensor is from outside."""
        is_older = tensor._origin is not None and tensor._origin.time < self.began
        if tensor in self.frozen or (is_older and tensor not in set(self.arguments)):
            raise RuntimeError(
                "a branch or a loop's body registers a hook on a tensor from outside it, which "
                "would have the hook whether or not it runs. Register it outside, or on a clone()."
            )


def last_writes(control: Instruction) -> Iterator[tuple[Memory, int]]:
    """Yield when blocks change memory. A loop changes what is outside it until its very end."""
    for step in all_steps([control]):
        if not step.blocks:
            yield from ((tensor._memory, step.time) for tensor in step.targets)
        elif step.arguments:
            outside = {tensor._memory for tensor in step.reads}
            yield from ((t._memory, step.time) for t in step.targets if t._memory in outside)


def caused(step: Instruction, causes: tuple[Tensor, ...]) -> Instruction:
    """Return a backward op with causes. One with blocks runs in any case, but its ops may not."""
    is_shared = any(step.time in times for times in running_walk().recomputations)
    if step.causes or is_shared or (step.blocks and step.op.trains):  # those have their own
        return step
    if not step.blocks:
        return replace(step, causes=causes)
    blocks = (replace(b, steps=tuple(caused(s, causes) for s in b.steps)) for b in step.blocks)
    return replace(step, blocks=tuple(blocks))
