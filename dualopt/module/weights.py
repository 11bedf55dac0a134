"""The replicas' tensors: copying them, sharing them between networks, and keeping them alike."""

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


def _moved(network: Layer, loss: Any, device: Device) -> tuple[Layer, Any]:
    return network.to(device.place), loss.to(device.place) if isinstance(loss, Layer) else loss


class Weights:
    """One network's parameters and buffers on each device. The first replica's are its own."""

    def __init__(self, network: Layer, devices: Sequence[Device]) -> None:
        self.devices, self._network = devices, network.to(devices[0].place)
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
        self.initialized = False
        self.settle()

    def _tie(self, network: Layer) -> None:
        """Put our tensors in the places of another network's tensors of the same names."""
        ours, ties = self._network.state_dict(), []
        for name, tensor in network.state_dict().items():
            if tensor in self.names:
                continue
            if name not in ours or form_of(name, ours[name]) != form_of(name, tensor):
                raise ValueError(f"the shared module has nothing like {form_of(name, tensor)}")
            ties.append(name)
        layers = dict(network._tree())
        for name in ties:
            path, _, attribute = name.rpartition(".")
            setattr(layers[path], attribute, ours[name])

    def replicate(self, network: Layer, loss: Any) -> list[tuple[Layer, Any]]:
        """Return the network and the loss for each device, working on these tensors."""
        self._tie(network)
        own, made = self.replicas[0], [_moved(network, loss, self.devices[0])]
        for replica, device in zip(self.replicas[1:], self.devices[1:], strict=True):
            memo = {id(own[name]): tensor for name, tensor in replica.items()}
            made.append(_moved(*deepcopy((network, loss), memo), device))
        return made

    def settle(self) -> None:
        """Note that what the first replica has written so far is none of the others' business."""
        self._settled_at = tick()

    def spread(self) -> None:
        """Copy to the other replicas what was written into the network from outside."""
        for name, tensor in self.replicas[0].items() if len(self.replicas) > 1 else ():
            if tensor._memory.written > self._settled_at:
                for replica in self.replicas[1:]:
                    overwrite(replica[name], tensor._device, tensor._data)
        self.settle()

    def split(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the network's state dict in two: the parameters, and the buffers."""
        named = self._network.state_dict().items()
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
        targets = self._network.state_dict()
        loaded = {targets[name] for name in values}
        for name, parameter in self._network.named_parameters():
            if initializer is not None and parameter not in loaded and parameter.ndim > 1:
                values[name] = initializer.values(parameter._shape, parameter._dtype)
        weights.load({name: targets[name] for name in values}, values, strict=True)
        self.initialized = True
        self.spread()
