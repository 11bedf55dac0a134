"""Checkpoints: nested state in one safetensors file, written atomically and never pickled."""

from dualopt.checkpoint.files import load, save

__all__ = ["load", "save"]
