"""Time dualopt beside its peers, and print the results as Markdown tables."""

import argparse
import os
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import dualopt
from benchmarks import gpu_formats, memory, models, muon, on_gpu, ranks, startup, step
from benchmarks.gpu_steps import contest
from benchmarks.gpu_steps.models import MODELS as GPU_MODELS
from benchmarks.tables import Table, show
from benchmarks.workloads import SIZES, Workload
from dualopt.kernels.cpu.target import host
from dualopt.kernels.cuda.library import GpuUnavailableError
from dualopt.kernels.places import device_at

ROUNDS = 5
FEWER_ROUNDS = {"optimizers": 2, "eight-bit": 2, "bandwidth": 3, "muon": 3}  # a turn takes seconds


def _late(name: str) -> Any:
    """Import a module that loads a peer only when its table is asked for."""
    return import_module(f"benchmarks.{name}")


def _workloads(options: argparse.Namespace) -> list[Workload]:
    sizes, device = options.sizes, options.device
    return [Workload(size, mixed, device=device) for mixed in (False, True) for size in sizes]


def _factored(options: argparse.Namespace) -> Workload:
    return Workload(options.sizes[-1], optimizer="Adafactor")


TABLES: dict[str, Callable[[argparse.Namespace, int], Table]] = {
    "step": lambda options, rounds: step.alone(_workloads(options), rounds),
    "training": lambda options, rounds: step.in_a_loop(options.sizes, rounds),
    "optimizers": lambda options, rounds: _late("optimizers").table(options.sizes, rounds),
    "bandwidth": lambda options, rounds: _late("bandwidth").table(options.sizes[-1], rounds),
    "muon": lambda options, rounds: muon.cpu_table(rounds, muon.hidden(options.sizes)),
    "average": lambda options, rounds: _late("averaging").table(options.sizes, rounds),
    "eight-bit": lambda options, rounds: _late("drop_in").table("eight-bit", options.sizes, rounds),
    "low-bit": lambda options, rounds: _late("low_bit").table(options.sizes[-1:], rounds),
    "adapter": lambda options, rounds: _late("drop_in").table("adapter", options.sizes, rounds),
    "sparse": lambda options, rounds: _late("sparse").table(2 * rounds),
    "fsdp2": lambda options, rounds: _late("sharded").table(options.sizes, rounds),
    "memory": lambda options, rounds: memory.table([*_workloads(options), _factored(options)]),
    "recompute": lambda options, rounds: _late("recompute").table(rounds),
    "models": lambda options, rounds: models.table(options.models, rounds),
    "growth": lambda options, rounds: models.programs_table(),
    "tensors": lambda options, rounds: step.growth(rounds),
    "ranks": lambda options, rounds: ranks.table(rounds),
    "startup": lambda options, rounds: startup.table(2 * rounds),
}

GPU_TABLES: dict[str, Callable[[argparse.Namespace, int], Table]] = {
    "step": lambda options, rounds: Table(
        "One AdamW step, medians", on_gpu.HEADER, on_gpu.rows(_workloads(options), rounds)
    ),
    "models": lambda options, rounds: contest.table(options.models, options.libraries, rounds),
    "muon": lambda options, rounds: muon.gpu_table(rounds, muon.hidden(options.sizes)),
    "formats": lambda options, rounds: gpu_formats.table(options.sizes[-1], rounds),
}
CHOICES = {
    "cpu": {"tables": list(TABLES), "models": list(models.TITLES), "libraries": []},
    "gpu": {
        "tables": list(GPU_TABLES),
        "models": list(GPU_MODELS),
        "libraries": list(contest.LIBRARIES),
    },
}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="OMP_NUM_THREADS sets the threads of all libraries.",
    )
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    for flag in CHOICES["gpu"]:
        listed = (f"{d}: {' '.join(names[flag])}" for d, names in CHOICES.items() if names[flag])
        parser.add_argument(f"--{flag}", nargs="+", help=f"default: all ({'; '.join(listed)})")
    parser.add_argument(
        "--rounds",
        type=int,
        help=f"turns for each library (default: {ROUNDS}, but fewer in {', '.join(FEWER_ROUNDS)})",
    )
    parser.add_argument("--chart", type=Path, help="an SVG file for a chart of the CPU figures")
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")
    for flag, known in CHOICES[options.device].items():
        given = getattr(options, flag) or known
        if unknown := [name for name in given if name not in known]:
            parser.error(f"with --device {options.device}, --{flag} takes {known}, got {unknown}")
        setattr(options, flag, given)
    return options


def _share_threads() -> int:
    """Give all libraries dualopt's thread count. XLA has no setting, but follows the affinity."""
    threads = dualopt.get_num_threads()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    import_module("torch").set_num_threads(threads)
    return threads


def _on_gpu(options: argparse.Namespace) -> None:
    try:
        device = device_at("gpu")
    except GpuUnavailableError as reason:
        raise SystemExit(str(reason)) from None
    peer = f"torch {version('torch')}" if on_gpu.has_torch() else "torch with CUDA is absent"
    print(f"{device.describe()}; {peer}")
    for name in options.tables:
        show(GPU_TABLES[name](options, options.rounds or ROUNDS))


def _on_cpu(options: argparse.Namespace) -> None:
    peers = ", ".join(f"{n} {version(n)}" for n in ("torch", "jax", "optax", "bitsandbytes"))
    machine = f"{host().cpu}, {_share_threads()} threads"
    print(f"{machine}, {host().lanes} lanes; {peers}")
    print(f"Products: scipy-openblas32 {version('scipy-openblas32')}")
    rows = [
        row
        for name in options.tables
        for row in show(TABLES[name](options, options.rounds or FEWER_ROUNDS.get(name, ROUNDS)))
    ]
    if options.chart:
        chart = _late("chart")
        chart.draw([chart.CPU._replace(title=f"CPU: {machine}")], rows, options.chart)
        print(f"\nThe chart is in {options.chart}.")


if __name__ == "__main__":
    chosen = _options()
    (_on_gpu if chosen.device == "gpu" else _on_cpu)(chosen)
