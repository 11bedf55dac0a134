"""Every optimizer beside torch's form of it: fused where there is one, and else foreach."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import prodigyopt
import pytorch_optimizer
import schedulefree
import torch
from numpy.typing import NDArray

import dualopt
from benchmarks import foreach_rules
from benchmarks.tables import Table
from benchmarks.timing import Action, medians
from benchmarks.workloads import LEARNING_RATE, WEIGHT_DECAY, Workload

HEADER = "size | optimizer | dualopt | torch | torch's form | vs torch | torch's loop | vs loop"

FUSED, FOREACH, OPS, LOOP = "fused", "foreach", "_foreach ops", "loop"
ONLY_LOOP = "a loop, its only form"
Arrays = Sequence[NDArray[np.float32]]


class Case(NamedTuple):
    """Our options, and the torch optimizer that does the same job."""

    options: Mapping[str, Any]
    form: str
    peer: Callable[..., Any]


_DECAY, _MOMENTUM = {"weight_decay": WEIGHT_DECAY}, {"momentum": 0.9}
_optim = torch.optim


def _schedule_free(parameters: Sequence[torch.Tensor], lr: float) -> Any:
    peer = schedulefree.AdamWScheduleFree(parameters, lr, weight_decay=WEIGHT_DECAY)
    peer.train()
    return peer


CASES = {
    "SGD": Case({}, FUSED, _optim.SGD),
    "Momentum": Case(_MOMENTUM, FUSED, partial(_optim.SGD, **_MOMENTUM)),
    "MomentumSGD": Case(_MOMENTUM | _DECAY, FUSED, partial(_optim.SGD, **_MOMENTUM, **_DECAY)),
    "Adagrad": Case({}, FUSED, partial(_optim.Adagrad, eps=1e-6)),
    "Adam": Case({}, FUSED, _optim.Adam),
    "AdamW": Case(_DECAY, FUSED, partial(_optim.AdamW, **_DECAY)),
    "Adadelta": Case({}, FOREACH, partial(_optim.Adadelta, rho=0.95)),
    "Adamax": Case({}, FOREACH, _optim.Adamax),
    "NAdam": Case({}, FOREACH, _optim.NAdam),
    "RAdam": Case({}, FOREACH, _optim.RAdam),
    "RMSProp": Case({"epsilon": 1e-16}, FOREACH, partial(_optim.RMSprop, alpha=0.95)),
    "Rprop": Case({}, FOREACH, partial(_optim.Rprop, step_sizes=(1e-5, 50))),
    "ASGD": Case({"batch_num": 2}, OPS, partial(foreach_rules.AverageGradient, batch_num=2)),
    "Lamb": Case({"lamb_weight_decay": WEIGHT_DECAY}, OPS, partial(foreach_rules.Lamb, **_DECAY)),
    "Lion": Case(_DECAY, OPS, partial(foreach_rules.Lion, **_DECAY)),
    "AdEMAMix": Case(
        _DECAY, FOREACH, partial(pytorch_optimizer.AdEMAMix, weight_decouple=True, **_DECAY)
    ),
    "Adafactor": Case(_DECAY, FOREACH, partial(_optim.Adafactor, **_DECAY)),
    "ScheduleFreeAdamW": Case(_DECAY, FOREACH, _schedule_free),
    "Prodigy": Case({"d0": 0.1}, ONLY_LOOP, partial(prodigyopt.Prodigy, d0=0.1)),
}


def _step_with(peer: torch.optim.Optimizer, *, foreach: bool) -> None:
    peer.param_groups[0]["foreach"] = foreach
    peer.step()


class Pair:
    """One rule in both libraries. Each has its own parameters, and both read the same gradients."""

    def __init__(self, name: str, start: Arrays, gradients: Arrays) -> None:
        options, form, make_peer = CASES[name]
        self.ours = [dualopt.Parameter(dualopt.to_tensor(p)) for p in start]
        self.theirs = [torch.tensor(p) for p in start]
        own = map(np.copy, gradients)  # schedulefree overwrites them
        for ours, theirs, gradient in zip(self.ours, self.theirs, own, strict=True):
            ours.grad, theirs.grad = dualopt.from_dlpack(gradient), torch.from_numpy(gradient)
        opt = getattr(dualopt.optimizer, name)(LEARNING_RATE, parameters=self.ours, **options)
        peer = make_peer(self.theirs, lr=LEARNING_RATE, **({FUSED: True} if form == FUSED else {}))
        self.steps: dict[str, Action] = {"dualopt": opt.step, form: peer.step}
        if form == FOREACH:
            # On a CPU torch defaults to its loop over tensors, which can be the faster of the two.
            self.steps[FOREACH] = partial(_step_with, peer, foreach=True)
            self.steps[LOOP] = partial(_step_with, peer, foreach=False)


def row(size: str, name: str, times: Mapping[str, float]) -> list[object]:
    """Return the cells under `HEADER`, from the milliseconds of dualopt and of torch's forms."""
    form = next(key for key in times if key not in ("dualopt", LOOP))
    ratio = {key: ms / times["dualopt"] for key, ms in times.items()}
    loop = [f"{times[LOOP]:.4g}", f"{ratio[LOOP]:.2f}×"] if LOOP in times else ["", ""]
    measured = [f"{times['dualopt']:.4g}", f"{times[form]:.4g}", form, f"{ratio[form]:.2f}×"]
    return [size, name, *measured, *loop]


def _measure(pair: Pair, rounds: int) -> dict[str, float]:
    return medians({form: (lambda: None, step) for form, step in pair.steps.items()}, rounds)


def _rows(size: str, rounds: int) -> Iterator[list[object]]:
    workload = Workload(size)
    start, gradients = list(workload.parameters()), list(workload.gradients())
    for name in CASES:
        gc.collect()  # a cycle could keep the last case's gigabytes
        yield row(size, name, _measure(Pair(name, start, gradients), rounds))


def table(sizes: Sequence[str], rounds: int) -> Table:
    """Measure each optimizer on some sizes."""
    rows = (row for size in sizes for row in _rows(size, rounds))
    return Table("Every optimizer in float32, ms", HEADER, rows)
