"""Capturing eager code, up to a whole training step, as a static program, and saving it."""

from dualopt.jit.function import StaticFunction, enable_to_static, to_static
from dualopt.jit.saving import save
from dualopt.jit.translated import TranslatedLayer, load

__all__ = ["StaticFunction", "TranslatedLayer", "enable_to_static", "load", "save", "to_static"]
