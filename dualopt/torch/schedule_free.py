"""Schedule-free AdamW as a torch optimizer, with the `train()` and `eval()` that trainers call."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from dualopt import optimizer
from dualopt.kernels.interrupts import uninterrupted
from dualopt.optimizer.state.layout import MASTER
from dualopt.torch.adapter import Optimizer
from dualopt.torch.masters import with_master
from dualopt.torch.standard import MOMENTS, Betas, as_defaults, option_names

TRAINING_WEIGHTS = "training weights"
"""The key of a parameter's copy, from `eval()` until `train()`."""


def _towards_z(weights: torch.Tensor, entry: Mapping[str, Any], share: float) -> torch.Tensor:
    """Return weights that have moved by a share of the way to `z`, as a kernel would move them."""
    wide = with_master(weights, entry)
    moved: torch.Tensor = wide + share * (entry["z"].to(wide) - wide)
    return moved.to(weights.dtype)


def _training_weights(p: torch.Tensor, entry: Mapping[str, Any], beta1: float) -> torch.Tensor:
    """Undo `eval()`: to the bit where the old weights are known, and `p` is still their average."""
    computed = _towards_z(p, entry, 1 - beta1)
    for known in (entry.get(TRAINING_WEIGHTS), entry.get(MASTER)):
        if isinstance(known, torch.Tensor):
            old = known.to(p)
            average = _towards_z(old, entry, 1 - 1 / beta1)
            return torch.where(average == p, old, computed)
    return computed


class ScheduleFreeAdamW(Optimizer):
    """`schedulefree.AdamWScheduleFree`, fused. It starts in training mode.

    `eval()` puts the averaged weights into the parameters, and `train()` brings the training
    weights back, to the bit. A state dict has the mode, so a model and an optimizer that were saved
    together resume from either.
    """

    _rule = optimizer.ScheduleFreeAdamW
    _renamed = option_names("betas", "warmup_steps", "r", "weight_lr_power", eps="epsilon")
    _state_names = MOMENTS

    def __init__(
        self,
        params: Any,
        lr: Any = 0.0025,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, as_defaults(locals()) | {"train_mode": True}, options)

    def _leaving(self, train_mode: bool) -> Iterator[tuple[Any, dict[str, Any], float]]:
        """Yield each parameter in one mode with its state and `beta1`, and switch its group."""
        for group in self.param_groups:
            if self._value(group, "train_mode") != train_mode:
                continue
            self._refuse_if_swapped()
            if (speaker := self._speaker(group))._rule is self._rule:
                beta1 = float(speaker._options(group)["beta1"])
                for p in dict.fromkeys(group["params"]):
                    if "z" in (entry := self.state.get(p, {})):
                        yield p, entry, beta1
            group["train_mode"] = not train_mode

    @torch.no_grad()
    def eval(self) -> None:
        """Put the averaged weights into the parameters, and a copy of the old ones into `state`."""
        with uninterrupted():
            for p, entry, beta1 in self._leaving(train_mode=True):
                entry[TRAINING_WEIGHTS] = p.detach().clone()
                p.copy_(_towards_z(p, entry, 1 - 1 / beta1))

    @torch.no_grad()
    def train(self) -> None:
        """Put the training weights back. Weights that were set since `eval()` are the average."""
        with uninterrupted():
            for p, entry, beta1 in self._leaving(train_mode=False):
                p.copy_(_training_weights(p, entry, beta1))
                entry.pop(TRAINING_WEIGHTS, None)

    def _refuse_in_eval_mode(self) -> None:
        for group in self.param_groups:
            if not group.get("train_mode", True):
                raise RuntimeError(
                    "the parameters hold the averaged weights: call opt.train() first"
                )

    def _refuse_step(self) -> None:
        self._refuse_in_eval_mode()
        super()._refuse_step()

    def _update(self) -> None:
        self._refuse_in_eval_mode()
        super()._update()

    def averaged(self) -> AbstractContextManager[None]:
        """Return the block in which the parameters hold the weights to evaluate with."""
        self._refuse_in_eval_mode()
        return super().averaged()
