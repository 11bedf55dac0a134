"""Schedules that hold a rate and change it at given epochs."""

from bisect import bisect_right
from collections.abc import Sequence

from dualopt import options
from dualopt.eager.arguments import checked
from dualopt.optimizer.lr.scheduler import LRScheduler


@checked
class StepDecay(LRScheduler):
    """`learning_rate · gamma^⌊t / step_size⌋` at epoch t.

    >>> schedule = optimizer.lr.StepDecay(1.0, step_size=2, gamma=0.5)
    >>> [schedule.step(epoch) or round(schedule(), 4) for epoch in range(5)]
    [1.0, 1.0, 0.5, 0.5, 0.25]
    """

    def __init__(
        self,
        learning_rate: float,
        step_size: int,
        gamma: float = 0.1,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.step_size = options.count("step_size", step_size)
        self.gamma = options.real("gamma", gamma, at_least=0, at_most=1)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * self.gamma ** int(self.last_epoch // self.step_size)


@checked
class MultiStepDecay(LRScheduler):
    """`learning_rate · gamma^k`, where k milestones have been reached.

    >>> schedule = optimizer.lr.MultiStepDecay(1.0, milestones=[1, 3], gamma=0.5)
    >>> [schedule.step(epoch) or round(schedule(), 4) for epoch in range(4)]
    [1.0, 0.5, 0.5, 0.25]
    """

    def __init__(
        self,
        learning_rate: float,
        milestones: Sequence[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.milestones = options.rising("milestones", milestones)
        self.gamma = options.real("gamma", gamma, at_least=0, at_most=1)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * self.gamma ** bisect_right(self.milestones, self.last_epoch)


@checked
class PiecewiseDecay(LRScheduler):
    """`values[k]`, where k boundaries have been reached.

    >>> schedule = optimizer.lr.PiecewiseDecay([1, 3], [1.0, 0.5, 0.1])
    >>> [schedule.step(epoch) or round(schedule(), 4) for epoch in range(4)]
    [1.0, 0.5, 0.5, 0.1]
    """

    def __init__(
        self,
        boundaries: Sequence[int],
        values: Sequence[float],
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.boundaries = options.rising("boundaries", boundaries)
        self.values = options.each("values", values, options.rate)
        if len(self.values) != len(self.boundaries) + 1:
            raise ValueError(
                f"values must have {len(self.boundaries) + 1} items, one more than boundaries, "
                f"got {self.values}"
            )
        super().__init__(self.values[0], last_epoch, verbose)

    def get_lr(self) -> float:
        return self.values[bisect_right(self.boundaries, self.last_epoch)]
