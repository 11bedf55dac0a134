"""What a recording assumes of the tensors that it met, and of their gradients."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from operator import attrgetter, is_

from dualopt.eager.dispatch import EAGER
from dualopt.eager.sparse import rows_among
from dualopt.eager.tensor import Revision, Tensor
from dualopt.graph.variable import Variable
from dualopt.jit.clearing import has_had_gradient
from dualopt.jit.recorder import Capturer

_is_frozen = attrgetter("stop_gradient")
_kind = attrgetter("_dtype", "_device", "_memory.conversions")  # the last, for a detached one


class UsedTensors:
    """The dtypes, devices and `stop_gradient` of the outside tensors that a function used.

    Args:
        used: Those that its ops read, and those that it gives gradients.
        stand_ins: The tensor that each feed stood for while it was recorded.
    """

    def __init__(
        self, recorder: Capturer, used: Iterable[Tensor], stand_ins: Mapping[Tensor, Tensor]
    ) -> None:
        if any(t.stop_gradient != was for t, was in recorder.frozen_when_written.items()):
            raise RuntimeError(
                "a to_static function froze or unfroze a parameter after a step on it, which its "
                "later runs would not repeat. Do that outside it, or use detach()."
            )
        read = (*used, *recorder.attributes.tensors, *recorder.values.guards)
        met = dict.fromkeys([*read, *recorder.incoming, *recorder.read_as_zeros])
        self._tensors = [tensor for tensor in met if not isinstance(tensor, Variable)]
        self._kinds, self._revision = list(map(_kind, self._tensors)), Revision.number
        self._frozen = [recorder.frozen_before.get(t, t.stop_gradient) for t in self._tensors]
        before = [*zip(self._tensors, self._frozen, strict=True)]
        before += [(feed, tensor.stop_gradient) for feed, tensor in stand_ins.items()]
        self.flipped = {t: t.stop_gradient for t, was in before if t.stop_gradient != was}
        """The new `stop_gradient` of each tensor or feed that the function froze or unfroze."""

    def hold(self) -> bool:
        """Return whether the tensors are as the recording found them."""
        if self._revision != (revision := Revision.number):
            if list(map(_kind, self._tensors)) != self._kinds:
                return False
            self._revision = revision
        return self._frozen == list(map(_is_frozen, self._tensors))


class IncomingGradients:
    """The eager gradients that a function reads: which were absent, sparse, or cleared to zeros.

    Each method takes the call's tensor for each of `arguments`, which are the program's feeds.
    """

    def __init__(self, recorder: Capturer, arguments: Sequence[Tensor]) -> None:
        self._arguments, self._leaves = arguments, list(recorder.incoming)
        self._absent = [feed is None for feed in recorder.incoming.values()]
        self._sparse = {at for at, t in enumerate(self._leaves) if t in recorder.incoming_rows}
        self._read_as_zeros = recorder.read_as_zeros
        asked = (*recorder.incoming, *recorder.read_as_zeros)
        self.of_arguments = any(isinstance(leaf, Variable) for leaf in asked)
        """Whether any of them is an argument's gradient."""

    def _outside(self, leaves: list[Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
        if not self.of_arguments:
            return leaves
        actual = dict(zip(self._arguments, tensors, strict=True))
        return list(map(actual.get, leaves, leaves))

    def current(self, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        """Return the gradients as a call finds them."""
        return EAGER.gradients(self._outside(self._leaves, tensors))

    def hold(self, tensors: Sequence[Tensor]) -> bool:
        """Return whether a call finds gradients of the kinds that the recording found."""
        if self._read_as_zeros:
            leaves = self._outside(list(self._read_as_zeros), tensors)
            if list(map(has_had_gradient, leaves)) != list(self._read_as_zeros.values()):
                return False
        found = self.current(tensors)
        absent = list(map(is_, found, repeat(None)))
        return absent == self._absent and rows_among(found).keys() == self._sparse
