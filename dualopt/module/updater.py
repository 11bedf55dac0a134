"""A module's optimizer and store: choosing them, and the step that modules may share."""

import os
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from dualopt import optimizer as optimizers
from dualopt.amp.scaler import GradScaler, loss_scale_of
from dualopt.eager.tensor import Tensor
from dualopt.kernels.launch import Array
from dualopt.kvstore.store import KVStore, team_of
from dualopt.module.weights import Weights
from dualopt.optimizer.base import Optimizer
from dualopt.optimizer.step.gate import Scaling
from dualopt.parallel.files import load_states, save_states
from dualopt.parallel.reducer import Weighing
from dualopt.parallel.team import Named

_LARGE = 2**24  # with a larger tensor, the host's update would keep the devices waiting
_BY_NAME = {
    name.lower(): kind
    for name in optimizers.__all__
    if isinstance(kind := getattr(optimizers, name), type) and Optimizer in kind.__mro__[1:]
}


def optimizer_from(given: Optimizer | str, options: Any) -> Optimizer:
    """Return an optimizer from itself, or from its name and keyword arguments."""
    if isinstance(given, Optimizer):
        if options:
            raise ValueError(
                "optimizer_params goes with an optimizer's name, not with an optimizer"
            )
        return given
    if not isinstance(given, str) or given.lower() not in _BY_NAME:
        raise ValueError(
            f"optimizer must be an Optimizer or one of {sorted(_BY_NAME)}, got {given!r}"
        )
    made: Optimizer = _BY_NAME[given.lower()](**{"learning_rate": 0.01, **dict(options or {})})
    return made


def store_from(
    given: KVStore | str | None, weights: Weights, on_store: bool | None
) -> tuple[KVStore | None, bool]:
    """Return the store, if there is to be one, and whether it updates."""
    store = given if isinstance(given, KVStore | None) else KVStore(given)
    if (
        isinstance(given, str)
        and len(weights.devices) == 1
        and "dist" not in given
        and not on_store
    ):
        store = None
    if store is None:
        if on_store:
            raise ValueError("update_on_kvstore=True needs a store")
        return None, False
    if on_store is None:
        sizes = (parameter.size for parameter in weights.split()[0].values())
        on_store = store.type != "local" or max(sizes, default=0) <= _LARGE
    return store, bool(on_store)


class Updater:
    """Steps one optimizer on the gradients of any of the modules that share some weights."""

    def __init__(
        self,
        optimizer: Optimizer,
        weights: Weights,
        store: KVStore | None,
        on_store: bool,
        scaler: GradScaler | None,
    ) -> None:
        if not isinstance(scaler, GradScaler | None):
            raise TypeError(f"scaler must be an amp.GradScaler, got {scaler!r}")
        self.optimizer, self.store, self.on_store, self.scaler = optimizer, store, on_store, scaler
        self._weights = weights
        self._scaling = Scaling(None if scaler is None else loss_scale_of(scaler))
        weights.spread()
        self._team = team_of(optimizer, weights.replicas, store, on_store=on_store)
        weights.settle()
        self.world, here = self._team.world, len(weights.devices)
        counts = [here] if self.world is None else self.world.poll("counting replicas", here)
        self.first = [0, *accumulate(counts)][0 if self.world is None else self.world.rank]
        """The number of this process's first replica among those of all ranks."""
        self._added: dict[str, Array] = {}

    @property
    def scale(self) -> Tensor | None:
        """What the loss is multiplied by."""
        return None if (scale := self._scaling.loss_scale) is None else scale.scale

    def broadcast(self) -> None:
        """Give all replicas rank 0's weights."""
        self._team.broadcast()
        self._weights.settle()

    def add(self, gradients: Sequence[Named], samples: Sequence[int], weighing: Weighing) -> None:
        """Add a batch's gradient to what the next step uses."""
        device = self._team.device
        for name, total in self._team.combine(gradients, samples, weighing).items():
            with device.active():
                self._added[name] = (
                    self._added[name] + total if name in self._added else total.copy()
                )

    def step(
        self, gradients: Sequence[Named] | None, samples: Sequence[int], weighing: Weighing
    ) -> None:
        """Update by these gradients, or with None by those that were added."""
        sums: Mapping[str, Array] = self._added
        if gradients is not None:
            sums = self._team.combine(gradients, samples, weighing)
        self._weights.spread()
        self._team.step(sums, self._scaling)
        self._added = {}
        self._team.average(self._weights.averaged, samples)
        self._weights.settle()
        if self.scaler is not None:
            self.scaler.update()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the optimizer's whole state."""
        save_states(self.optimizer, path, self.world)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Load the optimizer's state."""
        load_states(self.optimizer, path)
