"""torch.optim's classes, with Lion and Lamb: each a signature, and names for one of our rules."""

from collections.abc import Mapping
from typing import Any

from dualopt import optimizer
from dualopt.optimizer.algorithms.adamax import TorchAdamax
from dualopt.optimizer.algorithms.asgd import TorchASGD
from dualopt.optimizer.algorithms.decoupled import with_decoupled_decay
from dualopt.optimizer.algorithms.rmsprop import TorchRMSProp
from dualopt.optimizer.algorithms.sgd import TorchSGD
from dualopt.optimizer.algorithms.sparse_adam import TorchSparseAdam
from dualopt.options import Choice
from dualopt.torch.adapter import Optimizer
from dualopt.torch.options import choice

Betas = tuple[Any, Any]

_FLAG = Choice(False)
MOMENTS = {"moment1": "exp_avg", "moment2": "exp_avg_sq", "moment2_max": "max_exp_avg_sq"}


def option_names(*same: str, **renamed: str) -> dict[str, str | tuple[str, ...]]:
    """Return our name for each of torch's options, of which `weight_decay` is always one."""
    names = (*same, *renamed) if "weight_decay" in renamed else ("weight_decay", *same, *renamed)
    return {
        name: ("beta1", "beta2") if name == "betas" else renamed.get(name, name) for name in names
    }


def as_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a constructor's `locals()` as torch's defaults."""
    return {k: v for k, v in given.items() if k not in ("self", "params", "options", "__class__")}


class _EitherDecay(Optimizer):
    """An optimizer whose groups choose, by `decoupled_weight_decay`, how the decay acts."""

    _state_names = MOMENTS

    def _options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        options = super()._options(group)
        if choice("decoupled_weight_decay", self._value(group, "decoupled_weight_decay"), _FLAG):
            return options | {"decoupled_decay": options["weight_decay"], "weight_decay": None}
        return options | {"decoupled_decay": 0.0}


class SGD(Optimizer):
    """`torch.optim.SGD`, fused."""

    _rule = TorchSGD
    _renamed = option_names("momentum", "dampening", "nesterov")
    _state_names = {"velocity": "momentum_buffer"}
    _counts = False

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("nesterov needs a momentum above 0, and no dampening")
        super().__init__(params, as_defaults(locals()), options)


class Adam(_EitherDecay):
    """`torch.optim.Adam`, fused."""

    _rule = with_decoupled_decay(optimizer.Adam)
    _renamed = option_names("betas", "amsgrad", eps="epsilon")

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, as_defaults(locals()), options)


class AdamW(Adam):
    """`torch.optim.AdamW`, fused."""

    _fixed = ("decoupled_weight_decay",)

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(params, decoupled_weight_decay=True, **as_defaults(locals()), **options)


class SparseAdam(Optimizer):
    """`torch.optim.SparseAdam`, fused: only the rows of a sparse gradient are updated.

    Unlike torch's, it also takes a dense gradient, which has all rows.
    """

    _rule = TorchSparseAdam
    _renamed = {"betas": ("beta1", "beta2"), "eps": "epsilon"}
    _state_names = MOMENTS

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, as_defaults(locals()), options)

    @classmethod
    def _ours(cls) -> dict[str, Any]:
        return super()._ours() | {"lazy_mode": True}


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`, fused."""

    _rule = optimizer.Adagrad
    _renamed = option_names("lr_decay", "initial_accumulator_value", eps="epsilon")

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(params, as_defaults(locals()), options)

    def share_memory(self) -> None:
        """Make all state and move it to shared memory, for processes that train together."""
        self._new_bridge(self.param_groups).make_state(self.state)
        for group in self.param_groups:
            for parameter in group["params"]:
                for key, value in self.state[parameter].items():
                    if key != "step" and self._dialect.owns(key, value):  # each counts its own
                        value.share_memory_()


class RMSprop(Optimizer):
    """`torch.optim.RMSprop`, fused."""

    _rule = TorchRMSProp
    _renamed = option_names("momentum", "centered", alpha="rho", eps="epsilon")
    _state_names = {"mean_square": "square_avg", "mean": "grad_avg", "velocity": "momentum_buffer"}

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, as_defaults(locals()), options)


class Adadelta(Optimizer):
    """`torch.optim.Adadelta`, fused."""

    _rule = optimizer.Adadelta
    _renamed = option_names("rho", eps="epsilon")
    _state_names = {"mean_square": "square_avg", "mean_square_step": "acc_delta"}

    def __init__(
        self,
        params: Any,
        lr: Any = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, as_defaults(locals()), options)


class Adamax(Optimizer):
    """`torch.optim.Adamax`, fused."""

    _rule = TorchAdamax
    _renamed = option_names("betas", eps="epsilon")
    _state_names = {"moment": "exp_avg", "inf_norm": "exp_inf"}

    def __init__(
        self,
        params: Any,
        lr: Any = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, as_defaults(locals()), options)


class NAdam(_EitherDecay):
    """`torch.optim.NAdam`, fused."""

    _rule = with_decoupled_decay(optimizer.NAdam)
    _renamed = option_names("betas", "momentum_decay", eps="epsilon")

    def __init__(
        self,
        params: Any,
        lr: Any = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, as_defaults(locals()), options)


class RAdam(_EitherDecay):
    """`torch.optim.RAdam`, fused."""

    _rule = with_decoupled_decay(optimizer.RAdam)
    _renamed = option_names("betas", eps="epsilon")

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, as_defaults(locals()), options)


class ASGD(Optimizer):
    """`torch.optim.ASGD`, fused."""

    _rule = TorchASGD
    _renamed = option_names("lambd", "alpha", "t0")

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, as_defaults(locals()), options)


class Rprop(Optimizer):
    """`torch.optim.Rprop`, fused."""

    _rule = optimizer.Rprop
    _renamed = {"etas": ("eta_minus", "eta_plus"), "step_sizes": ("min_step", "max_step")}
    _state_names = {"previous": "prev"}

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, as_defaults(locals()), options)


class Lion(Optimizer):
    """`dualopt.optimizer.Lion` as a torch optimizer."""

    _rule = optimizer.Lion
    _renamed = option_names("betas")
    _state_names = {"moment": "exp_avg"}

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, as_defaults(locals()), options)


class Lamb(Optimizer):
    """`dualopt.optimizer.Lamb` as a torch optimizer."""

    _rule = optimizer.Lamb
    _renamed = option_names(
        "betas", "always_adapt", eps="epsilon", weight_decay="lamb_weight_decay"
    )
    _state_names = MOMENTS

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        always_adapt: bool = False,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, as_defaults(locals()), options)
