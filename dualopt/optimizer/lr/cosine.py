"""Schedules made of half cosine waves."""

import math

from dualopt import options
from dualopt.eager.arguments import checked
from dualopt.optimizer.lr.scheduler import LRScheduler


def along_cosine(start: float, end: float, done: float) -> float:
    """Return the point of a half wave that is `start` where `done` is 0, and `end` at 1."""
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2


@checked
class CosineAnnealingDecay(LRScheduler):
    """`eta_min + (learning_rate − eta_min) · (1 + cos(π·t / T_max)) / 2` at epoch t.

    Past `T_max` the wave goes on, so the rate rises again.

    >>> schedule = optimizer.lr.CosineAnnealingDecay(1.0, T_max=3)
    >>> [schedule.step(epoch) or round(schedule(), 4) for epoch in range(5)]
    [1.0, 0.75, 0.25, 0.0, 0.25]
    """

    def __init__(
        self,
        learning_rate: float,
        T_max: int,  # noqa: N803
        eta_min: float = 0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.T_max = options.count("T_max", T_max)
        self.eta_min = options.rate("eta_min", eta_min)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return along_cosine(self.base_lr, self.eta_min, self.last_epoch / self.T_max)


@checked
class CosineAnnealingWarmRestarts(LRScheduler):
    """`eta_min + (learning_rate − eta_min) · (1 + cos(π·s / T)) / 2`, s epochs into a period of T.

    The first period has `T_0` epochs, and each is `T_mult` times as long as the one before.

    >>> schedule = optimizer.lr.CosineAnnealingWarmRestarts(1.0, T_0=2, T_mult=2)
    >>> [schedule.step(epoch) or round(schedule(), 4) for epoch in range(7)]
    [1.0, 0.5, 1.0, 0.8536, 0.5, 0.1464, 1.0]
    """

    def __init__(
        self,
        learning_rate: float,
        T_0: int,  # noqa: N803
        T_mult: int = 1,  # noqa: N803
        eta_min: float = 0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.T_0 = options.count("T_0", T_0)
        self.T_mult = options.count("T_mult", T_mult)
        self.eta_min = options.rate("eta_min", eta_min)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        period = self.T_0
        since = self.last_epoch % period if self.T_mult == 1 else self.last_epoch
        while since >= period:
            since, period = since - period, period * self.T_mult
        return along_cosine(self.base_lr, self.eta_min, since / period)
