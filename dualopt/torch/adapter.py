"""The base of our `torch.optim.Optimizer` subclasses."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from dualopt.optimizer import report
from dualopt.optimizer.step.buckets import BUCKET_BYTES, Handle, already_on_error
from dualopt.torch import from_bitsandbytes, masters, options, state_dicts
from dualopt.torch.averaging import swapped
from dualopt.torch.bridge import Bridge
from dualopt.torch.capture import check_capture
from dualopt.torch.gradients import may_overflow_unseen
from dualopt.torch.in_backward import InBackward, scaler_error
from dualopt.torch.options import ANY_RATE
from dualopt.torch.speaker import NEED_NEW_BRIDGE, Speaker
from dualopt.torch.watching import GroupValues


class Optimizer(Speaker):
    """A torch optimizer whose step is one of dualopt's fused kernels.

    Beside torch's arguments, each class and each group takes `multi_precision`, `master_bits`,
    `stochastic_rounding`, `optim_bits`, `min_8bit_size`, `offload`, `percentile_clipping`,
    `ema_decay`, `cautious`, `cautious_decay` and `lazy_mode`, as `dualopt.optimizer.Optimizer`
    does, and `max_grad_norm`, a fused clip by the global norm that leaves `p.grad` as it was.
    `foreach` and `fused` choose among torch's implementations; whatever their values, the step here
    is fused. With `fused=False`, `GradScaler` unscales the gradients itself.

    A group's "rule" is another of these classes, or one that `from_rule` takes. The group then has
    that class's arguments and state. Its "transposed" tells a rule that asks for a weight's inputs
    and outputs that the group's weights are `[in, out]`.

    Two options hold for all groups. `rounding_seed` keys the noise of stochastic rounding and of
    low-bit state. `sharded_over=True`, or a process group's `group_name`, tells the clip that other
    ranks hold the other parameters, as under ZeRO.
    """

    # Class-level, since torch pickles only the defaults, the groups and the state.
    _bridge: Bridge | None = None
    _is_swapped = False
    _in_backward: InBackward | None = None
    _seen: Sequence[GroupValues] = ()
    _captured: Sequence[object] = ()
    """What the launches in CUDA graphs work in."""

    def _follows(self, bridge: Bridge, *, scaled: bool) -> bool:
        """Give the bridge the groups' present numbers. Return False if it no longer fits."""
        if bridge.scaled != scaled or not bridge.fits(self.param_groups, self.state):
            return False
        for number, group in enumerate(self.param_groups):
            if not (changed := self._seen[number].changed(group)):
                continue
            if changed == ["lr"]:  # as after each step of most schedulers
                rate = options.number("lr", self._value(group, "lr"), ANY_RATE)
                follows = bridge.change_options(number, {"learning_rate": rate})
            elif follows := set(changed).isdisjoint(NEED_NEW_BRIDGE):
                follows = bridge.set_options(number, self._speaker(group)._options(group))
            if not follows:
                return False
            self._seen[number].note(group, changed)
        return True

    def _watched_bridge(self) -> Bridge:
        """Return a new bridge for steps, and watch the options that it was built from."""
        self._seen = [self._speaker(group)._watched(group) for group in self.param_groups]
        return self._new_bridge(self.param_groups)

    def _fitting_bridge(self, *, anew: bool = False) -> Bridge:
        """Return the bridge for a step without a scaler, which is built anew after a change."""
        self._settle()
        bridge, self._bridge = None if anew else self._bridge, None
        if bridge is None or not self._follows(bridge, scaled=False):
            bridge = self._watched_bridge()
        self._bridge = bridge
        return bridge

    def step_in_backward(self, bucket_bytes: int = BUCKET_BYTES) -> Handle:
        """From now on, update each parameter during `backward()`, and free its gradient there.

        The result has the bits of an ordinary step. Go on calling `step()` after each `backward()`.
        Code between the two finds no gradients, so `clip_grad_norm_` does nothing there. An error
        during `backward()` leaves some parameters updated.

        Args:
            bucket_bytes: Complete gradients wait until they have this size, to share a launch.

        Returns:
            A handle, whose `remove()`, or the end of whose `with` block, turns this off.
        """
        if self._in_backward is not None:
            raise already_on_error()
        self._in_backward = InBackward(self, bucket_bytes)
        return Handle(lambda: vars(self).pop("_in_backward").unhook())

    def _refuse_step(self) -> None:
        """Raise if the parameters do not hold the weights to train."""
        self._refuse_if_swapped()

    def _update(self) -> None:
        if self._is_swapped:
            self._refuse_if_swapped()
        if self._in_backward is not None:
            return self._in_backward.finish()
        own = self.__dict__
        for ruled in self._group_rules:
            if ruled.speaker._derived:
                self._settle()
                break
        scaling = (own.get("grad_scale"), own["found_inf"]) if "found_inf" in own else None
        bridge, self._bridge = self._bridge, None  # an error or interrupt leaves none half changed
        if bridge is not None and not self._follows(bridge, scaled=scaling is not None):
            bridge = None
        if torch.cuda._initialized and torch._C._cuda_isCurrentStreamCapturing():
            self._bridge = bridge
            self._captured = [*self._captured, check_capture(bridge, self.param_groups, self._seen)]
        if bridge is None or not bridge.step(self.state, scaling):
            bridge = self._watched_bridge()
            bridge.step(self.state, scaling)
        self._bridge = bridge
        return None

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    _observed_step = torch.optim.Optimizer.profile_hook_step(_step)

    # The kernels are already fused, and a new rate must compile nothing.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, after calling `closure` if there is one."""
        # Torch's wrapper costs more than a small step, so it runs only where something looks on.
        is_observed = self._has_hooks() or torch._C._autograd._profiler_enabled()
        if is_observed and not self._is_overridden():
            return self._observed_step() if closure is None else self._observed_step(closure)
        return self._update() if closure is None else self._step(closure)

    step.hooked = "on demand"  # torch leaves a step with this mark alone, and marks others True

    def _has_hooks(self) -> bool:
        own = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)

    def _is_overridden(self) -> bool:
        """Return whether torch has wrapped a subclass's `step`, and so runs the hooks itself."""
        return getattr(type(self).step, "hooked", None) is True

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Tells `GradScaler` to set `grad_scale` and `found_inf`, and neither unscale nor wait.

        That is right only if nothing stands between the scaler and the kernel. A wrapper that
        passed the question on would be given the scale in our place, so only the scaler itself is
        told yes. Hooks and replaced steps may read gradients, and expect no call on an overflow.
        """
        asker = sys._getframe(1).f_code
        if self._in_backward is not None and asker is torch.amp.GradScaler.step.__code__:
            raise scaler_error()
        if asker is not torch.amp.GradScaler.step.__code__ or not self._is_step_plain():
            return False
        if self._has_hooks() or self.defaults.get("fused") is False:
            return False
        found = (p.grad for group in self.param_groups for p in group["params"])
        return not may_overflow_unseen([gradient for gradient in found if gradient is not None])

    def _is_step_plain(self) -> bool:
        """Return whether `step` is ours, or ours inside a scheduler's counter of calls."""
        own: Any = vars(self).get("step")
        counts = hasattr(own, "_wrapped_by_lr_sched") and own.__wrapped__ is Optimizer.step
        return type(self).step is Optimizer.step and (own is None or counts)

    def _refuse_if_swapped(self) -> None:
        if self._is_swapped:
            raise RuntimeError(
                "this call is not allowed while the parameters hold the averaged weights: leave "
                "`with opt.averaged()` first"
            )

    def averaged(self) -> AbstractContextManager[None]:
        """Return the block in which the parameters hold the weights to evaluate with.

        Those are the average that `ema_decay` keeps, or else the rule's `evaluation_weights`. The
        block keeps a copy of the parameters, and restores every bit. A step inside it is an error.
        """
        return self._averaged()

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        self._refuse_if_swapped()
        self._settle()
        (bridge := self._new_bridge(self.param_groups)).take_state(self.state)
        self._is_swapped = True
        try:
            with swapped(bridge):
                yield
        finally:
            self._is_swapped = False

    def master_weights(self, model: torch.nn.Module | None = None) -> dict[Any, Any]:
        """Return a copy of each parameter in full precision, for export.

        Half precision without a master is widened, and a `DTensor` stays sharded.

        Args:
            model: If given, the result is its state dict, with those copies in it. Otherwise the
                keys are the parameters' names if they were given any, and else their positions.
        """
        self._refuse_step()
        return masters.take(self.param_groups, self.state, model)

    def set_master_weights(
        self, weights: Mapping[Any, torch.Tensor], model: torch.nn.Module | None = None
    ) -> None:
        """Give parameters these values, and keep the low bits in their masters.

        Args:
            weights: Some or all of what `master_weights` returns. A `DTensor` may be given whole.
            model: If given, the keys are those of its state dict. Its buffers, and parameters that
                are not this optimizer's, stay as they are: `load_state_dict` sets those.
        """
        self._refuse_step()
        self._settle()
        groups = self.param_groups
        masters.give(self._new_bridge(groups), groups, self.state, weights, model)

    def grad_norm(self) -> torch.Tensor:
        """Return the global norm that the last step's `max_grad_norm` saw, without waiting.

        It is a float64 tensor on the device, unscaled and before the clip, and infinite after an
        overflow under `GradScaler`. `max_grad_norm=math.inf` only measures.
        """
        if self._default("max_grad_norm") is None:
            raise RuntimeError(
                "grad_norm() needs the optimizer's max_grad_norm. With math.inf, it only measures."
            )
        if self._bridge is None:
            raise RuntimeError("there is no norm yet: call grad_norm() after a step")
        return self._bridge.grad_norm()

    def reported(self) -> dict[str, dict[str | int, torch.Tensor]]:
        """Return what the rules gave to `report` in each parameter's last update.

        The result is `{name: {parameter: number}}`, with each parameter's name if it was given one,
        and else its position. The numbers are float64 tensors on the parameter's device.
        """
        return {} if self._bridge is None else self._bridge.reported()

    def explain(self) -> str:
        """Return a report of a step's launches, its bytes per element, and the state's size."""
        bridge, groups = self._bridge, self.param_groups  # it knows which gradients were sparse
        pairs = zip(self._seen, groups, strict=False)
        changed = {name for seen, group in pairs for name in seen.changed(group)} - {"lr"}
        if bridge is None or changed or not bridge.fits(groups, self.state):
            bridge = self._new_bridge(groups)
        reports = {place: report.explain(part.engine) for place, part in bridge.parts.items()}
        if len(reports) == 1:
            return next(iter(reports.values()))
        return "\n".join(f"on {place}, {text}" for place, text in reports.items())

    def state_dict(self) -> dict[str, Any]:
        """Return the state as torch does. In 32 bits, it loads into torch's class of this name.

        With 8 or 4 bits and `DTensor` parameters, all ranks must call this.
        """

        def pack(_: Any, packed: dict[str, Any]) -> None:
            bridge = cache(lambda: self._new_bridge(self.param_groups))
            speakers = list(map(self._speaker, self.param_groups))
            dialects = [speaker._dialect for speaker in speakers]
            state_dicts.pack_state(packed, self.param_groups, dialects, bridge)
            packed["state"] = state_dicts.off_the_device(packed["state"], self.param_groups)
            groups = packed["param_groups"]
            for at, speaker in enumerate(speakers):
                rule = {} if speaker is self else {"rule": type(speaker).__name__}
                groups[at] = options.saved_group(
                    groups[at] | rule, speaker._ours(), speaker._derived
                )

        self._settle()
        with self.register_state_dict_post_hook(pack, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load ours, torch's or bitsandbytes'. All is checked before anything changes."""
        self._refuse_if_swapped()
        loaded: dict[torch.Tensor, dict[str, Any]] = {}

        def take(_: Any, given: dict[str, Any]) -> dict[str, Any]:
            live = self.param_groups
            state_dicts.check_sizes(live, given)
            moved = any(map(from_bitsandbytes.is_theirs, given["state"].values()))
            pairs = zip(live, given["param_groups"], strict=True)
            groups = [self._merged(own, saved, moved=moved) for own, saved in pairs]
            filled = [
                new | {"params": own["params"]} for own, new in zip(live, groups, strict=True)
            ]
            bridge, name = self._new_bridge(filled), type(self).__name__
            dialects = [self._speaker(group)._dialect for group in live]
            others, own = state_dicts.unpack_state(given, live, dialects, bridge, name)
            loaded.update(own)
            return {"state": others, "param_groups": groups}

        def install(_: Any) -> None:
            self._bridge = None
            for parameter, entry in loaded.items():
                self.state[parameter].update(entry)

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        rules = {"_group_rules": self._group_rules} if self._group_rules else {}
        state = state_dicts.off_the_device(self.state, self.param_groups)
        return {**super().__getstate__(), "state": state, **rules}
