"""`autograd.recompute`, under a name that Paddle gives it."""

from dualopt.autograd import recompute

__all__ = ["recompute"]
