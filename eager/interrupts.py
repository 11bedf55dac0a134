"""Holding Ctrl-C back, which the compiler below this layer needs too."""

from dualopt.kernels.interrupts import uninterrupted

__all__ = ["uninterrupted"]
