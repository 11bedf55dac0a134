"""A copy of the network and its loss on each device, kept in sync with the user's objects."""

import warnings
from typing import Any

from dualopt.eager.ops.transfer import convert
from dualopt.eager.tensor import Tensor, tick
from dualopt.kernels.caller import users_frame
from dualopt.module.replica import Replica
from dualopt.module.structure import Structure
from dualopt.module.weights import Weights
from dualopt.nn.layer import Layer
from dualopt.parallel.reducer import overwrite

_RESTLESS = 16  # batches in a row with a change, after which a warning is given


class Copies:
    """The replicas. The first runs the user's own objects, and the others follow them."""

    def __init__(self, network: Layer, loss: Any, weights: Weights) -> None:
        weights.tie(network)
        self._network, self._loss, self._weights = network, loss, weights
        self._changes_in_a_row = 0
        self._replicate()

    @property
    def changed(self) -> bool:
        """Whether the user's objects hold anything else than the replicas do."""
        return self._structure.changed() is not None

    def _look(self) -> Structure:
        return Structure(self._network, self._loss, self._weights.network)

    def _check_members(self, *, averaging: bool) -> None:
        """A new buffer does no harm only where no other replica or network holds the old one."""
        borrowed = self._network is not self._weights.network
        self._weights.check_members(self._network, buffers=averaging or borrowed)

    def _replicate(self) -> None:
        """Copy the objects anew, around the weights that each device has already."""
        weights, pair = self._weights, (self._network, self._loss)
        for layer in pair:
            if isinstance(layer, Layer):
                layer.to(weights.devices[0].place)
        structure, own = self._look(), weights.replicas[0]
        replicas = [Replica(*pair, weights.devices[0])]
        layers: list[tuple[Layer, Layer]] = []
        tensors: list[tuple[Tensor, Tensor]] = []
        for named, device in zip(weights.replicas[1:], weights.devices[1:], strict=True):
            copied, twins = structure.copy(pair, {own[name]: t for name, t in named.items()})
            replicas.append(Replica(*copied, device))
            layers += [(x, twins[id(x)]) for x in structure.layers if id(x) in twins]
            for tensor in (x for x in structure.tensors if id(x) in twins):
                convert(twins[id(tensor)], device, None)
                tensors.append((tensor, twins[id(tensor)]))
        self.replicas, self._structure = replicas, structure
        self._layers, self._tensors = layers, tensors
        self._constants = [(x, twin) for x, twin in tensors if x not in weights.names]
        self._settled_at = tick()

    def follow(self, *, training: bool, averaging: bool) -> None:
        """Before a batch: bring each change of the user's to all replicas, or raise.

        Args:
            averaging: Whether buffers are averaged, among these replicas or with other ranks'.
        """
        if (changed := self._structure.changed()) is not None:
            self._check_members(averaging=averaging)
        self._weights.spread()
        written = [(x, t) for x, t in self._constants if x._memory.written > self._settled_at]
        if changed is not None or any(x._dtype != twin._dtype for x, twin in written):
            self._replicate()
        else:
            for tensor, twin in written:
                overwrite(twin, tensor._device, tensor._data)
        if self._network.training != training:
            self._network.train() if training else self._network.eval()
        for layer, twin_layer in self._layers:
            if twin_layer.training != layer.training:
                twin_layer.training = layer.training
        for tensor, twin in self._tensors:
            twin.stop_gradient = tensor.stop_gradient
        self._changes_in_a_row = 0 if changed is None else self._changes_in_a_row + 1
        if self._changes_in_a_row == _RESTLESS:
            warnings.warn(
                f"a {type(changed).__name__} in the network or the loss changes before each batch, "
                "so each batch is recorded anew. Keep a number that changes in a tensor, and "
                "write it with set_value.",
                stacklevel=users_frame()[1],
            )

    def settle(self, *, averaging: bool) -> None:
        """After a batch: accept what `forward` changed. Each replica made that change itself."""
        self._weights.settle()
        self._settled_at = tick()
        if self._structure.changed() is not None:
            self._check_members(averaging=averaging)
            self._structure = self._look()
