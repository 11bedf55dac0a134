"""Differentiating a captured call from eager code."""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from dualopt.eager import autodiff
from dualopt.eager.dispatch import Mode, in_mode
from dualopt.eager.origins import changed_error
from dualopt.eager.regions import Region, Shares
from dualopt.eager.sparse import Parts
from dualopt.eager.tensor import Memory, Tensor, tick
from dualopt.graph.layouts import copy_alike
from dualopt.graph.program import Program
from dualopt.graph.recorder import Recorder
from dualopt.graph.recording import data
from dualopt.graph.variable import Variable, source_of
from dualopt.jit.frames import Frame, Frames, Runnable


class _Backward(NamedTuple):
    """The program that turns some outputs' gradients into contributions to the leaves'."""

    program: Program
    seeds: list[Variable]
    leaves: list[Tensor]
    """A leaf stands here once for each contribution, in the order in which eager code adds them."""
    contributions: Parts
    fetches: list[Tensor]
    reads: list[Tensor]
    """What it reads of the forward program, and of tensors that exist outside both."""


class Reverse:
    """The backward programs of a captured function, one for each set of outputs that needs one."""

    def __init__(self, forward: Program, outputs: Sequence[Tensor]) -> None:
        self._forward, self._outputs = forward, outputs
        self._programs: dict[tuple[int, ...], _Backward] = {}
        wanted = [at for at, output in enumerate(outputs) if not output.stop_gradient]
        self.usable = tuple(wanted if self._works(*wanted) else filter(self._works, wanted))
        """The outputs that have a gradient. That of a loss is used up by its own `backward()`."""
        reads = self.backward(self.usable).reads if self.usable else []
        self.saved = [tensor for tensor in reads if isinstance(tensor, Variable)]
        """The variables that a call must keep."""

    def _works(self, *seeded: int) -> bool:
        try:
            self.backward(seeded)
        except RuntimeError:
            return False
        return True

    def backward(self, seeded: tuple[int, ...]) -> _Backward:
        """Return the program for the gradients of the outputs at these positions."""
        if seeded not in self._programs:
            forward, program = self._forward, Program()
            program._variables, program._left_out = (
                set(forward._variables),
                len(forward) + forward._left_out,
            )
            program._backward.written = forward._backward.written
            found: list[tuple[Tensor, Tensor]] = []
            with in_mode(Recorder(program, Program())):
                outputs = [self._outputs[at] for at in seeded]
                seeds = [data(f"seed {k}", t.shape, t.dtype) for k, t in enumerate(outputs)]
                autodiff.propagate(zip(outputs, seeds, strict=True), lambda *x: found.append(x))
                contributions = Parts([gradient for _, gradient in found])
            fetches = list(map(source_of, contributions.tensors))
            sized = forward._backward.has_blocks  # a flow knows only the sizes of what it has kept
            inputs = [t for s in program._instructions for t in (s.needs if sized else s.inputs)]
            inputs += fetches
            own = program._variables - forward._variables
            reads = [tensor for tensor in dict.fromkeys(inputs) if tensor not in own]
            leaves = [leaf for leaf, _ in found]
            self._programs[seeded] = _Backward(
                program, seeds, leaves, contributions, fetches, reads
            )
        return self._programs[seeded]


class Call(Region):
    """One run of a forward program. Its saved values stay in its frame for as long as it lives."""

    def __init__(
        self,
        reverse: Reverse,
        frames: Frames,
        frame: Frame,
        forward: Runnable,
        arguments: Mapping[Tensor, Tensor],
    ) -> None:
        super().__init__()
        self._reverse, self._frames, self._forward = reverse, frames, forward
        self._arguments, self._time = arguments, tick()
        weakref.finalize(self, frames.give_back, frame)

    def sources(self) -> list[Tensor]:
        leaves = self._reverse.backward(self._reverse.usable).leaves
        found = (self._arguments.get(leaf, leaf) for leaf in leaves)
        return [t for t in found if not (t.stop_gradient or isinstance(t, Variable))]

    def uses(self) -> list[Tensor]:
        return [*self.sources(), *self._reverse.backward(self._reverse.usable).reads]

    def _check_unchanged(self, reads: Sequence[Tensor], current: Mode) -> None:
        changed: dict[Memory, Tensor] = {
            t._memory: t for t in reads if current.last_write(t._memory) > self._time
        }
        for tensor in changed.values():
            raise changed_error(tensor, "a to_static function")

    def shares(self, seeds: Mapping[int, Tensor], current: Mode) -> Shares:
        backward, device = self._reverse.backward(tuple(seeds)), self._frames.device
        self._check_unchanged(backward.reads, current)
        feeds = {
            feed: seed._data for feed, seed in zip(backward.seeds, seeds.values(), strict=True)
        }
        with device.active():
            plan = self._forward.follower(
                backward.program, self._frames.backward, feeds, backward.fetches
            )
            results = plan.run(feeds.values(), partial(copy_alike, device))
        values = (Tensor(array, device) for array in results)
        shares = backward.contributions.present(values, plan.absent)
        for leaf, share in zip(backward.leaves, shares, strict=True):
            tensor = self._arguments.get(leaf, leaf)
            if not (share is None or tensor.stop_gradient or isinstance(tensor, Variable)):
                yield tensor, share if tensor.is_leaf else share.detach()  # only leaves get rows
