"""A team: replicas of one model, here and on other ranks, that take each step together."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from dualopt.eager.dispatch import mark_written
from dualopt.eager.interrupts import uninterrupted
from dualopt.eager.tensor import Tensor, tick
from dualopt.kernels.launch import Array
from dualopt.kvstore.store import KVStore
from dualopt.optimizer.base import Optimizer
from dualopt.optimizer.engine import Engine
from dualopt.optimizer.gate import LossScale
from dualopt.optimizer.placement import Placement
from dualopt.optimizer.snapshot import copy_state
from dualopt.parallel.reducer import Reducer, Weighing, dense_on, form_of, overwrite
from dualopt.parallel.server import Server, Taken, agree, place

Named: TypeAlias = Mapping[str, Tensor]


class _OnStore:
    """The store updates its values, and the replicas pull them."""

    def __init__(
        self, optimizer: Optimizer, members: Named, replicas: Sequence[Named], store: KVStore
    ) -> None:
        store._values |= {key: store._beside(parameter) for key, parameter in members.items()}
        self._server: Server = store._serve(optimizer, members)
        self._replicas, self._pulled_at = replicas, tick()

    def step(self, sums: Mapping[str, Array], scale: LossScale | None, still_scaled: bool) -> None:
        values = self._server.values
        for key, parameter in self._server.members.items():
            if parameter._memory.written > self._pulled_at:  # as by loading weights
                overwrite(values[key], parameter._device, parameter._data)
        for key in self._server.step(sums, scale, still_scaled):
            for replica in self._replicas:
                overwrite(replica[key], values[key]._device, values[key]._data)
        self._pulled_at = tick()


class _OnReplicas:
    """Each replica updates itself, with a state of its own."""

    def __init__(
        self, optimizer: Optimizer, members: Named, replicas: Sequence[Named], reducer: Reducer
    ) -> None:
        self._members, self._replicas, self._device = members, replicas, reducer.device
        self._engine = engine = optimizer._engine
        agree(optimizer, reducer.world)
        place(engine, Placement())
        self._placement = engine.placement
        engine.route = Taken() if len(replicas) > 1 or reducer.world else None
        self._twins = [engine.twin() for _ in replicas[1:]]
        self._scales: dict[Engine, LossScale] = {}
        self._loads: int | None = None

    def _scale_of(self, twin: Engine, scale: LossScale | None) -> LossScale | None:
        """Return a twin's own copy of the loss scale, whose flags nobody reads."""
        if scale is None:
            return None
        if twin not in self._scales:
            self._scales[twin] = LossScale(*(t.clone() for t in vars(scale).values()))
        self._scales[twin].scale.set_value(scale.scale)
        return self._scales[twin]

    def step(self, sums: Mapping[str, Array], scale: LossScale | None, still_scaled: bool) -> None:
        engine, members = self._engine, self._members
        if engine.placement is not self._placement and (self._twins or engine.route):
            raise RuntimeError("this optimizer has since been given to something else")
        if self._loads != engine.loads:
            for twin, replica in zip(self._twins, self._replicas[1:], strict=True):
                copy_state(engine, twin, Placement({p: replica[k] for k, p in members.items()}))
            self._loads = engine.loads
        if not (given := [key for key in sums if not members[key].stop_gradient]):
            return
        parameters = [members[key] for key in given]
        scales = [scale, *(self._scale_of(twin, scale) for twin in self._twins)]
        for one, replica, own in zip([engine, *self._twins], self._replicas, scales, strict=True):
            device = replica[given[0]]._device
            gradients = [dense_on(device, Tensor(sums[key], self._device)) for key in given]
            mark_written([replica[key]._memory for key in members])
            with device.active():
                one.step(device, parameters, gradients, own, still_scaled)


class Team:
    """Combines replicas' gradients, has the optimizer step once on them, and averages buffers.

    Args:
        replicas: Each replica's tensors by name. The optimizer's parameters are the first one's.
        on_store: Whether the store updates. Otherwise it, if there is one, only sums.
    """

    def __init__(
        self, optimizer: Optimizer, replicas: Sequence[Named], store: KVStore | None, on_store: bool
    ) -> None:
        self.optimizer, self._replicas = optimizer, replicas
        self._store = store if on_store else None
        first = next(iter(replicas[0].values()))
        self._reducer = Reducer(first._device, None) if store is None else store._reducer_for(first)
        self.world, self.device = self._reducer.world, self._reducer.device
        self._admit()
        self.broadcast()

    def _admit(self) -> None:
        """Take in the optimizer's parameters."""
        own, members = self._replicas[0], self.optimizer._groups.members
        self._members = {key: tensor for key, tensor in own.items() if tensor in members}
        found = set(self._members.values())
        if strangers := [m.key for p, m in members.items() if p not in found]:
            raise ValueError(f"the optimizer's parameter {strangers[0]!r} is not the network's")
        self._forms = [form_of(key, tensor) for key, tensor in self._members.items()]
        if self.world is not None:
            self.world.meet("the start of training", [str(form_of(*item)) for item in own.items()])
        joined = (self.optimizer, self._members, self._replicas)
        self._updater = (
            _OnReplicas(*joined, self._reducer)
            if self._store is None
            else _OnStore(*joined, self._store)
        )

    def broadcast(self) -> None:
        """Give all replicas the tensors of rank 0's first."""
        own = self._replicas[0]
        for name in self._reducer.broadcast("the sending of weights", own):
            for replica in self._replicas[1:]:
                overwrite(replica[name], own[name]._device, own[name]._data)
        self._averaged_at = tick()

    def combine(
        self, gradients: Sequence[Named], rows: Sequence[float], weighing: Weighing = "batch"
    ) -> dict[str, Array]:
        """Return the sums of the replicas' gradients, as `step` takes them."""
        if len(self.optimizer._groups.members) != len(self._members):
            self._admit()
        terms = [list(map(own.get, self._members)) for own in gradients]
        sharded = self._store is not None
        return self._reducer.combine(self._forms, terms, rows, weighing, shares=sharded)

    def step(
        self, sums: Mapping[str, Array], scale: LossScale | None = None, still_scaled: bool = True
    ) -> None:
        """Update all replicas."""
        with uninterrupted():
            self._updater.step(sums, scale, still_scaled)

    def average(self, names: Sequence[str], rows: Sequence[float]) -> None:
        """Give each of these tensors that a replica has written the replicas' mean, by rows."""
        if names and (len(self._replicas) > 1 or self.world is not None):
            since, forms = self._averaged_at, [form_of(n, self._replicas[0][n]) for n in names]
            terms = [
                [own[name] if own[name]._memory.written > since else None for name in names]
                for own in self._replicas
            ]
            for name, mean in self._reducer.combine(forms, terms, rows, "given").items():
                for own in self._replicas:
                    overwrite(own[name], self._reducer.device, mean)
            self._averaged_at = tick()
