"""The tensors whose values reach the host while a function is recorded."""

from functools import partial

from dualopt.eager.origins import described
from dualopt.eager.tensor import Memory, Tensor, tick
from dualopt.graph.instruction import Line, users_line
from dualopt.jit.guards import Guard


def _bytes(tensor: Tensor) -> bytes:
    # The bytes and not the time of the last write: DLPack lets others write unseen.
    return tensor._device.download(tensor._data).tobytes()


def _unknown_error(tensor: Tensor) -> RuntimeError:
    return RuntimeError(
        f"this to_static function changes {described(tensor)} and then reads its values, which are "
        "known only when the program runs. Branch with static.nn.cond, choose between values with "
        "where(), or read them after the call."
    )


class ValueLog:
    """Guards each tensor that was read, so that other values have the function recorded again."""

    def __init__(self) -> None:
        self.guards: dict[Tensor, Guard] = {}
        self._shared: dict[Tensor, Line] = {}
        self._after_a_step: list[Tensor] = []
        self._last_read: dict[Tensor, int] = {}

    def reads(self, tensor: Tensor, *, written: bool, stepped: bool, shares: bool) -> None:
        """Note that the host gets a copy of the values, or `shares` their memory."""
        if written:
            raise _unknown_error(tensor)
        self._last_read[tensor] = tick()
        line = users_line()
        if tensor not in self.guards:
            what = f"the value of {described(tensor)}, read at {line}"
            self.guards[tensor] = Guard(partial(_bytes, tensor), _bytes(tensor), what)
        if shares:
            self._shared[tensor] = line
        if stepped:
            self._after_a_step.append(tensor)

    def check_unwritten(self, since: int, written: dict[Memory, int]) -> None:
        """Raise if a loop that began at `since` reads a tensor that its own body may change."""
        for tensor, time in self._last_read.items():
            if time > since and tensor._memory in written:
                raise _unknown_error(tensor)

    def unsure(self, written: dict[Memory, int]) -> list[Guard]:
        """Return the guards to check after a run too, since a step does not list its own state."""
        return [self.guards[t] for t in self._after_a_step if t._memory not in written]

    def check_shared(self, written: dict[Memory, int]) -> None:
        """Raise if memory that was exported is changed, by the program or by whoever took it."""
        for tensor, line in self._shared.items():
            if tensor._memory in written or _bytes(tensor) != self.guards[tensor].value:
                raise RuntimeError(
                    f"this to_static function exports {described(tensor)} through DLPack, at "
                    f"{line}, and also changes it, so the exported values would be out of date. "
                    "Export it outside the function."
                )
