"""Running launches on a GPU: one raw kernel call each, on the current stream."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dualopt.kernels.calls import Joinable
from dualopt.kernels.cuda.render import THREADS
from dualopt.kernels.device import Device
from dualopt.kernels.ir.nodes import Kernel
from dualopt.kernels.launch import Launch, Runner, Table, Words

_PIECE_BLOCKS = 16


def _launch(device: Device, calls: Sequence[tuple[Any, tuple[int], tuple[Any, ...]]]) -> None:
    with device.active():
        for function, grid, arguments in calls:
            function(grid, (THREADS,), arguments)


class CudaRunner(Runner):
    """Launches with their table in device memory. A run only queues work."""

    def __init__(
        self, device: Device, launches: Sequence[Launch], load: Callable[[Kernel], Any]
    ) -> None:
        self._device = device
        self._table = table = Table(launches)
        self._words = device.mirror(table.words)
        calls: list[tuple[Any, tuple[int], tuple[Any, ...]]] = []
        for number, launch in enumerate(launches):
            entries = self._words.array[table.starts[number] : table.starts[number + 1]]
            if launch.kernel.over_blocks:
                pieces = np.stack(launch.pieces(_PIECE_BLOCKS), axis=1)
                grid, extent = len(pieces), device.upload(pieces)
            else:  # CuPy does not check arguments, so a number must have its declared type
                grid, extent = -(-len(launch.sizes) // THREADS), np.int64(len(launch.sizes))
            if grid:  # CuPy would turn a grid of 0 into 1
                calls.append((load(launch.kernel), (grid,), (entries, extent)))
        super().__init__(Joinable(_launch, device, calls))

    def prepare(self, live: list[int] | Words) -> None:
        self._table.patch(live)
        with self._device.active():
            self._words.push()
