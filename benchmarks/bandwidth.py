"""Each float32 rule's traffic on gpt2, beside that of a plain update in place."""

import gc
from collections.abc import Iterator

import torch

import dualopt
from benchmarks.optimizers import CASES
from benchmarks.tables import Row, Table
from benchmarks.timing import medians
from benchmarks.workloads import LEARNING_RATE, Workload
from dualopt.optimizer.base import custody_of
from dualopt.optimizer.report import bytes_moved


def _rows(size: str, rounds: int) -> Iterator[Row]:
    workload = Workload(size)
    parameters = [dualopt.Parameter(dualopt.to_tensor(p)) for p in workload.parameters()]
    for parameter, gradient in zip(parameters, workload.gradients(), strict=True):
        parameter.grad = dualopt.to_tensor(gradient)
    # NumPy's memory, so that the peer has huge pages wherever we do.
    x, y = (torch.from_dlpack(dualopt.ones([workload.count])) for _ in range(2))
    plain = {"x *= c": (8, lambda: x.mul_(-1)), "x += y": (12, lambda: x.add_(y))}
    for name, case in CASES.items():
        gc.collect()  # a cycle could keep the last case's gigabytes
        opt = getattr(dualopt.optimizer, name)(LEARNING_RATE, parameters=parameters, **case.options)
        jobs = {name: (bytes_moved(custody_of(opt).engine) // workload.count, opt.step), **plain}
        times = medians({job: (lambda: None, step) for job, (_, step) in jobs.items()}, rounds)
        speeds = {
            job: moved * workload.count / times[job] / 1e6 for job, (moved, _) in jobs.items()
        }
        ours, best = speeds.pop(name), max(speeds.values())
        cells = f"{ours:.1f}", f"{best:.1f}", f"{ours / best:.2f}×"
        yield [name, jobs[name][0], *cells]


def table(size: str, rounds: int) -> Table:
    """Measure every rule on one size."""
    header = "rule | bytes per value | GB/s | reference GB/s | ratio"
    return Table(f"Memory traffic on {size}", header, _rows(size, rounds))
