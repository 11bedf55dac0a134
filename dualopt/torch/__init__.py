"""`torch.optim` optimizers that update torch's tensors in place, with our rules and kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        'dualopt.torch needs PyTorch: install the extra, as in pip install ".[torch]"', name="torch"
    ) from _error

from dualopt.torch.adapter import Optimizer
from dualopt.torch.adaptive import SOAP, Adafactor, AdEMAMix, Prodigy
from dualopt.torch.muon import Muon
from dualopt.torch.own_rules import from_rule
from dualopt.torch.presets import (
    Adagrad8bit,
    Adagrad32bit,
    Adam8bit,
    Adam32bit,
    AdamW4bit,
    AdamW8bit,
    AdamW32bit,
    Lion8bit,
    PagedAdamW8bit,
)
from dualopt.torch.schedule_free import ScheduleFreeAdamW
from dualopt.torch.standard import (
    ASGD,
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Lamb,
    Lion,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
    SparseAdam,
)

if TYPE_CHECKING:
    from dualopt.torch.planner import LoadPlanner

__all__ = [
    "ASGD",
    "SGD",
    "SOAP",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adagrad8bit",
    "Adagrad32bit",
    "Adam",
    "Adam8bit",
    "Adam32bit",
    "AdamW",
    "AdamW4bit",
    "AdamW8bit",
    "AdamW32bit",
    "Adamax",
    "Lamb",
    "Lion",
    "Lion8bit",
    "LoadPlanner",
    "Muon",
    "NAdam",
    "Optimizer",
    "PagedAdamW8bit",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Rprop",
    "ScheduleFreeAdamW",
    "SparseAdam",
    "from_rule",
]


def __getattr__(name: str) -> Any:
    """Import `LoadPlanner` on first use, since `torch.distributed.checkpoint` is slow to import."""
    if name != "LoadPlanner":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("dualopt.torch.planner").LoadPlanner
