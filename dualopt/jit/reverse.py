"""Differentiating a captured call from eager code."""

import copy
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from dualopt.eager import autodiff
from dualopt.eager.capturing import watcher
from dualopt.eager.dispatch import Mode, in_mode
from dualopt.eager.origins import FreedGraphError, Origin, changed_error, node_of, undifferentiable
from dualopt.eager.regions import Region, Shares
from dualopt.eager.sparse import Parts
from dualopt.eager.tensor import Tensor, tick
from dualopt.eager.tracking import Walk, creating_graph
from dualopt.graph.layouts import copy_alike
from dualopt.graph.program import Program
from dualopt.graph.recorder import Recorder
from dualopt.graph.recording import data
from dualopt.graph.variable import Variable, source_of
from dualopt.jit.frames import Frame, Frames, Runnable
from dualopt.jit.guards import Guard, Guards
from dualopt.jit.recorder import Capturer
from dualopt.kernels.locks import cached_property
from dualopt.kernels.settings import Scope
from dualopt.nn.layer import watching_layers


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
    guards: list[Guard]
    """What it assumes of the attributes that hooks and `PyLayer`s have read."""


@contextmanager
def _watched() -> Iterator[list[Guard]]:
    """Yield the list that gets the guards for what the user's code reads in the body."""
    log, guards = Capturer({}), list[Guard]()
    try:
        with watching_layers(), Scope((watcher, log)):
            yield guards
    finally:
        changes, _ = log.attributes.undo()
    if changes:
        raise RuntimeError(
            "a hook or a PyLayer's backward sets a layer's attribute, which a to_static function "
            "would do only once. Write to a tensor with assign(), or call backward() inside it."
        )
    guards += log.guards()


class Reverse:
    """The backward programs of a captured function, one for each set of outputs that needs one."""

    def __init__(self, forward: Program, outputs: Sequence[Tensor]) -> None:
        self._forward, self._outputs = forward, outputs
        self._programs: dict[tuple[int, ...], _Backward] = {}
        self.failures: dict[int, RuntimeError] = {}
        """Why some outputs' gradients could not be recorded."""
        wanted = [at for at, output in enumerate(outputs) if not output.stop_gradient]
        self.usable = tuple(wanted if self._works(*wanted) else filter(self._works, wanted))
        """The outputs that have a gradient. That of a loss is used up by its own `backward()`."""
        seeded = [self.usable] if self.usable else []
        if forward._backward.has_blocks:  # with fewer seeds, it needs the sizes of other zeros
            seeded += [(at,) for at in self.usable]
        reads = dict.fromkeys(tensor for own in seeded for tensor in self.backward(own).reads)
        self.saved = [tensor for tensor in reads if isinstance(tensor, Variable)]
        """The variables that a call must keep."""
        self.guards = self.backward(self.usable).guards if self.usable else []

    def _works(self, *seeded: int) -> bool:
        try:
            self.backward(seeded)
        except FreedGraphError:
            return False
        except RuntimeError as error:
            if len(seeded) == 1:
                self.failures[seeded[0]] = error.with_traceback(None)
            return False
        return True

    @cached_property
    def inner(self) -> set[int]:
        """The outputs from which other outputs were computed."""
        nodes = [node_of(self._outputs[at]) for at in self.usable]
        behind, waiting = set[Origin | Tensor](), list(nodes)
        while waiting:
            if isinstance(node := waiting.pop(), Origin):
                waiting += (new := set(map(node_of, node.sources())) - behind)
                behind |= new
        return {at for at, node in zip(self.usable, nodes, strict=True) if node in behind}

    def backward(self, seeded: tuple[int, ...]) -> _Backward:
        """Return the program for the gradients of the outputs at these positions."""
        if seeded not in self._programs:
            forward, program = self._forward, Program()
            program._variables = set(forward._variables)
            program._left_out = len(forward) + forward._left_out
            program._backward.written = forward._backward.written
            found: list[tuple[Tensor, Tensor]] = []
            recording = in_mode(Recorder(program, Program()))
            with recording, autodiff.walking_as(Walk()), _watched() as guards:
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
                program, seeds, leaves, contributions, fetches, reads, guards
            )
        return self._programs[seeded]


class ForwardRun(Region):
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
        for tensor in reads:
            if current.last_write(tensor._memory) > self._time:
                raise changed_error(tensor, "a to_static function")

    def check_whole(self, position: int, asker: str) -> None:
        if position in self._reverse.inner:
            raise RuntimeError(
                f"{asker} got a result of a to_static function from which another of its results "
                "was computed, so a part of its gradient stays inside. Make that call inside too."
            )

    def shares(self, seeds: Mapping[int, Tensor], current: Mode) -> Shares:
        if not creating_graph():
            return self._shares(seeds, current)
        why = "it comes through a to_static function. For create_graph, call grad() inside it"
        inputs = [*self.sources(), *seeds.values()]
        return [(x, undifferentiable(g, inputs, why)) for x, g in self._shares(seeds, current)]

    def _shares(self, seeds: Mapping[int, Tensor], current: Mode) -> Shares:
        backward, device = self._reverse.backward(tuple(seeds)), self._frames.device
        if backward.guards and (broken := Guards(backward.guards).broken()) is not None:
            raise RuntimeError(
                f"{broken.what} has changed since a to_static function recorded its backward pass, "
                "which reads it. Read it in the forward pass, into a local variable."
            )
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


class Failed(Region):
    """A call whose backward pass could not be recorded. It says why if that pass is asked for."""

    def __init__(self, error: RuntimeError) -> None:
        super().__init__()
        self._error = error

    def shares(self, seeds: Mapping[int, Tensor], current: Mode) -> Shares:
        raise copy.copy(self._error)

    def sources(self) -> list[Tensor]:
        return []
