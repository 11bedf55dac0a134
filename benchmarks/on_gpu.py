"""A step on a GPU, timed by CUDA events beside a copy of as many bytes and beside torch."""

from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec

from benchmarks import with_dualopt
from benchmarks.timing import Action, medians
from benchmarks.workloads import Workload
from dualopt.kernels.cuda.library import load_cupy

HEADER = "workload | dualopt ms | GB/s | copy GB/s | of copy | torch ms | GB/s | vs torch"

_STEPS_IN_A_ROW = 10  # as in training, the host queues a step while the device runs the last


def has_torch() -> bool:
    """Return whether torch is installed, and can use the GPU."""
    return find_spec("torch") is not None and import_module("torch").cuda.is_available()


def bytes_moved(workload: Workload) -> int:
    """Return the least traffic of a step of AdamW.

    It reads and writes three float32 arrays, and reads the gradient. In mixed precision it reads a
    16-bit gradient twice, first for the norm, and also writes the 16-bit parameter.
    """
    return workload.count * (24 + (6 if workload.mixed else 4))


def event_seconds(step: Action) -> float:
    """Time a step on the default stream, which CuPy and torch share."""
    cuda = load_cupy().cuda
    start, end = cuda.Event(), cuda.Event()
    cuda.Device().synchronize()
    start.record()
    for _ in range(_STEPS_IN_A_ROW):
        step()
    end.record()
    end.synchronize()
    return cuda.get_elapsed_time(start, end) / 1000 / _STEPS_IN_A_ROW


def _copy(traffic: int) -> Action:
    source, target = (load_cupy().empty(traffic // 2, "uint8") for _ in range(2))
    return lambda: target.data.copy_from_device_async(source.data, source.nbytes)


def row(workload: Workload, times: Mapping[str, float]) -> list[object]:
    """Return the cells under `HEADER`, from the milliseconds of dualopt, the copy and any torch."""
    rate = {name: f"{bytes_moved(workload) / ms / 1e6:.4g}" for name, ms in times.items()}
    ratio = {name: ms / times["dualopt"] for name, ms in times.items()}
    ours = [f"{times['dualopt']:.4g}", rate["dualopt"], rate["copy"], f"{ratio['copy']:.0%}"]
    theirs = ["absent"] * 3
    if "torch" in times:
        theirs = [f"{times['torch']:.4g}", rate["torch"], f"{ratio['torch']:.2f}×"]
    return [workload, *ours, *theirs]


def _measure(workload: Workload, rounds: int) -> dict[str, float]:
    steps = {"dualopt": with_dualopt.Update(workload).step, "copy": _copy(bytes_moved(workload))}
    if has_torch():
        steps["torch"] = import_module("benchmarks.with_torch").Update(workload).step
    entries = {name: (lambda: None, step) for name, step in steps.items()}
    return medians(entries, rounds, event_seconds)


def rows(workloads: Sequence[Workload], rounds: int) -> Iterator[list[object]]:
    """Measure each workload, and yield its row."""
    for workload in workloads:
        yield row(workload, _measure(workload, rounds))
