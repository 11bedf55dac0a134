"""What recorded branches and loops share: predicates, the forms of results, and gradients."""

from collections.abc import Mapping, Sequence

from dualopt.eager.dispatch import Mode
from dualopt.eager.regions import Inside, Region
from dualopt.eager.shapes import Spec, differ, is_known
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import creating_graph
from dualopt.graph.instruction import Block
from dualopt.graph.recorder import Recorder
from dualopt.graph.variable import source_of


def check_predicate(predicate: Tensor | bool) -> None:
    """Raise if a tensor is known not to have exactly one element."""
    if isinstance(predicate, Tensor) and any(differ(size, 1) for size in predicate._shape):
        raise ValueError(
            f"a condition must have one element, got shape {predicate.shape}. "
            "Reduce it with any() or all(), or choose between elements with where()."
        )


def is_true(predicate: Tensor | bool) -> bool:
    """Return the value of a predicate that has one."""
    check_predicate(predicate)
    return bool(predicate)


def spec_of(tensor: Tensor) -> Spec:
    """Return a tensor's form, with None for each free size."""
    return Spec(tuple(size if is_known(size) else None for size in tensor._shape), tensor._dtype)


def joined(tensors: Sequence[Tensor], what: str) -> Spec:
    """Return the form that all of these have. A size on which they differ is free."""
    first = tensors[0]
    for other in tensors:
        if other._dtype != first._dtype:
            raise TypeError(
                f"{what} must have one dtype, got {first.dtype.name} and {other.dtype.name}. "
                "Convert one with astype()."
            )
        if other.ndim != first.ndim:
            raise ValueError(
                f"{what} must have one number of axes, got shapes {first.shape} and {other.shape}"
            )
    axes = zip(*(spec_of(tensor).shape for tensor in tensors), strict=True)
    return Spec(tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes), first._dtype)


class Recorded(Region):
    """A recorded branch or loop. Its gradient is another, with a block for each of `insides`."""

    def __init__(self, insides: Sequence[Inside]) -> None:
        super().__init__()
        self.insides = insides

    def sources(self) -> list[Tensor]:
        return [tensor for inside in self.insides for tensor in inside.survey()[0]]

    def uses(self) -> Sequence[Tensor]:
        return [tensor for inside in self.insides for tensor in inside.survey()[1]]

    @staticmethod
    def recorder(current: Mode) -> Recorder:
        """Return the mode that records the gradient."""
        if creating_graph():
            raise RuntimeError(
                "create_graph=True cannot go through a recorded cond or while_loop. Take the "
                "first gradient inside the branch or the body, or run the function eagerly."
            )
        assert isinstance(current, Recorder)
        return current

    @staticmethod
    def gradients(
        inside: Inside, seeds: Mapping[int, Tensor], forward: Block
    ) -> dict[Tensor, Tensor]:
        """Record a block's gradients. Those of leaves that it made itself have no reader."""
        made = set(forward.variables)
        found, _ = inside.gradients(seeds)
        return {x: g for x, g in found.items() if not (x.is_leaf and source_of(x) in made)}
