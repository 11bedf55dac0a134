"""Schedules that follow one smooth curve in the epoch t."""

import math

from dualopt import options
from dualopt.eager.arguments import checked
from dualopt.optimizer.lr.scheduler import LRScheduler


@checked
class ExponentialDecay(LRScheduler):
    """`learning_rate · gamma^t`.

    >>> schedule = optimizer.lr.ExponentialDecay(1.0, gamma=0.5)
    >>> [schedule.step(epoch) or round(schedule(), 4) for epoch in range(3)]
    [1.0, 0.5, 0.25]
    """

    def __init__(
        self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.gamma = options.real("gamma", gamma, above=0, at_most=1)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * math.pow(self.gamma, self.last_epoch)


@checked
class NaturalExpDecay(LRScheduler):
    """`learning_rate · exp(−gamma·t)`.

    >>> schedule = optimizer.lr.NaturalExpDecay(1.0, gamma=1.0)
    >>> [schedule.step(epoch) or round(schedule(), 4) for epoch in range(3)]
    [1.0, 0.3679, 0.1353]
    """

    def __init__(
        self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.gamma = options.real("gamma", gamma, at_least=0)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * math.exp(-self.gamma * self.last_epoch)


@checked
class InverseTimeDecay(LRScheduler):
    """`learning_rate / (1 + gamma·t)`.

    >>> schedule = optimizer.lr.InverseTimeDecay(1.0, gamma=1.0)
    >>> [schedule.step(epoch) or round(schedule(), 4) for epoch in range(4)]
    [1.0, 0.5, 0.3333, 0.25]
    """

    def __init__(
        self, learning_rate: float, gamma: float, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.gamma = options.real("gamma", gamma, at_least=0)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr / (1 + self.gamma * self.last_epoch)


@checked
class PolynomialDecay(LRScheduler):
    """`end_lr + (learning_rate − end_lr) · (1 − t/T)^power`, and `end_lr` from T on.

    T is `decay_steps`, or with `cycle` its first multiple that t has not passed.

    >>> schedule = optimizer.lr.PolynomialDecay(1.0, 2, end_lr=0.0, power=2.0)
    >>> [schedule.step(epoch) or round(schedule(), 4) for epoch in range(4)]
    [1.0, 0.25, 0.0, 0.0]
    """

    def __init__(
        self,
        learning_rate: float,
        decay_steps: int,
        end_lr: float = 0.0001,
        power: float = 1.0,
        cycle: bool = False,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.decay_steps = options.count("decay_steps", decay_steps)
        self.end_lr = options.rate("end_lr", end_lr)
        self.power = options.real("power", power, above=0)
        self.cycle = options.flag("cycle", cycle)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        spans = max(1, math.ceil(self.last_epoch / self.decay_steps)) if self.cycle else 1
        left = max(0.0, 1 - self.last_epoch / (spans * self.decay_steps))
        return self.end_lr + (self.base_lr - self.end_lr) * math.pow(left, self.power)


@checked
class LinearLR(LRScheduler):
    """`learning_rate` times a factor that goes straight from `start_factor` to `end_factor`.

    The factor arrives at epoch `total_steps`, and stays there.

    >>> schedule = optimizer.lr.LinearLR(1.0, 2, start_factor=0.5)
    >>> [schedule.step(epoch) or round(schedule(), 4) for epoch in range(4)]
    [0.5, 0.75, 1.0, 1.0]
    """

    def __init__(
        self,
        learning_rate: float,
        total_steps: int,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.total_steps = options.count("total_steps", total_steps)
        self.start_factor = options.real("start_factor", start_factor, above=0, at_most=1)
        self.end_factor = options.real("end_factor", end_factor, at_least=0, at_most=1)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        done = min(1.0, self.last_epoch / self.total_steps)
        return self.base_lr * (self.start_factor * (1 - done) + self.end_factor * done)
