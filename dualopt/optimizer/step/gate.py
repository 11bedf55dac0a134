"""The gate: the kernel that decides, without the host, whether a call updates the parameters.

It stands between the pass that measures gradients and the update. It counts the calls of an
accumulation, and under a loss scaler it drops an accumulation that had a non-finite gradient.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT64
from dualopt.kernels.ir.access import store
from dualopt.kernels.ir.nodes import Kernel, Slot
from dualopt.kernels.ir.reductions import Squares, serial_sum
from dualopt.kernels.ir.trace import Value, isfinite, where
from dualopt.optimizer.state.store import scalar
from dualopt.optimizer.step import slots
from dualopt.optimizer.step.slots import cell


class GateState(NamedTuple):
    """What an optimizer's gate remembers from call to call."""

    calls: Tensor
    """How many calls the open accumulation has had."""
    dropped: Tensor
    """Whether one of them overflowed."""
    unscale_overflowed: Tensor
    """Whether the last `unscale_` overflowed. The step on those gradients reads and clears it."""

    @classmethod
    def new(cls, device: Device) -> Self:
        """Return the state before any call."""
        return cls(*(scalar(0, slot.dtype, device) for slot in _OWN_SLOTS))

    def by_slot(self) -> dict[Slot, Tensor]:
        """Return the tensors, by the slots in which the gate finds them."""
        return dict(zip(_OWN_SLOTS, self, strict=True))


_OWN_SLOTS = (slots.CALLS, slots.DROPPED, slots.UNSCALE_OVERFLOWED)


@dataclass(frozen=True, eq=False)
class LossScale:
    """The tensors that a loss scaler shares with the gate."""

    scale: Tensor
    overflowed: Tensor
    """Whether a gradient was non-finite since the scaler's last update."""
    skipped: Tensor

    def __post_init__(self) -> None:
        self.scale._memory.holds_loss_scale = True

    def by_slot(self) -> dict[Slot, Tensor]:
        """Return the tensors, by the slots in which the gate finds them."""
        return {
            slots.SCALE: self.scale,
            slots.OVERFLOWED: self.overflowed,
            slots.SKIPPED: self.skipped,
        }


class Scaling(NamedTuple):
    """How one step's gradients are scaled."""

    loss_scale: LossScale | None = None
    still_scaled: bool = True
    """False once `unscale_` has divided them."""


UNSCALED = Scaling()

SQUARES = Squares(cell(slots.SQUARES), cell(slots.SHRUNK_SQUARES))
"""A gradient's sum of squares."""
_TOTALS = Squares(serial_sum(slots.SQUARES), serial_sum(slots.SHRUNK_SQUARES))
_NORM = _TOTALS.root()

GLOBAL_NORM = Kernel("global_norm", (store(cell(slots.GLOBAL_NORM), _NORM),))
"""Computes one global norm for each clip, from its tensors' sums of squares."""
TOTALS = Kernel(
    "totals",
    (store(cell(slots.TOTAL), _TOTALS.plain), store(cell(slots.SHRUNK_TOTAL), _TOTALS.shrunk)),
)
"""Adds up each clip's sums of squares, for an exchange that comes before the root."""

CALLS, DROPPED = cell(slots.CALLS), cell(slots.DROPPED)
UPDATES, CLOSED = cell(slots.UPDATES), cell(slots.CLOSED)
SOUND = cell(slots.FAULT) == 0
_STILL_SCALED = cell(slots.STILL_SCALED) != 0
UNSCALE = where(_STILL_SCALED, 1 / cell(slots.SCALE).astype(FLOAT64), 1.0)


def closes(accumulate_steps: int) -> Value:
    """Return whether this call is its accumulation's last. It must be read before the gate runs."""
    return accumulate_steps <= CALLS + 1


def keeping_norm(*, of_clip: bool, accumulates: bool) -> Kernel:
    """Return the kernel that keeps an update's norm: a global clip's, or that of all tensors."""
    kept, norm = cell(slots.LAST_NORM), cell(slots.GLOBAL_NORM) if of_clip else _NORM
    return Kernel("last_norm", (store(kept, where(CLOSED, norm, kept) if accumulates else norm),))


def gate(accumulate_steps: int, *, scaled: bool) -> Kernel:
    """Return the gate. It runs once, with all tensors' sums of squares as its elements."""
    unscale_overflowed, stores = cell(slots.UNSCALE_OVERFLOWED), []
    if scaled:
        # After `unscale_`, a clip may have made the gradients finite again.
        overflow = ~isfinite(_NORM) | (unscale_overflowed & ~_STILL_SCALED)
        dropped, earlier = DROPPED | overflow, cell(slots.OVERFLOWED)
        stores = [store(earlier, earlier | overflow), store(cell(slots.SKIPPED), dropped)]
    else:  # the optimizer's own `step()` may follow `unscale_`
        dropped = DROPPED | unscale_overflowed
    last = closes(accumulate_steps)
    stores += [store(unscale_overflowed, False)]
    stores += [store(UPDATES, last & ~dropped), store(CLOSED, last)]
    stores += [store(CALLS, where(last, 0, CALLS + 1)), store(DROPPED, dropped & ~last)]
    kept = (Value(s.target) for s in stores)
    sound = (
        store(old, where(SOUND, Value(s.value), old)) for old, s in zip(kept, stores, strict=True)
    )
    return Kernel("gate", tuple(sound))
