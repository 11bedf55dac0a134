"""Schedules that take their factor from a function of the epoch."""

from collections.abc import Callable

from dualopt import options
from dualopt.eager.arguments import checked
from dualopt.optimizer.lr.scheduler import LRScheduler


@checked
class LambdaDecay(LRScheduler):
    """`learning_rate · lr_lambda(t)` at epoch t.

    >>> schedule = optimizer.lr.LambdaDecay(1.0, lambda t: 1 / (t + 1))
    >>> [schedule.step(epoch) or round(schedule(), 4) for epoch in range(3)]
    [1.0, 0.5, 0.3333]
    """

    def __init__(
        self,
        learning_rate: float,
        lr_lambda: Callable[[int], float],
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.lr_lambda = options.function("lr_lambda", lr_lambda)
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        return self.base_lr * self.lr_lambda(self.last_epoch)


@checked
class MultiplicativeDecay(LRScheduler):
    """`learning_rate · lr_lambda(1) · … · lr_lambda(t)` at epoch t.

    >>> schedule = optimizer.lr.MultiplicativeDecay(1.0, lambda t: 1 / (t + 1))
    >>> [schedule.step(epoch) or round(schedule(), 4) for epoch in range(3)]
    [1.0, 0.5, 0.1667]
    """

    def __init__(
        self,
        learning_rate: float,
        lr_lambda: Callable[[int], float],
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.lr_lambda = options.function("lr_lambda", lr_lambda)
        # An epoch and its product, so that a step costs one call of lr_lambda and not t calls.
        self._known = 0, 1.0
        super().__init__(learning_rate, last_epoch, verbose)

    def get_lr(self) -> float:
        target = int(self.last_epoch)
        done, product = self._known if self._known[0] <= target else (0, 1.0)
        for epoch in range(done + 1, target + 1):
            product *= float(self.lr_lambda(epoch))
        self._known = target, product
        return self.base_lr * product
