"""Schedules that start with a straight rise."""

import math
from collections.abc import Mapping
from typing import Any

from dualopt import options
from dualopt.eager.arguments import checked
from dualopt.optimizer.lr.plateau import ReduceOnPlateau
from dualopt.optimizer.lr.scheduler import LRScheduler

_INNER = "LinearWarmup_LR"


@checked
class NoamDecay(LRScheduler):
    """`learning_rate / √d_model · min(1/√t, t / warmup_steps^1.5)` at epoch t.

    >>> schedule = optimizer.lr.NoamDecay(d_model=1, warmup_steps=4)
    >>> [schedule.step(epoch) or round(schedule(), 4) for epoch in range(6)]
    [0.0, 0.125, 0.25, 0.375, 0.5, 0.4472]
    """

    def __init__(
        self,
        d_model: int,
        warmup_steps: int,
        learning_rate: float = 1.0,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.d_model = options.real("d_model", d_model, above=0)
        self.warmup_steps = options.real("warmup_steps", warmup_steps, above=0)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        t, peak = self.last_epoch, self.warmup_steps
        shape = t / math.pow(peak, 1.5) if t < peak else 1 / math.sqrt(t)
        return self.base_lr / math.sqrt(self.d_model) * shape


@checked
class LinearWarmup(LRScheduler):
    """`start_lr + (end_lr − start_lr) · t / warmup_steps`, then `learning_rate`.

    A scheduler given as `learning_rate` is stepped by this one, to epoch `t − warmup_steps`, and
    its state is part of this one's.

    >>> schedule = optimizer.lr.LinearWarmup(optimizer.lr.StepDecay(1.0, 1), 2, 0.0, 1.0)
    >>> [schedule.step(epoch) or round(schedule(), 4) for epoch in range(4)]
    [0.0, 0.5, 1.0, 0.1]
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        warmup_steps: int,
        start_lr: float,
        end_lr: float,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        if isinstance(learning_rate, ReduceOnPlateau):
            raise TypeError("LinearWarmup cannot step a ReduceOnPlateau: it has no metric to pass")
        if not isinstance(learning_rate, LRScheduler):
            learning_rate = options.rate("learning_rate", learning_rate)
        self.learning_rate = learning_rate
        self.warmup_steps = options.count("warmup_steps", warmup_steps)
        self.start_lr = options.rate("start_lr", start_lr)
        self.end_lr = options.real("end_lr", end_lr, at_least=self.start_lr)
        super().__init__(self.start_lr, last_epoch, verbose)

    def get_lr(self) -> float:
        if self.last_epoch < self.warmup_steps:
            done = self.last_epoch / self.warmup_steps
            return self.start_lr + (self.end_lr - self.start_lr) * done
        if not isinstance(self.learning_rate, LRScheduler):
            return self.learning_rate
        self.learning_rate.step(self.last_epoch - self.warmup_steps)
        return self.learning_rate()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if isinstance(self.learning_rate, LRScheduler):
            state[_INNER] = self.learning_rate.state_dict()
        return state

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not isinstance(self.learning_rate, LRScheduler):
            super().set_state_dict(state_dict)
            return
        own = self._checked_state(state_dict, _INNER)
        self.learning_rate.set_state_dict(state_dict[_INNER])  # the last thing that can fail
        vars(self).update(own)
