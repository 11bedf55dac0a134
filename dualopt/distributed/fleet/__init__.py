"""The places from which Paddle's scripts import `recompute`. There is nothing else of `fleet`."""

from dualopt.distributed.fleet import recompute, utils

__all__ = ["recompute", "utils"]
