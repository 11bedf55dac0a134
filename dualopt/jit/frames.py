"""Frames: the buffers and plans with which a captured function serves one call at a time."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from dualopt.eager.tensor import Tensor
from dualopt.graph.control.flow import Flow
from dualopt.graph.layouts import Arranged, arrangement
from dualopt.graph.plan import Plan, Timing
from dualopt.graph.plan_cache import PlanCache
from dualopt.graph.program import Program
from dualopt.graph.variable import Variable
from dualopt.graph.workspace import Workspace
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Array
from dualopt.kernels.locks import cached_property


def _forms(arrays: Sequence[Array]) -> Hashable:
    """Return what a plan assumes of its feeds."""
    return tuple([a.shape if a.flags.c_contiguous else (a.shape, arrangement(a)) for a in arrays])


class Staged(Plan):
    """A plan whose feeds keep their layouts, as they do in eager code."""

    def __init__(
        self,
        program: Program,
        workspace: Workspace,
        feeds: Mapping[Variable, Array],
        fetches: Sequence[Tensor],
        known: Mapping[Tensor, Tensor],
    ) -> None:
        device, shapes, given = workspace.device, {}, dict(known)
        self._arranged: dict[int, Arranged] = {}
        for at, (feed, array) in enumerate(feeds.items()):
            if (how := arrangement(array)) is None:
                shapes[feed.name] = array.shape
            else:
                self._arranged[at] = Arranged(device, array.shape, array.dtype, how)
                given[feed] = Tensor(self._arranged[at].array, device)
        super().__init__(program, workspace, shapes, fetches, given)

    def run(
        self,
        feeds: Iterable[Array],
        deliver: Callable[[Array], Any],
        timings: list[Timing] | None = None,
    ) -> list[Any]:
        if not self._arranged:
            return super().run(feeds, deliver, timings)
        with self._workspace.lock:
            dense = []
            for at, array in enumerate(feeds):
                if at in self._arranged:
                    self._arranged[at].fill(array)
                else:
                    dense.append(array)
            return super().run(dense, deliver, timings)

    def follower(
        self,
        program: Program,
        workspace: Workspace,
        feeds: Mapping[Variable, Array],
        fetches: Sequence[Tensor],
    ) -> Plan:
        """Return the plan of a program that reads this one's fetched buffers in place."""
        if (plan := self.followers.find(program, key := _forms(list(feeds.values())))) is None:
            values = (Tensor(array, workspace.device) for array in self.buffers[1])
            known = {**self.routine.twins, **dict(zip(self._fetches, values, strict=True))}
            plan = self.followers.keep(
                program, key, Staged(program, workspace, feeds, fetches, known)
            )
        return plan


class Branching(Flow):
    """What takes the place of `Staged` for a program that branches or loops."""

    @cached_property
    def _followers(self) -> PlanCache[Flow]:
        return PlanCache()

    def follower(
        self,
        program: Program,
        workspace: Workspace,
        feeds: Mapping[Variable, Array],
        fetches: Sequence[Tensor],
    ) -> Flow:
        """Return what runs a program that reads the values which the last run kept."""
        if (flow := self._followers.find(program, None)) is None:
            flow = Flow(program, workspace, list(feeds), fetches, known=self.left, alike=True)
            self._followers.keep(program, None, flow)
        return flow


Runnable: TypeAlias = Staged | Branching


class Frame:
    """A workspace with its plans."""

    def __init__(self, device: Device) -> None:
        self._workspace = Workspace(device)
        self._plans: PlanCache[Runnable] = PlanCache()

    def staged(
        self,
        program: Program,
        feeds: Sequence[Variable],
        arrays: Sequence[Array],
        fetches: Sequence[Tensor],
        kept: Sequence[Tensor],
    ) -> Runnable:
        """Return the plan for these arrays. A program always has the same feeds and fetches.

        Args:
            kept: The variables that its gradient needs. A run may deliver them after the fetches.
        """
        workspace, has_blocks = self._workspace, program._backward.has_blocks
        if (plan := self._plans.find(program, key := has_blocks or _forms(arrays))) is not None:
            return plan
        if has_blocks:
            plan = Branching(program, workspace, feeds, fetches, kept=kept, alike=True)
        else:
            fed = dict(zip(feeds, arrays, strict=True))
            plan = Staged(program, workspace, fed, [*fetches, *kept], {})
        return self._plans.keep(program, key, plan)


class Frames:
    """A function's frames on one device. A call keeps its frame until its gradient is taken."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.backward = Workspace(device)
        self._idle: list[Frame] = []
        self.give_back = self._idle.append

    def take(self) -> Frame:
        """Return a frame that no call is using."""
        try:
            return self._idle.pop()
        except IndexError:
            return Frame(self.device)
