"""Loss scaling, which keeps small float16 gradients from vanishing."""

import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from dualopt.eager import leaves
from dualopt.eager.arguments import checked
from dualopt.eager.autocast import casting
from dualopt.eager.capturing import refuse_in_capture
from dualopt.eager.ops.arithmetic import maximum, minimum, where
from dualopt.eager.ops.creation import zeros_like
from dualopt.eager.ops.transfer import convert
from dualopt.eager.ops.writes import assign, guarded_assign
from dualopt.eager.paths import PerPath
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import no_grad
from dualopt.kernels.dtypes import BOOL, FLOAT32, INT64
from dualopt.kernels.places import device_at
from dualopt.kernels.settings import Scope
from dualopt.optimizer.base import Optimizer, custody_of, under_scale
from dualopt.optimizer.state.store import scalar
from dualopt.optimizer.step.gate import LossScale, Scaling
from dualopt.options import Choice, Number

_SCALE = Number(at_least=2.0**-126, at_most=2.0**127)
_COUNT, _PERIOD = Choice(0, at_least=0, at_most=2**62), Choice(1, at_least=1, at_most=2**62)
_OPTIONS: dict[str, Number | Choice] = {
    "incr_ratio": Number(above=1, at_most=2.0**127),
    "decr_ratio": Number(above=0, below=1),
    "incr_every_n_steps": _PERIOD,
    "decr_every_n_nan_or_inf": _PERIOD,
}


