"""A team: replicas of one model, here and on other ranks, that take each step together."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from dualopt.eager.dispatch import mark_written
from dualopt.eager.tensor import Tensor, tick
from dualopt.kernels.interrupts import uninterrupted
from dualopt.kernels.launch import Array
from dualopt.optimizer.state.placement import IN_PLACE, Placement
from dualopt.optimizer.state_dict import moved, twin
from dualopt.optimizer.step.custody import Claim, Custody
from dualopt.optimizer.step.engine import Engine
from dualopt.optimizer.step.gate import UNSCALED, LossScale, Scaling
from dualopt.parallel.agreement import SameStep, SameWeights, agreed_seed
from dualopt.parallel.reducer import Reducer, Weighing, dense_on, form_of, overwrite
from dualopt.parallel.server import Server

Named: TypeAlias = Mapping[str, Tensor]


class _OnServer:
    """A server updates its values, and the replicas pull them."""

    def __init__(self, server: Server, replicas: Sequence[Named]) -> None:
        self._server, self._replicas, self._pulled_at = server, replicas, tick()

    def step(self, sums: Mapping[str, Array], scaling: Scaling) -> None:
        values = self._server.values
        for key, parameter in self._server.members.items():
            if parameter._memory.written > self._pulled_at:  # as by loading weights
                overwrite(values[key], parameter._device, parameter._data)
        for key in self._server.step(sums, scaling):
            for replica in self._replicas:
                overwrite(replica[key], values[key]._device, values[key]._data)
        self._pulled_at = tick()


class _OnReplicas:
    """Each replica updates itself, with an engine of its own."""

    def __init__(
        self,
        custody: Custody,
        claim: Claim | None,
        members: Named,
        replicas: Sequence[Named],
        reducer: Reducer,
    ) -> None:
        self._custody, self._claim = custody, claim
        self._members, self._replicas, self._device = members, replicas, reducer.device
        engine = moved(custody.engine, IN_PLACE, agreed_seed(custody.engine, reducer.world))
        self._same_step = None if reducer.world is None else SameStep(engine, reducer.world)
        self._twins: list[Engine] = []
        self._scales: dict[int, LossScale] = {}
        self._loads: int | None = None
        custody.hand_over(engine, claim)

    def _scaling_of(self, replica: int, scaling: Scaling) -> Scaling:
        """Return a replica's scaling. All but the first have a copy, whose flags nobody reads."""
        if not replica or (scale := scaling.loss_scale) is None:
            return scaling
        if replica not in self._scales:
            self._scales[replica] = LossScale(*(t.clone() for t in vars(scale).values()))
        self._scales[replica].scale.set_value(scale.scale)
        return scaling._replace(loss_scale=self._scales[replica])

    def step(self, sums: Mapping[str, Array], scaling: Scaling) -> None:
        first, members = self._custody.engine_under(self._claim), self._members
        if self._same_step is not None:
            self._same_step.check(scaling)
        if self._loads != first.loads:
            places = ({p: own[key] for key, p in members.items()} for own in self._replicas[1:])
            self._twins = [twin(first, Placement(stand_ins)) for stand_ins in places]
            self._loads = first.loads
        if not (given := [key for key in sums if not members[key].stop_gradient]):
            return
        parameters = [members[key] for key in given]
        for number, engine in enumerate([first, *self._twins]):
            replica = self._replicas[number]
            device = replica[given[0]]._device
            gradients = [dense_on(device, Tensor(sums[key], self._device)) for key in given]
            mark_written([replica[key]._memory for key in members])
            with device.active():
                engine.step(device, parameters, gradients, self._scaling_of(number, scaling))


class Team:
    """Combines replicas' gradients, steps an optimizer's engine once on them, and averages buffers.

    Args:
        claim: How the team holds the optimizer. One replica in one process leaves it free.
        replicas: Each replica's tensors by name. The optimizer's parameters are the first one's.
        serve: Given those parameters, returns a server that updates for all replicas. Without it,
            each replica updates itself.
    """

    def __init__(
        self,
        custody: Custody,
        claim: Claim | None,
        replicas: Sequence[Named],
        reducer: Reducer,
        serve: Callable[[Named], Server] | None,
    ) -> None:
        self._custody, self._claim, self._serve = custody, claim, serve
        self._replicas, self._reducer = replicas, reducer
        self.world, self.device = reducer.world, reducer.device
        self._admit()
        self.broadcast()

    def _admit(self) -> None:
        """Take in the optimizer's parameters."""
        own, members = self._replicas[0], self._custody.engine.groups.members
        named = {key: tensor for key, tensor in own.items() if tensor in members}
        found = set(named.values())
        if strangers := [m.key for p, m in members.items() if p not in found]:
            raise ValueError(
                f"the optimizer's parameter {strangers[0]!r} is not the network's. Build the "
                "optimizer from network.parameters(), or without parameters."
            )
        self._same_weights = None
        if self.world is not None:
            self.world.meet("the start of training", [str(form_of(*item)) for item in own.items()])
            if named:
                self._same_weights = SameWeights(named, next(iter(found))._device, self.world)
        server = None if self._serve is None else self._serve(named)
        self._updater = (
            _OnReplicas(self._custody, self._claim, named, self._replicas, self._reducer)
            if server is None
            else _OnServer(server, self._replicas)
        )
        self._members = named
        self._forms = [server.forms[key] if server else form_of(key, named[key]) for key in named]

    def broadcast(self) -> None:
        """Give all replicas the tensors of rank 0's first."""
        own = self._replicas[0]
        for name in self._reducer.broadcast("the sending of weights", own):
            for replica in self._replicas[1:]:
                overwrite(replica[name], own[name]._device, own[name]._data)
        self._averaged_at = tick()

    def combine(
        self, gradients: Sequence[Named], samples: Sequence[float], weighing: Weighing = "batch"
    ) -> dict[str, Array]:
        """Return the sums of the replicas' gradients, as `step` takes them."""
        if len(self._custody.engine.groups.members) != len(self._members):
            self._admit()
        terms = [list(map(own.get, self._members)) for own in gradients]
        sharded = self._serve is not None
        return self._reducer.combine(self._forms, terms, samples, weighing, shards=sharded)

    def step(self, sums: Mapping[str, Array], scaling: Scaling = UNSCALED) -> None:
        """Update all replicas."""
        if self._same_weights is not None:
            self._same_weights.check()
        with uninterrupted():
            self._updater.step(sums, scaling)

    def average(self, names: Sequence[str], samples: Sequence[float]) -> None:
        """Give each of these tensors that a replica has written the replicas' mean, by samples."""
        if names and (len(self._replicas) > 1 or self.world is not None):
            since, forms = self._averaged_at, [form_of(n, self._replicas[0][n]) for n in names]
            terms = [
                [own[name] if own[name]._memory.written > since else None for name in names]
                for own in self._replicas
            ]
            for name, mean in self._reducer.combine(forms, terms, samples, "given").items():
                for own in self._replicas:
                    overwrite(own[name], self._reducer.device, mean)
            self._averaged_at = tick()
