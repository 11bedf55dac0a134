"""Capturing eager code, up to a whole training step, as a static program."""

from dualopt.jit.function import StaticFunction, enable_to_static, to_static

__all__ = ["StaticFunction", "enable_to_static", "to_static"]
