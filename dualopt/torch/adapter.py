"""The base of our `torch.optim.Optimizer` subclasses."""

from collections.abc import Callable, Mapping, Sequence
from operator import is_
from typing import Any, ClassVar

import torch

from dualopt import optimizer
from dualopt.nn.clip import ClipGradByGlobalNorm
from dualopt.optimizer.declarations import SHARED_OPTIONS
from dualopt.optimizer.definition import Definition
from dualopt.optimizer.groups import Groups
from dualopt.optimizer.lr.source import RateSource
from dualopt.optimizer.step.engine import Engine
from dualopt.options import refuse
from dualopt.torch.bridge import Bridge
from dualopt.torch.memory import from_torch, on_stream_of
from dualopt.torch.translation import Dialect

_OURS: dict[str, Any] = {
    name: kind.default for name, kind in SHARED_OPTIONS.items() if name != "maximize"
}
_OURS["max_grad_norm"] = None
"""Our keyword options, with their defaults. A loaded state dict leaves them as they are."""


def _clip(max_grad_norm: float | None) -> ClipGradByGlobalNorm | None:
    return None if max_grad_norm is None else ClipGradByGlobalNorm(max_grad_norm)


class Optimizer(torch.optim.Optimizer):
    """A torch optimizer whose step is one of dualopt's fused kernels.

    Beside torch's arguments, each class and each group takes `multi_precision`,
    `stochastic_rounding`, `optim_bits`, `min_8bit_size` and `percentile_clipping`, as
    `dualopt.optimizer.Optimizer` does, and `max_grad_norm`, a fused clip by the global norm that
    leaves `p.grad` as it was. `foreach` and `fused` choose among torch's implementations; whatever
    their values, the step here is fused.
    """

    _rule: ClassVar[type[optimizer.Optimizer]]
    _renamed: ClassVar[Mapping[str, str]] = {}
    """Our name for each of torch's options. "betas" becomes two."""
    _state_names: ClassVar[Mapping[str, str]] = {}
    """Torch's name for each of our accumulators."""
    _counts: ClassVar[bool] = True
    """Whether torch's class keeps a step count."""
    _fixed: ClassVar[Sequence[str]] = ()
    """Those of torch's options that the class's name settles, whatever a state dict says."""

    # Class-level, since torch pickles only the defaults, the groups and the state.
    _bridge: Bridge | None = None
    _seen: Sequence[list[Any]] = ()

    def __init__(self, params: Any, defaults: dict[str, Any], options: Mapping[str, Any]) -> None:
        if unknown := sorted(set(options) - set(_OURS)):
            raise TypeError(
                f"unknown option {unknown[0]!r}; dualopt adds {sorted(_OURS)} to torch's"
            )
        super().__init__(params, {"maximize": False, **defaults, **_OURS, **options})
        self._checked(self.defaults)

    def _new_engine(self, options: dict[str, Any]) -> Engine:
        """Return an engine with no groups yet, and with these options for all of them."""
        methods = object.__new__(self._rule)  # our own rules read nothing from their instance
        groups = Groups(methods.hyperparameters, self._options(self.defaults) | options)
        return Engine(
            Definition.of(methods, methods), groups, RateSource(1.0), torch.initial_seed()
        )

    def _empty_engine(self) -> Engine:
        clip = _clip(self.defaults["max_grad_norm"])
        return self._new_engine({} if clip is None else {"grad_clip": clip})

    def _options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """Return a group's options under our names."""
        refuse("capturable", group.get("capturable"), "a step cannot be captured in a CUDA graph")
        refuse("differentiable", group.get("differentiable"), "autograd cannot see into a kernel")
        given = {ours: group[theirs] for theirs, ours in self._renamed.items()}
        if "betas" in given:
            given["beta1"], given["beta2"] = given.pop("betas")
        given |= {name: group[name] for name in SHARED_OPTIONS} | {"learning_rate": group["lr"]}
        options = {k: from_torch(v) if isinstance(v, torch.Tensor) else v for k, v in given.items()}
        if group["max_grad_norm"] != self.defaults["max_grad_norm"]:
            options["grad_clip"] = _clip(group["max_grad_norm"])
        return options

    def _checked(self, group: Mapping[str, Any]) -> None:
        self._empty_engine().groups.add({"params": [], **self._options(group)})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group as torch does, if its options are valid."""
        if isinstance(param_group, dict):
            self._checked(self.defaults | param_group)
        super().add_param_group(param_group)

    def _new_bridge(
        self, groups: Sequence[Mapping[str, Any]], state: Mapping[Any, Any], earlier: Bridge | None
    ) -> Bridge:
        dialect = Dialect(self._state_names, self._counts)
        listed = [(group["params"], self._options(group)) for group in groups]
        bridge = Bridge(self._empty_engine(), listed, dialect)
        bridge.take_state(state, earlier)
        return bridge

    def _values(self) -> list[list[Any]]:
        """Return each group's values, and its betas one by one: a list can change in place."""
        return [[*group.values(), *group.get("betas", ())] for group in self.param_groups]

    def _use(self, bridge: Bridge) -> Bridge:
        bridge.publish(self.state)
        # Nothing counts as seen, since torch's load copies the groups, tensor rates included.
        self._bridge, self._seen = bridge, [[] for _ in self.param_groups]
        return bridge

    def _current_bridge(self) -> Bridge | None:
        """Return the bridge with the groups' present numbers, unless it no longer fits."""
        bridge = self._bridge
        if bridge is None or not bridge.fits(self.param_groups, self.state):
            return None
        values = self._values()
        for number, (now, seen) in enumerate(zip(values, self._seen, strict=True)):
            same = len(now) == len(seen) and all(map(is_, now, seen))
            if not (same or bridge.set_options(number, self._options(self.param_groups[number]))):
                return None
        self._seen = values
        return bridge

    def _stream(self) -> Any:
        first = next((group["params"][0] for group in self.param_groups if group["params"]), None)
        return on_stream_of(torch.device("cpu") if first is None else first.device)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, after calling `closure` if there is one."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with self._stream():
            bridge = self._current_bridge()
            if bridge is None or not bridge.step(self.state):
                bridge = self._new_bridge(self.param_groups, self.state, self._bridge)
                self._use(bridge).step(self.state)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Return the state as torch does. In 32 bits, it loads into torch's class of this name."""

        def count_in_floats(_: Any, packed: dict[str, Any]) -> None:
            for key, entry in packed["state"].items():
                packed["state"][key] = dict(entry)
                if isinstance(step := entry.get("step"), torch.Tensor):
                    exact = torch.float32 if step < 2**24 else torch.float64
                    packed["state"][key]["step"] = step.to("cpu", exact)

        with self.register_state_dict_post_hook(count_in_floats, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load ours or torch's, in 8 or 32 bits. All is checked before anything changes."""
        built: list[Bridge] = []

        # Torch would cast masters and 8-bit codes to the parameters' dtype, so it gets no state.
        def take(_: Any, given: dict[str, Any]) -> dict[str, Any]:
            saved = given["param_groups"]
            if [len(g["params"]) for g in saved] != [len(g["params"]) for g in self.param_groups]:
                raise ValueError(
                    "the state dict's groups do not have the sizes of this optimizer's"
                )
            if strays := set(given["state"]).difference(*(g["params"] for g in saved)):
                raise ValueError(f"the state dict has state for {strays}, which no group lists")
            groups: list[dict[str, Any]] = []
            state: dict[torch.Tensor, Any] = {}
            for old, new in zip(self.param_groups, saved, strict=True):
                if lacking := [k for k in self._renamed if k not in new]:
                    raise ValueError(f"the state dict is of another optimizer: it lacks {lacking}")
                groups.append(
                    {**old, **new, **{name: old[name] for name in (*_OURS, *self._fixed)}}
                )
                entries = (given["state"].get(index, {}) for index in new["params"])
                state.update(zip(old["params"], entries, strict=True))
            pairs = zip(groups, self.param_groups, strict=True)
            filled = [{**group, "params": old["params"]} for group, old in pairs]
            built.append(self._new_bridge(filled, state, None))
            return {"state": {}, "param_groups": groups}

        def install(_: Any) -> None:
            self._use(built[0])

        with (
            self._stream(),
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)