@checked
class GradScaler:
    """Multiplies the loss by a scale, and has the optimizer undo that and skip overflows.

    The skip and the scale's changes are decided on the device, so every call records into a
    program, and none waits for the host. A setter also reaches programs that are already recorded.

    Args:
        enable: If False, the calls pass through unscaled.
        incr_ratio, incr_every_n_steps: The scale grows by this after so many finite steps in a row.
        decr_ratio, decr_every_n_nan_or_inf: It shrinks by this, though not to below 1, after so
            many overflows in a row.
        use_dynamic_loss_scaling: If False, the scale stays; overflows are still skipped.

    >>> w, scaler = dualopt.Parameter([1.0]), dualopt.amp.GradScaler()
    >>> _ = scaler.minimize(optimizer.SGD(0.25, [w]), scaler.scale(w * w))
    >>> w.item(), scaler.last_step_skipped()
    (0.5, False)
    """

    _unscaled = PerPath[frozenset[weakref.ref[Optimizer]]](
        undecided="whether the gradients are still scaled depends on which branch has run. "
        "Call unscale_() and step() in the same branch, or call update() after the branches."
    )

    def __init__(
        self,
        enable: bool = True,
        init_loss_scaling: float = 2.0**16,
        incr_ratio: float = 2.0,
        decr_ratio: float = 0.5,
        incr_every_n_steps: int = 2000,
        decr_every_n_nan_or_inf: int = 1,
        use_dynamic_loss_scaling: bool = True,
    ) -> None:
        self._enabled, self._dynamic = bool(enable), bool(use_dynamic_loss_scaling)
        device = device_at(None)
        self._first = first = float(_SCALE.checked("init_loss_scaling", init_loss_scaling))
        self._numbers: dict[str, Any] = {}
        # Programs read the options from tensors, so a setter reaches those already recorded.
        self._options = {
            name: scalar(1, FLOAT32 if isinstance(kind, Number) else INT64, device)
            for name, kind in _OPTIONS.items()
        }
        given = incr_ratio, decr_ratio, incr_every_n_steps, decr_every_n_nan_or_inf
        for name, value in zip(_OPTIONS, given, strict=True):
            self._store(name, value)
        flags = (scalar(False, BOOL, device) for _ in range(2))
        self._shared = LossScale(scalar(first, FLOAT32, device), *flags)
        self._state = {
            **vars(self._shared),
            "incr_count": scalar(0, INT64, device),
            "decr_count": scalar(0, INT64, device),
        }
        self._unscaled = frozenset()

    def _store(self, name: str, value: Any) -> None:
        number = _OPTIONS[name].checked(name, value)
        self._numbers[name] = number = float(number) if isinstance(number, Tensor) else number
        tensor = self._options[name]
        with tensor._device.active():
            tensor._device.write(tensor._data, np.array(number, tensor.dtype))

    def _set(self, name: str, value: Any) -> None:
        refuse_in_capture(f"set_{name}()", "Call it outside.")
        self._store(name, value)

    def _get(self, name: str) -> Any:
        refuse_in_capture(f"get_{name}()", "Call it outside.")
        return self._numbers[name]

    def _follow(self, tensor: Tensor) -> None:
        for own in (*self._state.values(), *self._options.values()):
            convert(own, tensor._device, None)

    def scale(self, var: Tensor) -> Tensor:
        """Return the loss times the scale, in at least float32."""
        if not isinstance(var, Tensor):
            raise TypeError(f"scale takes a tensor, got {type(var).__name__}")
        if not self._enabled:
            return var
        self._follow(var)
        with casting(None):
            return var * self._shared.scale

    def _stepping(self, optimizer: Optimizer) -> Scope:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"a scaler steps one of dualopt's optimizers, got {optimizer!r}")
        still_scaled = weakref.ref(optimizer) not in self._unscaled
        self._unscaled -= {weakref.ref(optimizer)}
        return under_scale(optimizer, Scaling(loss_scale_of(self), still_scaled))

    def step(self, optimizer: Optimizer) -> None:
        """Step on the unscaled gradients, or skip the step whole if one is not finite."""
        with self._stepping(optimizer):
            optimizer.step()

    def minimize(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Call `optimizer.minimize` on a scaled loss as `step` would, then `update`."""
        with self._stepping(optimizer):
            result = optimizer.minimize(*args, **kwargs)
        self.update()
        return result

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide each `p.grad` by the scale in place, to look at or change it before `step`."""
        if not self._enabled:
            return
        if weakref.ref(optimizer) in self._unscaled:
            raise RuntimeError("unscale_ has already been called for this optimizer's next step")
        engine = custody_of(optimizer).engine
        if parameters := engine.groups.parameters:
            with no_grad(), casting(None), leaves.changing_gradients(parameters) as gradients:
                self._divide(gradients, engine.gate_state().unscale_overflowed)
        self._unscaled |= {weakref.ref(optimizer)}

    def _divide(self, gradients: list[Tensor], flag: Tensor) -> None:
        """Unscale gradients in place, and set `flag` to whether one is not finite."""
        inverse, overflow = 1 / self._shared.scale.astype("float64"), zeros_like(flag)
        for gradient in gradients:
            wide = inverse.astype("float64" if gradient.dtype == "float64" else "float32")
            overflow = overflow | ~assign(gradient * wide, gradient).isfinite().all()
        assign(overflow, flag)
        if gradients:
            assign(self._shared.overflowed | overflow, self._shared.overflowed)

    def update(self) -> None:
        """Grow or shrink the scale, by whether a step has overflowed since the last update."""
        scale, overflowed = self._shared.scale, self._shared.overflowed
        self._unscaled = frozenset()
        if not self._enabled:
            return
        self._follow(scale)  # a step takes the scale to where its parameters are updated
        with no_grad(), casting(None):
            if self._dynamic:
                good = where(overflowed, 0, self._state["incr_count"] + 1)
                bad = where(overflowed, self._state["decr_count"] + 1, 0)
                larger = scale * self._options["incr_ratio"]
                smaller = maximum(scale * self._options["decr_ratio"], minimum(scale, 1))
                grows = good >= self._options["incr_every_n_steps"]
                shrinks = bad >= self._options["decr_every_n_nan_or_inf"]
                guarded_assign(
                    where(shrinks, smaller, where(grows & larger.isfinite(), larger, scale)), scale
                )
                guarded_assign(where(grows, 0, good), self._state["incr_count"])
                guarded_assign(where(shrinks, 0, bad), self._state["decr_count"])
            guarded_assign(zeros_like(overflowed), overflowed)

    def last_step_skipped(self) -> bool:
        """Return whether the last step, or its accumulation, was skipped. It waits for the GPU."""
        return bool(self._shared.skipped)

    def get_scale(self) -> float:
        """Return the current scale. It waits for the device."""
        return float(self._shared.scale) if self._enabled else 1.0

    def get_init_loss_scaling(self) -> float:
        """Return the scale as it was last given, set or loaded. `get_scale` has the current one."""
        refuse_in_capture("get_init_loss_scaling()", "Call it outside.")
        return self._first

    def set_init_loss_scaling(self, new_init_loss_scaling: float) -> None:
        """Set the current scale."""
        scale = float(_SCALE.checked("new_init_loss_scaling", new_init_loss_scaling))
        self._shared.scale.set_value(scale)
        self._first = scale

    def get_incr_ratio(self) -> float:
        """Return the factor by which the scale grows."""
        return float(self._get("incr_ratio"))

    def set_incr_ratio(self, new_incr_ratio: float) -> None:
        """Set the factor by which the scale grows."""
        self._set("incr_ratio", new_incr_ratio)

    def get_decr_ratio(self) -> float:
        """Return the factor by which the scale shrinks."""
        return float(self._get("decr_ratio"))

    def set_decr_ratio(self, new_decr_ratio: float) -> None:
        """Set the factor by which the scale shrinks."""
        self._set("decr_ratio", new_decr_ratio)

    def get_incr_every_n_steps(self) -> int:
        """Return after how many finite steps in a row the scale grows."""
        return int(self._get("incr_every_n_steps"))

    def set_incr_every_n_steps(self, new_incr_every_n_steps: int) -> None:
        """Set after how many finite steps in a row the scale grows."""
        self._set("incr_every_n_steps", new_incr_every_n_steps)

    def get_decr_every_n_nan_or_inf(self) -> int:
        """Return after how many overflows in a row the scale shrinks."""
        return int(self._get("decr_every_n_nan_or_inf"))

    def set_decr_every_n_nan_or_inf(self, new_decr_every_n_nan_or_inf: int) -> None:
        """Set after how many overflows in a row the scale shrinks."""
        self._set("decr_every_n_nan_or_inf", new_decr_every_n_nan_or_inf)

    def is_use_dynamic_loss_scaling(self) -> bool:
        """Return whether the scale grows and shrinks."""
        return self._dynamic

    def is_enable(self) -> bool:
        """Return whether the scaler scales."""
        return self._enabled

    def state_dict(self) -> dict[str, Any]:
        """Return the scale, its counts and its flags, as plain numbers. Options are not in it."""
        return {name: tensor.item() for name, tensor in self._state.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned. All is checked before anything changes."""
        if not isinstance(state_dict, Mapping) or set(state_dict) != set(self._state):
            raise ValueError(
                f"a scaler's state has the keys {list(self._state)}, got {state_dict!r}"
            )
        try:
            valid = {"scale": float(_SCALE.checked("scale", state_dict["scale"]))}
            for name in ("incr_count", "decr_count"):
                valid[name] = _COUNT.checked(name, state_dict[name])
            for name in ("overflowed", "skipped"):
                valid[name] = Choice(False).checked(name, state_dict[name])
        except TypeError as error:
            raise ValueError(f"in a scaler's state, {error}") from None
        for name, tensor in self._state.items():
            tensor.set_value(valid[name])
        self._first = valid["scale"]

    set_state_dict = load_state_dict


def loss_scale_of(scaler: GradScaler) -> LossScale | None:
    """Return what a scaler shares with a step, or None if it is turned off."""
    return scaler._shared if scaler._enabled else None
