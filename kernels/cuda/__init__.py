"""CUDA GPUs: kernels rendered to CUDA C++, compiled by NVRTC and launched through CuPy."""
