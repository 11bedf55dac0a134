"""Automatic mixed precision: casts around ops, half-precision models, and loss scaling."""

from dualopt.amp.casts import (
    auto_cast,
    get_autocast_dtype,
    is_autocast_enabled,
    is_bfloat16_supported,
    is_float16_supported,
)
from dualopt.amp.decoration import decorate
from dualopt.amp.scaler import GradScaler
from dualopt.amp.tf32 import get_tf32, set_tf32

__all__ = [
    "GradScaler",
    "auto_cast",
    "decorate",
    "get_autocast_dtype",
    "get_tf32",
    "is_autocast_enabled",
    "is_bfloat16_supported",
    "is_float16_supported",
    "set_tf32",
]
