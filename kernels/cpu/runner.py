"""Running launches on the CPU: their kernels are compiled, and their tensors cut into tasks."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from dualopt.kernels.cpu.compiler import MOST_KEPT, Code, compile_rendered
from dualopt.kernels.cpu.fingerprints import fingerprint, layer_fingerprint
from dualopt.kernels.cpu.native import Stage, staged
from dualopt.kernels.cpu.render import render
from dualopt.kernels.cpu.target import Target
from dualopt.kernels.ir.nodes import Kernel
from dualopt.kernels.launch import Launch, Runner, Table, Words

_BLOCKS_PER_THREAD = 256  # less work than this does not pay for waking a worker
_TASK_BLOCKS = (128, 2048)
_RENDERER = layer_fingerprint()


@lru_cache(maxsize=MOST_KEPT)
def compiled(kernel: Kernel, target: Target) -> Code:
    """Return a kernel's machine code, compiling it on first use."""
    identity = _RENDERER + fingerprint(kernel)
    return compile_rendered(identity, lambda: render(kernel, target), kernel.symbol, target)


def _pieces(table: Table, number: int, code: Code) -> tuple[Words, Words]:
    """Return one launch's pieces, and the positions among them at which a task starts."""
    launch = table.launches[number]
    if launch.kernel.over_blocks:
        most = int(np.clip(launch.blocks.sum() // 64, *_TASK_BLOCKS))
        entries, first, end = launch.pieces(most)
    else:
        most, entries = _TASK_BLOCKS[0], np.arange(len(launch.sizes))
        first, end = np.zeros_like(entries), np.ones_like(entries)
    kernels = np.full_like(entries, code.address)
    addresses = table.words.ctypes.data + 8 * (
        table.starts[number] + entries * table.widths[number]
    )
    blocks_before = np.cumsum(end - first) - (end - first)
    starts = np.unique(blocks_before // most, return_index=True)[1]
    return np.stack([kernels, addresses, first, end], axis=1), starts


class CpuRunner(Runner):
    """Launches compiled for the host and cut into tasks."""

    def __init__(self, launches: Sequence[Launch], target: Target) -> None:
        self._table = Table(launches)
        codes = [compiled(launch.kernel, target) for launch in launches]
        stages, held = [], [self._table.words, *codes]
        for number, code in enumerate(codes):
            pieces, starts = _pieces(self._table, number, code)
            bounds = pieces.ctypes.data + 32 * np.append(starts, len(pieces))
            threads = min(
                int((pieces[:, 3] - pieces[:, 2]).sum()) // _BLOCKS_PER_THREAD, len(starts)
            )
            if len(starts):
                stages.append(
                    Stage(None, bounds.tobytes(), len(starts), len(starts), max(threads - 1, 0))
                )
            held.append(pieces)
        super().__init__(staged(stages, held))

    def prepare(self, live: list[int] | Words) -> None:
        self._table.patch(live)
