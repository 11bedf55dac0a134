"""An engine that updates a store's values, each rank its own shard."""

from collections.abc import Mapping

from dualopt.eager.dispatch import mark_written
from dualopt.eager.tensor import Tensor
from dualopt.kernels.interrupts import uninterrupted
from dualopt.kernels.launch import Array
from dualopt.optimizer.state.placement import Placement
from dualopt.optimizer.state_dict import moved
from dualopt.optimizer.step.custody import Claim, Custody
from dualopt.optimizer.step.gate import UNSCALED, Scaling
from dualopt.parallel.agreement import SameStep, agreed_seed
from dualopt.parallel.reducer import Reducer, form_of


class Server:
    """Takes over an optimizer, and updates `values` for its parameters of the same keys."""

    def __init__(
        self,
        custody: Custody,
        claim: Claim,
        members: Mapping[str, Tensor],
        values: Mapping[str, Tensor],
        reducer: Reducer,
    ) -> None:
        self.members, self.values = members, values
        self._custody, self._claim, self._reducer = custody, claim, reducer
        for key, parameter in members.items():
            if (own := form_of(key, parameter)) != (stored := form_of(key, values[key])):
                raise ValueError(f"the store holds {stored}, but the optimizer has {own}")
        world = reducer.world
        stand_ins = {parameter: values[key] for key, parameter in members.items()}
        keys = {parameter: key for key, parameter in members.items()}
        seed = agreed_seed(custody.engine, world)
        engine = moved(custody.engine, Placement(stand_ins, world, keys), seed)
        self.forms = {
            key: form_of(key, parameter)._replace(
                owner=engine.owner(engine.groups.members[parameter])
            )
            for key, parameter in members.items()
        }
        """The values, with the ranks that must get their gradients."""
        self._same_step = None if world is None else SameStep(engine, world)
        custody.hand_over(engine, claim)

    def step(self, sums: Mapping[str, Array], scaling: Scaling = UNSCALED) -> list[str]:
        """Update by this rank's shards of summed gradients, and return the keys that may change."""
        engine = self._custody.engine_under(self._claim)
        device, exchange = self._reducer.device, self._reducer.exchange
        if self._same_step is not None:
            self._same_step.check(scaling)
        moving = [key for key, parameter in self.members.items() if not parameter.stop_gradient]
        if not (given := [key for key in moving if key in sums]):
            return []
        changed = moving if engine.definition.accumulate_steps > 1 else given
        mark_written([self.values[key]._memory for key in changed])
        with uninterrupted(), device.active():
            parameters = [self.members[key] for key in given]
            engine.step(device, parameters, [sums[key] for key in given], scaling)
            if exchange is not None:
                wholes = [self.values[key]._data.reshape(-1) for key in changed]
                exchange.gather(tuple(self.forms[key] for key in changed), wholes)
        return changed
