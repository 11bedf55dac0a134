"""The schedule that follows a metric."""

import math
from functools import partial
from typing import Any

import numpy as np

from dualopt import options
from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.optimizer.lr.scheduler import LRScheduler


def _metric(given: Any) -> float:
    if isinstance(given, Tensor | np.ndarray | np.generic):
        if given.size != 1:
            raise ValueError(f"metrics must hold one value, got shape {tuple(given.shape)}")
        given = given.item()
    if isinstance(given, bool) or not isinstance(given, int | float):
        raise TypeError(f"metrics must be a number or a one-element tensor, got {given!r}")
    return float(given)


@checked
class ReduceOnPlateau(LRScheduler):
    """`max(rate · factor, min_lr)` once more than `patience` epochs in a row bring no improvement.

    Args:
        mode: Whether a lower (`"min"`) or a higher (`"max"`) metric is better.
        threshold, threshold_mode: An improvement must beat the best by `threshold` (`"abs"`), or by
            `threshold · best` (`"rel"`). A metric that is not finite never does.
        cooldown: How many epochs after a reduction are not looked at.
        epsilon: A reduction of this much or less is not made.

    >>> schedule = optimizer.lr.ReduceOnPlateau(1.0, factor=0.5, patience=1)
    >>> [schedule.step(loss) or schedule() for loss in (3.0, 2.0, 2.0, dualopt.to_tensor(2.5))]
    [1.0, 1.0, 1.0, 0.5]
    """

    _state_checks = LRScheduler._state_checks | {
        "best": lambda name, best: None if best is None else options.real(name, best),
        "num_bad_epochs": partial(options.count, at_least=0),
        "cooldown_counter": partial(options.count, at_least=0),
    }

    def __init__(
        self,
        learning_rate: float,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0,
        epsilon: float = 1e-8,
        verbose: bool = False,
    ) -> None:
        self.mode = options.one_of("mode", str(mode).lower(), "min", "max")
        self.factor = options.real("factor", factor, at_least=0, below=1)
        self.patience = options.count("patience", patience, at_least=0)
        self.threshold = options.real("threshold", threshold, at_least=0)
        self.threshold_mode = options.one_of(
            "threshold_mode", str(threshold_mode).lower(), "rel", "abs"
        )
        self.cooldown = options.count("cooldown", cooldown, at_least=0)
        self.min_lr = options.rate("min_lr", min_lr)
        self.epsilon = options.real("epsilon", epsilon, at_least=0)
        super().__init__(learning_rate, verbose=verbose)

    def _start(self) -> None:
        self.best: float | None = None
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0

    def get_lr(self) -> float:
        return self.last_lr

    def step(self, metrics: float | Tensor, epoch: float | None = None) -> None:  # type: ignore[override]
        """Take an epoch's metric, a number or a one-element tensor. Print only a reduction."""
        metric = _metric(metrics)
        self.last_epoch = self.last_epoch + 1 if epoch is None else options.position("epoch", epoch)
        if self.cooldown_counter:
            self.cooldown_counter -= 1
        elif self._improves(metric):
            self.best, self.num_bad_epochs = metric, 0
        elif self.num_bad_epochs < self.patience:
            self.num_bad_epochs += 1
        else:
            self.num_bad_epochs, self.cooldown_counter = 0, self.cooldown
            reduced = max(self.last_lr * self.factor, self.min_lr)
            if self.last_lr - reduced > self.epsilon:
                self.last_lr = reduced
                self._announce()

    def _improves(self, metric: float) -> bool:
        if not math.isfinite(metric):
            return False
        if self.best is None:
            return True
        margin = self.threshold * (self.best if self.threshold_mode == "rel" else 1)
        return metric < self.best - margin if self.mode == "min" else metric > self.best + margin
