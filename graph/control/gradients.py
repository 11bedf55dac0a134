"""How gradients pass in and out of blocks: a dense one as itself, a sparse one as its rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from dualopt.eager.shapes import Spec
from dualopt.eager.sparse import SOMETIMES_DENSE, Held, Rows, from_rows
from dualopt.eager.tensor import Tensor
from dualopt.graph.absent import no_gradient
from dualopt.graph.control.forms import spec_of
from dualopt.kernels.dtypes import INT64


@dataclass(eq=False)
class Passage:
    """The tensors whose gradients pass, each with whether its gradient is sparse."""

    is_sparse: dict[Tensor, bool]

    @classmethod
    def of(cls, found: Iterable[Mapping[Tensor, Held]]) -> "Passage":
        """Return the passage that takes the gradients of each of several blocks."""
        kinds: dict[Tensor, set[bool]] = {}
        for gradients in found:
            for tensor, held in gradients.items():
                kinds.setdefault(tensor, set()).update([len(held) > 1] if held else [])
        if any(len(kind) > 1 for kind in kinds.values()):
            raise ValueError(SOMETIMES_DENSE)
        return cls({tensor: True in kind for tensor, kind in kinds.items()})

    @property
    def specs(self) -> list[Spec]:
        """The forms of the variables that hold the gradients."""
        return [spec for tensor in self.is_sparse for spec in self._specs(tensor, None)]

    def _specs(self, tensor: Tensor, rows: int | None) -> list[Spec]:
        if not self.is_sparse[tensor]:
            return [spec_of(tensor) if rows is None else Spec(tensor._shape, tensor._dtype)]
        return [Spec((rows,), INT64), Spec((rows, tensor._shape[1]), tensor._dtype)]

    def packed(self, gradients: Mapping[Tensor, Held]) -> list[Tensor]:
        """Return a variable for each of `specs`. This records the absence of missing gradients."""
        return [
            part
            for tensor in self.is_sparse
            for part in gradients.get(tensor) or map(no_gradient, self._specs(tensor, 0))
        ]

    def unpacked(self, variables: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """Return each tensor's gradient, given a variable for each of `specs`."""
        rest = iter(variables)
        return {
            tensor: from_rows(Rows(next(rest), next(rest)), tensor._shape) if sparse else next(rest)
            for tensor, sparse in self.is_sparse.items()
        }
