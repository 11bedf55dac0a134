"""An optimizer that updates a store's values, each rank its own share."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

from dualopt.checkpoint.files import load_onto, save
from dualopt.eager.dispatch import mark_written
from dualopt.eager.interrupts import uninterrupted
from dualopt.eager.tensor import Revision, Tensor
from dualopt.kernels.cpu.device import CPU
from dualopt.kernels.launch import Array
from dualopt.optimizer import report
from dualopt.optimizer.base import Optimizer
from dualopt.optimizer.engine import Engine
from dualopt.optimizer.gate import LossScale
from dualopt.optimizer.placement import Placement
from dualopt.optimizer.snapshot import copy_state
from dualopt.parallel.reducer import Reducer, form_of
from dualopt.parallel.world import World


class Taken:
    """The route of an optimizer that something else steps."""

    def admit(self) -> None:
        """Do nothing: whatever steps the optimizer looks for new parameters itself."""

    def take(self, *step: Any) -> NoReturn:
        """Refuse a step."""
        raise RuntimeError(
            "this optimizer updates a store or a Module's replicas, so step it with push() or "
            "update(). To go on without them, load its state_dict() into a new optimizer."
        )


def agree(optimizer: Optimizer, world: World | None) -> None:
    """Raise unless all ranks' optimizers launch the same kernels, and take rank 0's noise."""
    if world is not None:
        engine = optimizer._engine
        about = [f"{optimizer._kind} with accumulate_steps={engine.definition.window}"]
        for member in engine.groups.members.values():
            about.append(f"{member.key!r} under [{report.label(engine.row(member).signature)}]")
        world.meet("the optimizer's start", about)
        seeds = world.poll("the optimizer's seed", engine.definition.seed)
        engine.definition = replace(engine.definition, seed=seeds[0])


def place(engine: Engine, placement: Placement) -> None:
    """Move an engine and its state."""
    copy_state(engine, engine, placement)
    Revision.number += 1  # a recorded update may now write other tensors


class Server:
    """Steps an optimizer on `values`, in the places of its parameters of the same keys."""

    def __init__(
        self,
        optimizer: Optimizer,
        members: Mapping[str, Tensor],
        values: Mapping[str, Tensor],
        reducer: Reducer,
    ) -> None:
        self.members, self.values = members, values
        self._engine, self._reducer = optimizer._engine, reducer
        self._forms = {key: form_of(key, value) for key, value in values.items()}
        for key, parameter in members.items():
            if (own := form_of(key, parameter)) != self._forms[key]:
                raise ValueError(f"the store holds {self._forms[key]}, but the optimizer has {own}")
        agree(optimizer, reducer.world)
        stand_ins = {parameter: values[key] for key, parameter in members.items()}
        keys = {parameter: key for key, parameter in members.items()}
        self._placement = Placement(stand_ins, reducer.world, keys)
        place(self._engine, self._placement)
        self._engine.route = Taken()

    def step(
        self, sums: Mapping[str, Array], scale: LossScale | None = None, still_scaled: bool = True
    ) -> list[str]:
        """Update by this rank's shares of summed gradients, and return the keys that may change."""
        engine, device, exchange = self._engine, self._reducer.device, self._reducer.exchange
        if engine.placement is not self._placement:
            raise RuntimeError("the store's optimizer has since been given to something else")
        moving = [key for key, parameter in self.members.items() if not parameter.stop_gradient]
        if not (given := [key for key in moving if key in sums]):
            return []
        changed = moving if engine.definition.window > 1 else given
        mark_written([self.values[key]._memory for key in changed])
        with uninterrupted(), device.active():
            parameters = [self.members[key] for key in given]
            engine.step(device, parameters, [sums[key] for key in given], scale, still_scaled)
            if exchange is not None:
                wholes = [self.values[key]._data.reshape(-1) for key in changed]
                exchange.gather(tuple(self._forms[key] for key in changed), wholes)
        return changed


def save_once(state: Any, path: str | os.PathLike[str], world: World | None) -> None:
    """Have rank 0 write a file, and return on each rank when it is there."""
    if world is None or world.rank == 0:
        save(state, path)
    if world is not None:
        world.meet("the end of a save")


def save_states(optimizer: Optimizer, path: str | os.PathLike[str], world: World | None) -> None:
    """Write an optimizer's whole state."""
    save_once(optimizer.state_dict(), path, world)


def load_states(optimizer: Optimizer, path: str | os.PathLike[str]) -> None:
    """Load an optimizer's state by way of the host, of which a rank keeps its share."""
    optimizer.set_state_dict(load_onto(path, CPU))
