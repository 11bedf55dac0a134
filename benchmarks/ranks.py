"""Data-parallel steps on two ranks of one thread each, beside DistributedDataParallel on gloo.

`table` starts this file under mpiexec. Every library runs in the same two processes, in turns.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.tables import Table
from benchmarks.whole_steps import (
    DECAY,
    RATE,
    Step,
    dualopt_perceptron,
    perceptron_data,
    torch_perceptron,
)
from dualopt import distributed, io, jit, module, nn, optimizer
from dualopt.optimizer.base import custody_of

HEADER = "library | steps per second | vs DDP | most state on a rank, MB | of unsharded"
RANKS, PEER, _STEPS = 2, "torch DDP", 10


def _adamw(network: nn.Layer) -> optimizer.Optimizer:
    return optimizer.AdamW(RATE, parameters=network.parameters(), weight_decay=DECAY)


def _state_bytes(opt: optimizer.Optimizer) -> int:
    engine = custody_of(opt).engine
    states = map(engine.store.of, engine.groups.parameters)
    return sum(tensor._data.nbytes for state in states for tensor in state.values())


def _own_loop(weights: list[Any], x: Any, y: Any, *, shard: bool) -> tuple[Step, Any, Any]:
    network = dualopt_perceptron(weights)
    opt = distributed.distributed_optimizer(_adamw(network), shard)

    @jit.to_static
    def step(x: Any, y: Any) -> Any:
        loss = nn.functional.cross_entropy(network(x), y)
        loss.backward()
        opt.step()
        opt.clear_grad()
        return loss

    return lambda: step(x, y).item(), lambda: _state_bytes(opt), network[0].weight.numpy


def _module(weights: list[Any], x: Any, y: Any) -> tuple[Step, Any, Any]:
    model = module.Module(network := dualopt_perceptron(weights), nn.CrossEntropyLoss())
    model.bind([("data", x.shape)], [("label", y.shape)])
    model.init_params()
    model.init_optimizer("dist_sync", opt := _adamw(network))

    def step() -> Any:
        model.forward_backward(io.DataBatch([x], [y]))
        model.update()

    return step, lambda: _state_bytes(opt), network[0].weight.numpy


def _ddp(weights: list[Any], x: Any, y: Any) -> tuple[Step, Any, Any]:
    torch = import_module("torch")
    network = torch.nn.parallel.DistributedDataParallel(
        torch_perceptron(weights), gradient_as_bucket_view=True, static_graph=True
    )
    opt = torch.optim.AdamW(network.parameters(), RATE, weight_decay=DECAY, fused=True)

    def step() -> float:
        loss = torch.nn.functional.cross_entropy(network(torch.from_numpy(x)), torch.from_numpy(y))
        loss.backward()
        opt.step()
        opt.zero_grad()
        return float(loss.item())

    def state_bytes() -> int:
        return sum(tensor.nbytes for state in opt.state.values() for tensor in state.values())

    return step, state_bytes, lambda: network.module[0].weight.detach().numpy().T


def _measure(meeting: str, rounds: int) -> None:
    rank, ranks = distributed.get_rank(), import_module("mpi4py.MPI").COMM_WORLD
    gloo = import_module("torch.distributed")
    gloo.init_process_group("gloo", Path(meeting).as_uri(), rank=rank, world_size=ranks.size)
    weights, x, y = perceptron_data("wide")
    job = weights, x, np.roll(y, rank)
    entries = {
        "distributed_optimizer, sharded": _own_loop(*job, shard=True),
        "distributed_optimizer": _own_loop(*job, shard=False),
        "Module, sharded": _module(*job),
        PEER: _ddp(*job),
    }
    seconds: dict[str, list[float]] = {name: [] for name in entries}
    for _ in range(rounds):
        for name, (step, *_) in entries.items():
            step()  # untimed: it compiles, and refills the caches
            ranks.Barrier()
            began = time.perf_counter()
            for _ in range(_STEPS):
                step()
            ranks.Barrier()
            seconds[name].append((time.perf_counter() - began) / _STEPS)
    moved = {name: first() - weights[0] for name, (*_, first) in entries.items()}
    for name, change in moved.items():
        if np.linalg.norm(change - moved[PEER]) > 0.02 * np.linalg.norm(change):
            raise RuntimeError(f"{name} and {PEER} did not end on the same weights")
    found = {
        name: (1 / statistics.median(seconds[name]), max(ranks.allgather(state())))
        for name, (_, state, _) in entries.items()
    }
    gloo.destroy_process_group()
    if rank == 0:
        print(json.dumps(found))


def _rows(rounds: int) -> Iterator[list[str]]:
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    with tempfile.TemporaryDirectory() as folder:
        launcher = [shutil.which("mpiexec", path=search) or "mpiexec", "-n", str(RANKS)]
        command = [*launcher, sys.executable, "-m", __name__, f"{folder}/meeting", str(rounds)]
        printed = subprocess.check_output(command, env={**os.environ, **threads}, text=True)
    found = json.loads(printed.splitlines()[-1])
    for name, (speed, state) in found.items():
        ratio, part = speed / found[PEER][0], state / found["distributed_optimizer"][1]
        yield [name, f"{speed:.1f}", f"{ratio:.2f}×", f"{state / 1e6:.1f}", f"{part:.0%}"]


def table(rounds: int) -> Table:
    """Measure each way to train."""
    return Table("Two ranks", HEADER, _rows(rounds))


if __name__ == "__main__":
    _measure(sys.argv[1], int(sys.argv[2]))
