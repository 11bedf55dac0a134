"""What narrow state costs in time: one AdamW step in each format, beside our own 32-bit step."""

from collections.abc import Iterator, Sequence

from benchmarks.tables import Row, Table
from benchmarks.timing import medians
from benchmarks.with_dualopt import Update
from benchmarks.workloads import LEARNING_RATE, Workload
from dualopt import optimizer

FORMATS: dict[str, int | dict[str, int]] = {
    "32 bits": 32,
    "8 bits": 8,
    "4 and 8 bits": {"moment1": 4, "moment2": 8},
    "4 bits": 4,
}


def _rows(size: str, rounds: int) -> Iterator[Row]:
    parameters = Update(Workload(size)).parameters
    steps = {
        name: optimizer.AdamW(LEARNING_RATE, parameters=parameters, optim_bits=bits).step
        for name, bits in FORMATS.items()
    }
    times = medians({name: (lambda: None, step) for name, step in steps.items()}, rounds)
    for name, ms in times.items():
        yield [size, name, f"{ms:.4g}", f"{ms / times['32 bits']:.2f}×"]


def table(sizes: Sequence[str], rounds: int) -> Table:
    """Time steps on the same float32 parameters and gradients."""
    rows = (row for size in sizes for row in _rows(size, rounds))
    return Table("AdamW by the width of its state", "size | state | ms | time over 32 bits", rows)
