"""AdamW with a moving average of the weights, beside torch's fused step and its `AveragedModel`."""

import gc
from collections.abc import Sequence

import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import dualopt
from benchmarks.tables import Row, Table
from benchmarks.timing import medians
from benchmarks.workloads import LEARNING_RATE, WEIGHT_DECAY, Workload

HEADER = "size | dualopt | torch | vs torch"
DECAY = 0.999


class Pair:
    """Both libraries, each with its own parameters, on the same gradients."""

    def __init__(self, workload: Workload) -> None:
        self.ours = [dualopt.Parameter(dualopt.to_tensor(p)) for p in workload.parameters()]
        self.model = torch.nn.ParameterList(map(torch.tensor, workload.parameters()))
        for ours, theirs, gradient in zip(self.ours, self.model, workload.gradients(), strict=True):
            ours.grad, theirs.grad = dualopt.from_dlpack(gradient), torch.from_numpy(gradient)
        self.opt = dualopt.optimizer.AdamW(
            LEARNING_RATE, parameters=self.ours, weight_decay=WEIGHT_DECAY, ema_decay=DECAY
        )
        self.peer = torch.optim.AdamW(
            self.model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
        )
        self.averaged = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))

    def torch_step(self) -> None:
        """Update torch's weights, and then their average."""
        self.peer.step()
        self.averaged.update_parameters(self.model)


def _row(size: str, rounds: int) -> Row:
    gc.collect()  # a cycle could keep the last row's gigabytes
    pair = Pair(Workload(size))
    steps = {"dualopt": pair.opt.step, "torch": pair.torch_step}
    ours, theirs = medians({n: (lambda: None, step) for n, step in steps.items()}, rounds).values()
    return [size, f"{ours:.4g}", f"{theirs:.4g}", f"{theirs / ours:.2f}×"]


def table(sizes: Sequence[str], rounds: int) -> Table:
    """Measure the step on some sizes."""
    rows = (_row(size, rounds) for size in sizes)
    return Table("AdamW with a weight average, ms", HEADER, rows)
