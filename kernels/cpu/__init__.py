"""The CPU: kernels rendered to LLVM IR, compiled for the host and run on threads."""
