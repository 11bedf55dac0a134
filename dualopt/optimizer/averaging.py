"""Swapping in the weights to evaluate with: their moving average, or what the rule gives."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from dualopt.eager.capturing import refuse_in_capture
from dualopt.eager.dispatch import EAGER, in_mode, mark_written
from dualopt.eager.tensor import Tensor
from dualopt.kernels.interrupts import uninterrupted
from dualopt.optimizer.state.placement import IN_PLACE
from dualopt.optimizer.state_dict import moved
from dualopt.optimizer.step.custody import Custody
from dualopt.optimizer.step.engine import Engine
from dualopt.optimizer.step.entries import Entries
from dualopt.optimizer.step.gradients import Located
from dualopt.optimizer.step.plan import UpdatePlan
from dualopt.optimizer.step.signature import NO_CLIP
from dualopt.optimizer.step.tracing import trace_evaluation


class Swap:
    """The launches that overwrite an engine's parameters with the weights to evaluate with.

    Masters and all other state stay as they are.
    """

    def __init__(self, engine: Engine) -> None:
        members = [m for p, m in engine.groups.members.items() if engine.store.of(p)]
        targets = [engine.target(member)._replace(global_clip=NO_CLIP) for member in members]
        traces = {
            own: trace_evaluation(engine.definition, own, engine.traced(own).layout)
            for own in dict.fromkeys(target.signature for target in targets)
        }
        joining = [
            (target, traced, engine.first_state(target.member))
            for target in targets
            if (traced := traces[target.signature]) is not None
        ]
        self.parameters: list[Tensor] = [target.member.parameter for target, _, _ in joining]
        """Those that the swap changes. One that was never updated keeps its values."""
        self._engine = engine
        if joining:
            (entries := Entries(joining[0][0])).add(joining)
            alone = replace(engine.placement, norms=None)
            self._plan = UpdatePlan(
                engine.definition, engine.groups, alone, engine.store, entries, {}
            )
            self._plan.select(self.parameters)

    def __call__(self) -> None:
        if self.parameters:
            plan, no_gradients = self._plan, Located([0] * len(self.parameters))
            with plan.device.active():
                plan.prepare(plan.device, no_gradients, self._engine.rate.current(), True)()


def check_averages(engine: Engine) -> None:
    """Raise unless some group has other weights to evaluate with."""
    for group in engine.groups.groups:
        if group.uses("ema_decay") or group.definition.evaluates:
            return
    raise RuntimeError(
        f"{engine.definition.name} keeps no averaged weights. Pass ema_decay=, or define "
        "evaluation_weights in the rule's class."
    )


@contextmanager
def averaged(custody: Custody) -> Iterator[None]:
    """Swap the weights in for a body, and then restore every bit."""
    refuse_in_capture("averaged()", "Call the function inside it.")
    custody.refuse_elsewhere("averaged()")
    engine = custody.engine
    check_averages(engine)
    with engine.held():
        swap = Swap(moved(engine, IN_PLACE, engine.seed))
        kept = [(p, Tensor(p._device.copy(p._data), p._device)) for p in swap.parameters]
        try:
            mark_written([parameter._memory for parameter in swap.parameters])
            swap()
            yield
        finally:
            with uninterrupted(), in_mode(EAGER):
                for parameter, values in kept:
                    parameter.set_value(values)
