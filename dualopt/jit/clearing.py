"""What a captured call leaves of the gradients that it clears: a `.grad` of zeros, or of None.

That depends on whether there has been a gradient. In a program that branches only a run knows, so
there the clearing is an op, which reports to the call.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TypeVar

from dualopt.eager.dispatch import apply_write
from dualopt.eager.op import Op
from dualopt.eager.sparse import parts_of
from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Array
from dualopt.kernels.settings import Scope, Setting

_Result = TypeVar("_Result")


def has_had_gradient(tensor: Tensor) -> bool:
    """Return whether an eager tensor's `.grad` reads as zeros once it is cleared."""
    return tensor._grad is not None or tensor._cleared is not False


@dataclass(frozen=True, eq=False)
class Clearing:
    """The attribute of a `clear_grad` op."""

    leaves: Sequence[Tensor]
    with_gradient: Sequence[Tensor]
    """Those that have a gradient from the program. These gradients are the op's inputs."""
    set_to_zero: bool

    def make(self, actual: Mapping[Tensor, Tensor]) -> None:
        """Clear the eager tensors."""
        with_gradient = set(self.with_gradient)
        for leaf in self.leaves:
            tensor = actual.get(leaf, leaf)
            had_one = leaf in with_gradient or has_had_gradient(tensor)
            tensor._grad, tensor._cleared = None, self.set_to_zero and had_one

    def __str__(self) -> str:
        return f"<{len(self.leaves)} tensors>"


_reports: Setting[list[Clearing] | None] = Setting("clearings", None)


def _report(device: Device, out: None, *gradients: Array, clearing: Clearing) -> None:
    if (reports := _reports.get()) is not None:
        reports.append(clearing)


def _partly(present: Sequence[bool], clearing: Clearing) -> dict[str, Clearing]:
    with_gradient = list(compress(clearing.with_gradient, present))
    return {"clearing": replace(clearing, with_gradient=with_gradient)}


_CLEAR = Op(
    "clear_grad", forward=_report, writes=lambda *x, clearing: (), partly=_partly, trains=True
)


class Clearings:
    """All that a recording clears."""

    def __init__(self) -> None:
        self.certain: dict[Tensor, bool | None] = {}
        """Whether each leaf's `.grad` reads as zeros. None: if it has had a gradient."""
        self.reported: dict[Tensor, None] = {}
        """The leaves that ops clear after that."""

    @property
    def leaves(self) -> list[Tensor]:
        """Each leaf that a run may clear."""
        return [*self.certain, *self.reported]

    def record(
        self, leaves: Sequence[Tensor], gradients: Mapping[Tensor, Tensor], *, set_to_zero: bool
    ) -> None:
        """Record the op that clears some leaves, of which some have `gradients`."""
        self.reported.update(dict.fromkeys(leaves))
        with_gradient = [leaf for leaf in leaves if set_to_zero and leaf in gradients]
        inputs = [parts_of(gradients[leaf])[0] for leaf in with_gradient]
        apply_write(_CLEAR, inputs, clearing=Clearing(leaves, with_gradient, set_to_zero))

    def around(self, run: Callable[[], _Result], actual: Mapping[Tensor, Tensor]) -> _Result:
        """Make a run, and clear eager tensors as it did. `actual` has those of the arguments."""
        if not self.reported:
            result = run()
            self._make_certain(actual)
            return result
        reports: list[Clearing] = []
        try:
            with Scope((_reports, reports)):
                result = run()
            self._make_certain(actual)
        finally:  # or the next call would use again what a step has used before an error
            for report in reports:
                report.make(actual)
        return result

    def _make_certain(self, actual: Mapping[Tensor, Tensor]) -> None:
        for leaf, zeros in self.certain.items():
            tensor = actual.get(leaf, leaf)
            tensor._cleared = has_had_gradient(tensor) if zeros is None else zeros
            tensor._grad = None
