"""Two emulated GPUs that stand in for CuPy, so that the real CUDA path runs on any machine.

They check form and arithmetic, and say nothing of speed or of a driver.
"""
