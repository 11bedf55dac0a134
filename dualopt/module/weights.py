"""The replicas' tensors: copying them, sharing them between networks, and synchronizing them."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from dualopt.eager.ops.transfer import convert
from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Tensor, tick
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOATS
from dualopt.nn import weights
from dualopt.nn.initializer import Initializer
from dualopt.nn.layer import Layer
from dualopt.parallel.reducer import form_of, overwrite

_REBIND = "Call bind(force_rebind=True), and then init_optimizer for a new optimizer."


class Weights:
    """One network's parameters and buffers on each device. The first replica's are its own."""

    def __init__(self, network: Layer, devices: Sequence[Device], *, initialized: bool) -> None:
        self.devices, self.network = devices, network.to(devices[0].place)
        own: dict[str, Tensor] = {
            **dict(network.named_parameters()),
            **dict(network.named_buffers()),
        }
        self.replicas = [own]
        for device in devices[1:]:
            self.replicas.append(deepcopy(own))
            for tensor in self.replicas[-1].values():
                convert(tensor, device, None)
        self.names = {t: name for replica in self.replicas for name, t in replica.items()}
        self.averaged = [name for name, t in network.named_buffers() if t.dtype in FLOATS]
        self.initialized = initialized
        self.settle()

    def tie(self, network: Layer) -> None:
        """Put our tensors in the places of another network's tensors of the same names."""
        ours, ties = self.network.state_dict(), []
        for name, tensor in network.state_dict().items():
            if tensor in self.names:
                continue
            if name not in ours or form_of(name, ours[name]) != form_of(name, tensor):
                raise ValueError(
                    f"shared_module has no tensor that matches {form_of(name, tensor)}"
                )
            ties.append(name)
        layers = dict(network._tree())
        for name in ties:
            path, _, attribute = name.rpartition(".")
            setattr(layers[path], attribute, ours[name])

    def _strangers(self, network: Layer, *, buffers: bool) -> list[str]:
        new = {name: t for name, t in network.state_dict().items() if t not in self.names}
        return [name for name, tensor in new.items() if buffers or isinstance(tensor, Parameter)]

    def _is_converted(self, name: str) -> bool:
        tensor = self.replicas[0][name]
        same_dtype = tensor._dtype == self.replicas[-1][name]._dtype
        return not same_dtype or tensor._device is not self.devices[0]

    def outdated(self, *, buffers: bool) -> bool:
        """Return whether the network has since got parameters, or buffers, that replicas lack."""
        converted = any(map(self._is_converted, self.replicas[0]))
        return converted or bool(self._strangers(self.network, buffers=buffers))

    def check_members(self, network: Layer, *, buffers: bool) -> None:
        """Raise if the owning network, or one that shares these tensors, has gained new ones."""
        for owner in (network, self.network):
            if new := self._strangers(owner, buffers=buffers):
                raise RuntimeError(
                    f"the network got new tensors for {new} after bind, which the module would "
                    "neither train nor synchronize between replicas. To change values, write them "
                    f"with set_value or assign. {_REBIND}"
                )

    def settle(self) -> None:
        """Mark the first replica's writes so far as ones that `spread` must not copy."""
        self._settled_at = tick()

    def spread(self) -> None:
        """Copy to the other replicas what was written into the network from outside."""
        for name, tensor in self.replicas[0].items() if len(self.replicas) > 1 else ():
            if tensor._memory.written > self._settled_at:
                if self._is_converted(name):
                    raise RuntimeError(
                        f"{name!r} became {tensor.dtype.name} on {tensor.place.name} after bind, "
                        f"and the other replicas did not. {_REBIND}"
                    )
                for replica in self.replicas[1:]:
                    overwrite(replica[name], tensor._device, tensor._data)
        self.settle()

    def split(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the network's state dict in two: the parameters, and the buffers."""
        named = self.network.state_dict().items()
        parameters: dict[str, Tensor] = {k: t for k, t in named if isinstance(t, Parameter)}
        return parameters, {k: t for k, t in named if k not in parameters}

    def load(
        self,
        initializer: Initializer | None,
        given: Sequence[Mapping[str, Any] | None],
        *,
        allow_missing: bool,
        allow_extra: bool,
    ) -> None:
        """Write parameters and buffers, all or none. `initializer` fills the other matrices."""
        if not isinstance(initializer, Initializer | None):
            raise TypeError(f"initializer must be one of nn.initializer's, got {initializer!r}")
        values: dict[str, Any] = {}
        for kind, own, some in zip(("arg", "aux"), self.split(), given, strict=True):
            if some is None:
                continue
            if not isinstance(some, Mapping):
                raise TypeError(f"{kind}_params must be a dict, got {type(some).__name__}")
            if not allow_missing and (missing := [name for name in own if name not in some]):
                raise ValueError(
                    f"{kind}_params lacks {missing}. Pass allow_missing=True to go on."
                )
            if not allow_extra and (extra := [name for name in some if name not in own]):
                raise ValueError(f"the network has no {extra}. Pass allow_extra=True to go on.")
            values |= {name: value for name, value in some.items() if name in own}
        targets = self.network.state_dict()
        loaded = {targets[name] for name in values}
        for name, parameter in self.network.named_parameters():
            if initializer is not None and parameter not in loaded and parameter.ndim > 1:
                values[name] = initializer.values(parameter._shape, parameter._dtype)
        weights.load({name: targets[name] for name in values}, values, strict=True)
        self.initialized = True
        self.spread()
