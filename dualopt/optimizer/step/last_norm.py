"""The op `grad_norm`, which reads the last update's global norm in its turn, in either mode."""

import math

from dualopt.eager.dispatch import apply_write
from dualopt.eager.op import Op
from dualopt.eager.ops.creation import clone
from dualopt.eager.tensor import Tensor
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT64
from dualopt.kernels.launch import Array
from dualopt.optimizer.state.store import scalar
from dualopt.optimizer.step.custody import Custody


def _read(device: Device, out: None, norm: Array, *, custody: Custody) -> None:
    device.write(norm, custody.engine.grad_norm()._data)


GRAD_NORM = Op("grad_norm", forward=_read, writes=lambda norm, custody: [norm], trains=True)


def last_norm(custody: Custody) -> Tensor:
    """Return the norm now, or record its reading."""
    if not (parameters := custody.engine.groups.parameters):
        raise RuntimeError("this optimizer has no parameters yet: call minimize() first")
    norm = scalar(math.nan, FLOAT64, custody.engine.placement.whole(parameters[0])._device)
    apply_write(GRAD_NORM, [norm], custody=custody)
    return clone(norm)
