"""Gradients beyond `backward()`: of chosen tensors, of higher order, and of your own ops."""

from dualopt.autograd.gradients import backward, grad

__all__ = ["backward", "grad"]
