"""Frames: the buffers and plans with which a captured function serves one call at a time."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from dualopt.eager.tensor import Tensor
from dualopt.graph.layouts import Arranged, arrangement
from dualopt.graph.plan import Plan, Timing
from dualopt.graph.plan_cache import PlanCache
from dualopt.graph.program import Program
from dualopt.graph.variable import Variable
from dualopt.graph.workspace import Workspace
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Array


def forms(arrays: Sequence[Array]) -> Hashable:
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


class Frame:
    """A workspace with its plans."""

    def __init__(self, device: Device) -> None:
        self._workspace = Workspace(device)
        self._plans: PlanCache[Staged] = PlanCache()

    def staged(
        self,
        program: Program,
        feeds: Sequence[Variable],
        arrays: Sequence[Array],
        fetches: Sequence[Tensor],
    ) -> Staged:
        """Return the plan for these arrays. A program always has the same feeds and fetches."""
        key = forms(arrays)
        return self._plans.find(program, key) or self._plans.keep(
            program,
            key,
            Staged(program, self._workspace, dict(zip(feeds, arrays, strict=True)), fetches, {}),
        )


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
