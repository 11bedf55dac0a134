"""Automatic mixed precision: casts around ops, half-precision models, and loss scaling."""

from dualopt.amp.casts import auto_cast
from dualopt.amp.decoration import decorate
from dualopt.amp.scaler import GradScaler

__all__ = ["GradScaler", "auto_cast", "decorate"]
