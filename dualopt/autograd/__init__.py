"""Gradients beyond `backward()`: of chosen tensors, of higher order, and of your own ops."""

from dualopt.autograd.gradients import backward, grad
from dualopt.autograd.recomputing import recompute

__all__ = ["backward", "grad", "recompute"]
