"""Gradients beyond `backward()`: of chosen tensors, of higher order, and of your own ops."""

from dualopt.autograd.gradients import backward, grad
from dualopt.autograd.py_layer import PyLayer, PyLayerContext
from dualopt.autograd.recomputing import recompute

__all__ = ["PyLayer", "PyLayerContext", "backward", "grad", "recompute"]
