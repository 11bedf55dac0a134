"""Muon as a torch optimizer, and its usual mix with AdamW for a module."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import torch

from dualopt import optimizer
from dualopt.optimizer.algorithms.muon import check_adamw, role_ratios, table_of
from dualopt.optimizer.roles import Named, Part, sort_parameters
from dualopt.torch.adapter import Optimizer
from dualopt.torch.standard import AdamW, as_defaults, option_names


def _transposed(model: torch.nn.Module) -> set[int]:
    """Return the weights of transformers' `Conv1D`, a linear layer that keeps `[in, out]`."""
    return {
        id(parameter)
        for module in model.modules()
        if any(kind.__name__ == "Conv1D" for kind in type(module).__mro__)
        for parameter in module.parameters(recurse=False)
        if parameter.dim() == 2
    }


def _groups(part: Part, transposed: set[int]) -> Iterator[dict[str, Any]]:
    turned = transposed if part.role == "hidden" else set()
    if usual := [pair for pair in part.named if id(pair[1]) not in turned]:
        yield {"params": usual, **part.options}
    if others := [pair for pair in part.named if id(pair[1]) in turned]:
        yield {"params": others, **part.options, "transposed": True}


class Muon(Optimizer):
    """`torch.optim.Muon`, with the further options of `dualopt.optimizer.Muon` as keywords.

    It takes convolutions' weights too. Vectors need another rule: `for_model` gives them AdamW.
    """

    _rule = optimizer.Muon
    _added = ("gram", "ns_dtype", "normuon", "beta2", "stacked", "num_heads")
    _renamed = option_names(
        "momentum",
        "nesterov",
        "ns_coefficients",
        "ns_steps",
        "adjust_lr_fn",
        *_added,
        eps="epsilon",
    )
    _state_names = {"moment": "momentum_buffer"}
    _counts = False

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Iterable[Any] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        gram: bool = False,
        ns_dtype: str | None = None,
        normuon: bool = False,
        beta2: float = 0.95,
        stacked: bool = False,
        num_heads: int = 1,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, as_defaults(locals()), options)

    def _options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        options = super()._options(group)
        table_of(options["ns_coefficients"], options["ns_steps"])
        return options

    @classmethod
    def for_model(
        cls,
        model: torch.nn.Module,
        lr: Any,
        *,
        adamw_ratio: float | None = None,
        embedding_ratio: float | None = None,
        head_ratio: float | None = None,
        adamw: Mapping[str, Any] | None = None,
        head: Named | None = None,
        exclude: Named = (),
        stacked: Named = (),
        num_heads: Mapping[Any, int] | None = None,
        **options: Any,
    ) -> Self:
        """Return the usual mix: Muon on a module's hidden matrices, and AdamW on the rest.

        The arguments and groups are those of `dualopt.optimizer.Muon.for_model`, but `adamw` has
        torch's names, as in `{"betas": (0.9, 0.95)}`. The weights of transformers' `Conv1D` get a
        group with "transposed". Each AdamW group has a rate of its own, also if `lr` is a tensor.
        """
        check_adamw(adamw, "lr")
        AdamW([{"params": []}], **(adamw or {}))  # a group would keep a misspelt key as another's
        adjustment = options.get("adjust_lr_fn")
        ratios = role_ratios(adjustment, adamw_ratio, embedding_ratio, head_ratio)
        by_role = {"hidden": dict[str, Any]()}
        for role, ratio in ratios.items():
            by_role[role] = {"rule": AdamW, "lr": lr * ratio, **(adamw or {})}
        by_role["other"]["weight_decay"] = 0.0
        parts = sort_parameters(model, head, exclude, stacked, num_heads)
        turned = _transposed(model)
        groups = [own | by_role[part.role] for part in parts for own in _groups(part, turned)]
        return cls(groups, lr, **options)
