"""The gate: the kernel that decides, without the host, whether a call updates the parameters.

It stands between the pass that measures gradients and the update. It counts the calls of a window
of accumulation, and under a loss scaler it drops a window that had a non-finite gradient.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from dualopt.kernels.ir.nodes import Kernel, Level, Slot
from dualopt.kernels.ir.reductions import Squares, serial_sum
from dualopt.kernels.ir.trace import Value, isfinite, load, store, where


def cell(name: str, dtype: DType = FLOAT64, at: int = 0) -> Value:
    """Return one number that a row finds through the slot `name`."""
    return load(Slot(name, dtype), Level.TENSOR, at)


def scalar(value: float, dtype: DType, device: Device) -> Tensor:
    """Return a 0-d tensor, at once in either mode."""
    return Tensor(device.upload(np.array(value, dtype)), device)


class Window(NamedTuple):
    """An optimizer's open window: its calls so far, and whether one of them overflowed."""

    calls: Tensor
    dropped: Tensor


@dataclass(frozen=True, eq=False)
class LossScale:
    """The tensors through which a scaler and the gate speak."""

    scale: Tensor
    overflowed: Tensor
    """Whether a gradient was non-finite since the scaler's last update."""
    skipped: Tensor


SQUARES = Squares(cell("squares"), cell("shrunk squares"))
"""A tensor's sum of squares. Those of all tensors stand side by side."""
_ALL_SQUARES = Squares(*(serial_sum(part.node.attr) for part in SQUARES))

GLOBAL_NORM = Kernel("global_norm", (store(cell("global norm"), _ALL_SQUARES.root()),))
"""Its row is a clip, whose elements are the sums of squares of the gradients under it."""

CALLS, DROPPED = cell("calls", INT64), cell("dropped", BOOL)
UPDATES, CLOSED = cell("verdict", BOOL, 0), cell("verdict", BOOL, 1)
UNSCALE = where(cell("still scaled") != 0, 1 / cell("scale", FLOAT32).astype(FLOAT64), 1.0)


def closes(window: int) -> Value:
    """Return whether this call is its window's last. It must be read before the gate runs."""
    return window <= CALLS + 1


def gate(window: int, *, scaled: bool) -> Kernel:
    """Return the kernel whose one row has all the tensors' sums of squares as its elements."""
    dropped, stores = DROPPED, []
    if scaled:
        overflow, earlier = ~isfinite(_ALL_SQUARES.root()), cell("overflowed", BOOL)
        dropped = DROPPED | overflow
        stores = [store(earlier, earlier | overflow), store(cell("skipped", BOOL), dropped)]
    last = closes(window)
    stores += [store(UPDATES, last & ~dropped), store(CLOSED, last)]
    stores += [store(CALLS, where(last, 0, CALLS + 1)), store(DROPPED, dropped & ~last)]
    return Kernel("gate", tuple(stores))
