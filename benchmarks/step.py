"""Time `opt.step()` beside PyTorch, Optax and bitsandbytes, and print Markdown tables."""

import argparse
import os
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from importlib.metadata import version
from itertools import pairwise
from types import ModuleType

import dualopt
from benchmarks import memory, models, on_gpu, ranks
from benchmarks.timing import medians, verdict
from benchmarks.workloads import NETWORKS, SIZES, Workload
from dualopt.kernels.cpu.target import host
from dualopt.kernels.cuda.library import GpuUnavailableError
from dualopt.kernels.places import device_at

Row = Sequence[object]

# The least speed relative to torch.
TARGETS = {
    Workload("tiny"): 3,
    Workload("many"): 5,
    Workload("gpt2"): 0.95,
    Workload("gpt2", mixed=True): 1.4,
}

ROUNDS = 5
FEWER_ROUNDS = {"optimizers": 2, "eight-bit": 2}  # where a peer's step on gpt2 takes seconds


def _libraries(*names: str) -> dict[str, ModuleType]:
    # Imported late: the memory table's processes load this file, and must not load the peers.
    return {name: import_module(f"benchmarks.with_{name}") for name in names}


def _share_threads() -> int:
    """Give all libraries dualopt's thread count. XLA has no setting, but follows the affinity."""
    threads = dualopt.get_num_threads()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    import_module("torch").set_num_threads(threads)
    return threads


def _comparison(times: dict[str, float]) -> list[str]:
    ratios = [f"{ms / times['dualopt']:.2f}×" for name, ms in times.items() if name != "dualopt"]
    return [*(f"{ms:.4g}" for ms in times.values()), *ratios]


def _step_rows(workload: Workload, rounds: int) -> Iterator[Row]:
    libraries = _libraries("dualopt", "torch", "optax")
    updates = {name: library.Update(workload) for name, library in libraries.items()}
    for buffers in ("kept", "fresh"):
        entries = {
            name: (update.move_gradients if buffers == "fresh" else lambda: None, update.step)
            for name, update in updates.items()
        }
        times = medians(entries, rounds)
        judged = verdict(times["torch"] / times["dualopt"], TARGETS.get(workload))
        yield [workload, buffers, *_comparison(times), judged]


def _training_row(workload: Workload, rounds: int) -> Row:
    loops = {name: lib.Training(workload) for name, lib in _libraries("dualopt", "torch").items()}
    times = medians({name: (loop.backward, loop.step) for name, loop in loops.items()}, rounds)
    widths, batch = NETWORKS[workload.size]
    count = sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))
    return [f"{2 * (len(widths) - 1)} tensors, {count:,} values", batch, *_comparison(times)]


def _memory_row(workload: Workload) -> Row:
    state, peak = memory.state_and_peak(workload)
    return [workload, *(f"{count / 1e6:.1f}" for count in (state, peak, peak - state))]


def _print_table(title: str, header: str, rows: Iterable[Row]) -> None:
    print(f"\n### {title}\n\n| {header} |\n{'|---' * (header.count('|') + 1)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def _report_drop_in(name: str, sizes: Sequence[str], rounds: int) -> None:
    drop_in = import_module("benchmarks.drop_in")
    table = drop_in.TABLES[name]
    _print_table(table.title, table.header, (drop_in.measure(table, s, rounds) for s in sizes))


def _report_gpu(workloads: Sequence[Workload], rounds: int) -> None:
    try:
        device = device_at("gpu")
    except GpuUnavailableError as reason:
        raise SystemExit(str(reason)) from None
    peer = f"torch {version('torch')}" if on_gpu.has_torch() else "torch with CUDA is absent"
    print(f"AdamW on {device.describe()}; {peer}")
    _print_table("One step, medians", on_gpu.HEADER, on_gpu.rows(workloads, rounds))


def main() -> None:
    """Run the measurements that the command line asks for."""
    tables = ["step", "training", "optimizers", "eight-bit", "adapter", "memory"]
    tables += ["models", "growth", "ranks"]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.step",
        description=__doc__,
        epilog="OMP_NUM_THREADS sets the threads of all libraries.",
    )
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--models", nargs="+", choices=models.TITLES, default=list(models.TITLES))
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables, help="on the CPU")
    parser.add_argument(
        "--rounds",
        type=int,
        help=f"turns that each library gets (default: {ROUNDS}, "
        f"but fewer in {' and '.join(FEWER_ROUNDS)})",
    )
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")
    rounds = {name: options.rounds or FEWER_ROUNDS.get(name, ROUNDS) for name in tables}
    workloads = [
        Workload(size, mixed, device=options.device)
        for mixed in (False, True)
        for size in options.sizes
    ]
    if options.device == "gpu":
        _report_gpu(workloads, rounds["step"])
        return

    peers = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "jax", "optax", "bitsandbytes")
    )
    blas = import_module("threadpoolctl").threadpool_info()[0]
    print(f"AdamW on {host().cpu}, {host().lanes} lanes, {_share_threads()} threads; {peers}")
    print(f"NumPy's BLAS: {blas['internal_api']} {blas['version']}, {blas.get('architecture')}")
    if "step" in options.tables:
        _print_table(
            "One step, median ms",
            "workload | gradient buffers | dualopt | torch | Optax | vs torch | vs Optax | target",
            (row for workload in workloads for row in _step_rows(workload, rounds["step"])),
        )
    if "training" in options.tables:
        _print_table(
            "One step inside a training loop, median ms",
            "perceptron | batch | dualopt | torch | vs torch",
            (_training_row(Workload(size), rounds["training"]) for size in options.sizes),
        )
    if "optimizers" in options.tables:
        optimizers = import_module("benchmarks.optimizers")
        _print_table(
            "Every optimizer in float32, median ms",
            optimizers.HEADER,
            (row for size in options.sizes for row in optimizers.rows(size, rounds["optimizers"])),
        )
    for name in ("eight-bit", "adapter"):
        if name in options.tables:
            _report_drop_in(name, options.sizes, rounds[name])
    if "memory" in options.tables and not memory.is_measurable():
        print("\nPeak memory is measured only on Linux.")
    elif "memory" in options.tables:
        _print_table(
            "Peak memory of the first three steps, MB",
            "workload | state | peak growth | beyond the state",
            map(_memory_row, workloads),
        )
    if "models" in options.tables:
        _print_table(
            "Whole training steps, medians",
            models.HEADER,
            (row for model in options.models for row in models.rows(model, rounds["models"])),
        )
    if "growth" in options.tables:
        _print_table(
            "Long programs",
            models.GROWTH_HEADER,
            (memory.in_new_process(models.growth_row, length) for length in (1_000, 10_000)),
        )
    if "ranks" in options.tables:
        _print_table("Two ranks, medians", ranks.HEADER, ranks.rows(rounds["ranks"]))


if __name__ == "__main__":
    main()
