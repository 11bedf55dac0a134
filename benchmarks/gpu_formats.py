"""AdamW on a GPU in each storage format, beside the peers that have one like it."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from benchmarks import on_gpu
from benchmarks.tables import Row, Table
from benchmarks.timing import Action, medians
from benchmarks.workloads import LEARNING_RATE, WEIGHT_DECAY, Workload

HEADER = "format | optimizer | ms | device bytes per value | time over dualopt's"


class Entry(NamedTuple):
    """An optimizer's class, by its module and name, and the options that choose its format."""

    path: str
    options: Mapping[str, Any] = {}

    @property
    def library(self) -> str:
        """The package that has the class."""
        return self.path.split(".")[0]


def _ours(**options: Any) -> Entry:
    return Entry("dualopt.torch.AdamW", options)


def _flash(**options: Any) -> Entry:
    return Entry("flashoptim.FlashAdamW", options)


_ROUNDED = {"bf16_stochastic_round": True}
_OFFLOADED = Entry("torchao.optim.CPUOffloadOptimizer", {"fused": True})

# Ours comes first. Weights and gradients are bfloat16.
FORMATS: dict[str, list[Entry]] = {
    "32 bits, float32 masters": [_ours(multi_precision=True)],
    "32 bits, 32-bit compact masters": [
        _ours(master_bits=32),
        _flash(quantize=False, compress_state_dict=False, master_weight_bits=32),
    ],
    "16 bits, 32-bit compact masters": [_ours(optim_bits=16, master_bits=32)],
    "8 bits, 24-bit masters": [_ours(optim_bits=8, master_bits=24), _flash()],
    "4 and 8 bits, 24-bit masters": [
        _ours(optim_bits={"exp_avg": 4, "exp_avg_sq": 8}, master_bits=24)
    ],
    "8 bits, no masters": [
        _ours(optim_bits=8, stochastic_rounding=True),
        Entry("bitsandbytes.optim.AdamW8bit"),
        Entry("torchao.optim.AdamW8bit", _ROUNDED),
    ],
    "4 bits, no masters": [
        _ours(optim_bits=4, stochastic_rounding=True),
        Entry("torchao.optim.AdamW4bit", _ROUNDED),
    ],
    "offloaded; 8 bits here, bfloat16 in torchao": [
        _ours(optim_bits=8, stochastic_rounding=True, offload=True),
        _OFFLOADED,
    ],
}


def stepper(entry: Entry, params: list[Any], gradients: list[Any], *, backward: bool) -> Action:
    """Return an optimizer's step. With `backward`, autograd hands it the gradients each time."""
    module, name = entry.path.rsplit(".", 1)
    kind = getattr(import_module(module), name)
    opt = kind(params, lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, **entry.options)
    if not backward:
        for p, gradient in zip(params, gradients, strict=True):
            p.grad = gradient
        return opt.step

    def step() -> None:
        import_module("torch").autograd.backward(params, gradients)
        opt.step()
        opt.zero_grad()

    return step


def _measure(
    entries: Sequence[Entry], workload: Workload, rounds: int
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the milliseconds of each installed entry, and the bytes that it keeps for a value."""
    torch, steps, kept = import_module("torch"), {}, {}
    form = {"dtype": torch.bfloat16, "device": "cuda"}
    gradients = [torch.tensor(values, **form) for values in workload.gradients()]
    for entry in (entry for entry in entries if find_spec(entry.library)):
        params = [torch.tensor(x, requires_grad=True, **form) for x in workload.parameters()]
        gc.collect()
        before = torch.cuda.memory_allocated()
        step = stepper(entry, params, gradients, backward=_OFFLOADED in entries)
        step()
        kept[entry.path] = (torch.cuda.memory_allocated() - before) / workload.count
        steps[entry.path] = (lambda: None, step)
    return medians(steps, rounds, on_gpu.event_seconds), kept


def rows(name: str, times: Mapping[str, float], kept: Mapping[str, float]) -> Iterator[Row]:
    """Yield the cells under `HEADER` for each optimizer of one format."""
    ours = times[FORMATS[name][0].path]
    for path, _ in FORMATS[name]:
        if path in times:
            ms = times[path]
            yield name, path, f"{ms:.4g}", f"{kept[path]:.2f}", f"{ms / ours:.2f}×"
        else:
            yield name, path, "absent", "", ""


def table(size: str, rounds: int) -> Table:
    """Time steps in a row by CUDA events. The bytes leave out weights and gradients."""
    title, workload = f"AdamW in each format, on {size} in bfloat16", Workload(size, device="gpu")
    if not on_gpu.has_torch():
        return Table(f"{title}: torch with CUDA is absent", HEADER, [])
    measured = (rows(name, *_measure(own, workload, rounds)) for name, own in FORMATS.items())
    return Table(title, HEADER, (row for own in measured for row in own))
