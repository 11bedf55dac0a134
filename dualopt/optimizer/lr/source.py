"""An optimizer's learning rate: a number, a tensor or a scheduler, read anew for each step."""

from typing import TypeAlias

from dualopt.eager.tensor import Tensor
from dualopt.kernels.cpu.device import CPU
from dualopt.optimizer.lr.scheduler import LRScheduler
from dualopt.options import RATE

Rate: TypeAlias = float | Tensor | LRScheduler


class RateSource:
    """Holds the rate, for all that steps on one optimizer's behalf."""

    def __init__(self, rate: Rate) -> None:
        self.set(rate)

    def set(self, rate: Rate) -> None:
        """Take the rate from somewhere else, from the next step on."""
        self.given = rate if isinstance(rate, LRScheduler) else RATE.checked("learning_rate", rate)

    @property
    def scheduler(self) -> LRScheduler | None:
        """The scheduler, if there is one."""
        return self.given if isinstance(self.given, LRScheduler) else None

    def current(self) -> float | Tensor:
        """Return the rate of the next step."""
        if type(self.given) is float:
            return self.given
        if isinstance(self.given, LRScheduler):
            return RATE.checked("the scheduler's learning rate", self.given())
        if isinstance(self.given, Tensor) and self.given._device is CPU:
            RATE.checked("learning_rate", self.given)  # a GPU's would need a wait
        return self.given
