"""Learning-rate schedules. An optimizer reads its scheduler at each step, in both modes."""

from dualopt.optimizer.lr.scheduler import LRScheduler

__all__ = ["LRScheduler"]
