"""What the gradients of recorded branches and loops share."""

from collections.abc import Mapping, Sequence

from dualopt.eager.dispatch import Mode
from dualopt.eager.origins import Origin, graph_behind
from dualopt.eager.regions import Inside, Region
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import creating_graph, running_walk
from dualopt.graph.instruction import Block
from dualopt.graph.recorder import Recorder
from dualopt.graph.variable import source_of


def retained_error() -> RuntimeError:
    """Return the error for a block's own tensor that is to keep a gradient from outside."""
    return RuntimeError(
        "retain_grads() was called inside a recorded branch or loop, but the gradient is taken "
        "outside it. Call it on a result of the cond or while_loop, or use register_hook()."
    )


class Recorded(Region):
    """A recorded branch or loop. Its gradient is another, with a block for each of `insides`."""

    def __init__(self, insides: Sequence[Inside]) -> None:
        super().__init__()
        self.insides = insides

    def _graphs(self) -> list[tuple[list[Tensor], list[Origin]]]:
        return [graph_behind(inside.results.values(), inside.since) for inside in self.insides]

    def sources(self) -> list[Tensor]:
        return [tensor for outside, _ in self._graphs() for tensor in outside]

    def uses(self) -> Sequence[Tensor]:
        origins = (origin for _, origins in self._graphs() for origin in origins)
        return [*self.sources(), *(tensor for origin in origins for tensor in origin.uses())]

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
        if not made.isdisjoint(map(source_of, running_walk().retained or ())):
            raise retained_error()
        return {x: g for x, g in found.items() if not (x.is_leaf and source_of(x) in made)}
