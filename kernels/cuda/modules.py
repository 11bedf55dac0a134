"""Loading compiled kernels onto a GPU, and unloading those that nothing can launch any more."""

import weakref
from typing import Any

from dualopt.kernels.cuda.compiler import cubin


class LoadedKernel:
    """A kernel on a GPU, which stays there for as long as this object lives."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self, grid: tuple[int], block: tuple[int], arguments: tuple[Any, ...]) -> None:
        self._function(grid, block, arguments)


class Loader:
    """Loads kernels onto one GPU, which must be active. CuPy's `RawModule` would never free one."""

    def __init__(self, cupy: Any, architecture: str) -> None:
        self._cuda, self._architecture = cupy.cuda, architecture
        self._retired: list[Any] = []

    def load(self, source: str, name: str) -> LoadedKernel:
        """Return the kernel `name` of a source file."""
        self._unload_retired()
        module = self._cuda.Module()
        module.load(cubin(source, self._architecture))
        kernel = LoadedKernel(module.get_function(name))
        weakref.finalize(kernel, self._retired.append, module).atexit = False
        return kernel

    def _unload_retired(self) -> None:
        """A dropped kernel may still be queued on any stream, so wait for the device first."""
        if (done := self._retired[:]) and not self._cuda.get_current_stream().is_capturing():
            self._cuda.Device().synchronize()
            self._retired[:] = [module for module in self._retired if module not in done]
