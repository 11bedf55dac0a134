"""Leaving attributes as an eager call does, with this run's tensors in the places of variables."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dualopt.eager.ops.operands import as_tensor
from dualopt.eager.shapes import FreeDim
from dualopt.eager.tensor import Tensor
from dualopt.graph.nests import Outline, flatten, rebuild
from dualopt.graph.variable import Variable
from dualopt.jit.attributes import AttributeLog, Change


class _Size(NamedTuple):
    """A free size, which a run fetches as a tensor and leaves as a number."""

    tensor: Tensor


class _Computed(NamedTuple):
    """A nest that holds variables or free sizes."""

    outline: Outline
    leaves: list[Any]

    def given(self, actual: Mapping[Tensor, Tensor]) -> Any:
        def value(leaf: Any) -> Any:
            if isinstance(leaf, _Size):
                return actual[leaf.tensor].item()
            return actual[leaf] if isinstance(leaf, Variable) else leaf

        return rebuild(self.outline, map(value, self.leaves))


class Changes:
    """What each run does to attributes and their containers. Make it while still recording.

    Args:
        changes: What the function did to objects that were there before it.
        given: What it gave to objects that it made. Only what is computed is given again.
    """

    def __init__(
        self, log: AttributeLog, changes: Iterable[Change], given: Iterable[Change]
    ) -> None:
        self.variables: list[Tensor] = []
        """What a run must fetch for them."""
        self._changes = list(map(self._prepared, changes))
        for change in self._changes:
            kept = tuple(x for x in change.values if not isinstance(x, _Computed))
            log.watch(kept, "a container that the function put in an attribute")
        for change in map(self._prepared, given):
            if any(isinstance(x, _Computed) for x in change.values):
                self._changes.append(change)

    def _prepared(self, change: Change) -> Change:
        return Change(change.apply, tuple(map(self._template, change.values)))

    def _template(self, value: Any) -> Any:
        leaves: list[Any] = []
        outline = flatten(value, leaves)
        leaves = [_Size(as_tensor(x)) if isinstance(x, FreeDim) else x for x in leaves]
        tensors = (x.tensor if isinstance(x, _Size) else x for x in leaves)
        variables = [x for x in tensors if isinstance(x, Variable)]
        self.variables += variables
        return _Computed(outline, leaves) if variables else value

    def make(self, actual: Mapping[Tensor, Tensor]) -> None:
        """Make the changes, given the tensor for each of `variables`."""
        for apply, values in self._changes:
            apply(*[x.given(actual) if type(x) is _Computed else x for x in values])
