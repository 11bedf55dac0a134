"""`dualopt.torch.AdamW` beside torch's fused AdamW under FSDP2, where parameters are `DTensor`s.

A step without a clip exchanges nothing, so one rank shows what each rank pays for its tensors.
"""

import os
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

from benchmarks import drop_in
from benchmarks.tables import Table
from benchmarks.timing import medians
from benchmarks.workloads import LEARNING_RATE, WEIGHT_DECAY, Workload

HEADER = "size | dualopt | torch | vs torch"


class _Model(torch.nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(map(torch.tensor, workload.parameters()))


class Update:
    """A sharded model with given gradients, and its optimizer."""

    def __init__(self, make: drop_in.Maker, workload: Workload) -> None:
        mesh = init_device_mesh("cpu", (1,))
        self.parameters = list(fully_shard(_Model(workload), mesh=mesh).parameters())
        for p, gradient in zip(self.parameters, workload.gradients(), strict=True):
            p.grad = distribute_tensor(torch.tensor(gradient), mesh, p.placements)
        self.step = make(self.parameters, lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY).step

    move_gradients = drop_in.Update.move_gradients


def _measure(size: str, rounds: int) -> list[object]:
    contest = drop_in.CONTESTS["adapter"]
    makers = {"dualopt": contest.ours, "torch": contest.theirs}
    updates = {name: Update(make, Workload(size)) for name, make in makers.items()}
    steps = {name: (update.move_gradients, update.step) for name, update in updates.items()}
    ours, theirs = medians(steps, rounds).values()
    return [size, f"{ours:.4g}", f"{theirs:.4g}", f"{theirs / ours:.2f}×"]


def _rows(sizes: Sequence[str], rounds: int) -> Iterator[list[object]]:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield from (_measure(size, rounds) for size in sizes)
    finally:
        dist.destroy_process_group()


def table(sizes: Sequence[str], rounds: int) -> Table:
    """Measure both classes on some sizes."""
    title = "dualopt.torch.AdamW and torch's fused AdamW under FSDP2, on one rank, ms"
    return Table(title, HEADER, _rows(sizes, rounds))
