"""The op `fused_update`: a whole step, so that no optimizer knows which mode it is in."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from dualopt.eager.op import Op
from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call, Joinable, Prepared
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Array
from dualopt.optimizer.step.custody import Custody
from dualopt.optimizer.step.gate import UNSCALED, Scaling


@dataclass(eq=False, slots=True)
class Update:
    """The attribute of a `fused_update` op, whose inputs are these parameters' gradients."""

    custody: Custody
    parameters: Sequence[Tensor]
    optimizer: object
    """Kept alive for its rule, for as long as a program holds the op."""
    scaling: Scaling = UNSCALED

    def __str__(self) -> str:
        names = ", ".join(repr(getattr(p, "name", "tensor")) for p in self.parameters)
        return f"{self.custody.engine.definition.name}({names})"


def _written(*gradients: Tensor, update: Update) -> Sequence[Tensor]:
    parameters, scale = update.parameters, update.scaling.loss_scale
    if parameters is not update.custody.engine.groups.parameters:
        parameters = update.custody.written(parameters)
    return parameters if scale is None else [*parameters, scale.overflowed, scale.skipped]


def _fused_update(device: Device, out: None, *gradients: Array, update: Update) -> None:
    update.custody.step(device, update.parameters, list(gradients), update.scaling)


class _BoundUpdate(Prepared):
    """A recorded update. In a steady run, its launches join those of the ops around it."""

    def __init__(self, device: Device, out: None, *gradients: Array, update: Update) -> None:
        self._custody, self._engine = update.custody, update.custody.engine
        self._arguments = device, update.parameters, list(gradients), update.scaling
        self._whole_step = partial(update.custody.step, *self._arguments)
        self.lock = self._engine.lock

    def prepare(self) -> Call:
        if self._custody.engine is not self._engine:
            return self._whole_step
        try:
            launches = self._custody.prepare(*self._arguments)
        except (ValueError, TypeError):  # the step raises it again in its turn, as in eager mode
            return self._whole_step
        return launches if isinstance(launches, Joinable) else self._whole_step

    def __call__(self) -> None:
        self._whole_step()


FUSED_UPDATE = Op(
    "fused_update",
    forward=_fused_update,
    bind=_BoundUpdate,
    writes=_written,
    trains=True,
)
