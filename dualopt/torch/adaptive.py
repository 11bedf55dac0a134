"""Adafactor, AdEMAMix, Prodigy and SOAP, each under the signature that its users know."""

import math
from collections.abc import Mapping
from typing import Any

from dualopt import optimizer
from dualopt.torch.adapter import Optimizer
from dualopt.torch.standard import MOMENTS, Betas, as_defaults, option_names


def _refuse_zero(name: str, value: Any) -> None:
    """Our rules read a 0 as torch's None."""
    if isinstance(value, int | float) and value == 0:
        raise ValueError(f"{name} must be None or above 0, got {value!r}")


class Adafactor(Optimizer):
    """`torch.optim.Adafactor`, fused."""

    _rule = optimizer.Adafactor
    _renamed = option_names("beta2_decay", "d") | {"eps": ("epsilon1", "epsilon2")}
    _state_names = {"row_variance": "row_var", "column_variance": "col_var"}
    _may_be_none = ("epsilon1",)

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, as_defaults(locals()), options)

    def _options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        options = super()._options(group)
        _refuse_zero("eps[0]", self._value(group, "eps")[0])
        return options


class AdEMAMix(Optimizer):
    """`pytorch_optimizer.AdEMAMix`, fused. As there, the decay joins the gradient by default."""

    _rule = optimizer.AdEMAMix
    _renamed = option_names(
        "alpha",
        "fixed_decay",
        eps="epsilon",
        weight_decouple="decouple",
        t_alpha_beta3="alpha_warmup",
    ) | {"betas": ("beta1", "beta2", "beta3")}
    _state_names = MOMENTS | {"slow_moment": "exp_avg_slow"}
    _may_be_none = ("alpha_warmup",)

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        betas: tuple[Any, Any, Any] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        weight_decouple: bool = False,
        fixed_decay: bool = False,
        alpha: float = 5.0,
        t_alpha_beta3: float | None = None,
        eps: float = 1e-8,
        maximize: bool = False,
        foreach: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(params, as_defaults(locals()), options)

    def _options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        options = super()._options(group)
        if options["fixed_decay"] and not options["decouple"]:
            raise ValueError(
                "fixed_decay=True scales the decoupled decay: it needs weight_decouple"
            )
        return options | {"beta3_warmup": options["alpha_warmup"]}


class Prodigy(Optimizer):
    """`prodigyopt.Prodigy`, fused. Its `d` is in `state[p]` and in `reported()`, not in a group."""

    _rule = optimizer.Prodigy
    _renamed = option_names(
        "betas",
        "beta3",
        "decouple",
        "use_bias_correction",
        "safeguard_warmup",
        "d0",
        "d_coef",
        "growth_rate",
        eps="epsilon",
    )
    _state_names = MOMENTS
    _may_be_none = ("beta3",)
    _refused = {
        "fsdp_in_use": (False, "the sums are not added up over FSDP1's flat parameters"),
        "slice_p": (1, "d is estimated from all elements. To save memory, pass optim_bits=8"),
    }

    def __init__(
        self,
        params: Any,
        lr: Any = 1.0,
        betas: Betas = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, as_defaults(locals()), options)

    def _options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        _refuse_zero("beta3", self._value(group, "beta3"))
        listed = group.get("params")  # a new group may have a generator, which must not be used up
        if isinstance(listed, list) and any(hasattr(p, "_fsdp_flattened") for p in listed):
            raise ValueError(f"Prodigy cannot run under FSDP1: {self._refused['fsdp_in_use'][1]}")
        return super()._options(group)


class SOAP(Optimizer):
    """`pytorch_optimizer.SOAP`, with all but its products and factorizations fused."""

    _rule = optimizer.SOAP
    _renamed = option_names(
        "betas",
        "shampoo_beta",
        "precondition_frequency",
        "max_precondition_dim",
        "correct_bias",
        "normalize_gradient",
        eps="epsilon",
    )
    _state_names = MOMENTS
    _refused = {
        "merge_dims": (False, "each axis has a basis of its own"),
        "precondition_1d": (False, "a vector is not rotated"),
        "data_format": ("channels_first", "no axes are merged, so their order does not matter"),
    }

    def __init__(
        self,
        params: Any,
        lr: Any = 3e-3,
        betas: Betas = (0.95, 0.95),
        shampoo_beta: float | None = None,
        weight_decay: float = 1e-2,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 10000,
        merge_dims: bool = False,
        precondition_1d: bool = False,
        correct_bias: bool = True,
        normalize_gradient: bool = False,
        data_format: str = "channels_first",
        eps: float = 1e-8,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, as_defaults(locals()), options)
