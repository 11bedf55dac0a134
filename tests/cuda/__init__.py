"""Checks of the CUDA path that need CuPy and NVRTC, but no GPU."""
