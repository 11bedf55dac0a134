"""Frames: the buffers and plans with which a captured function serves one call at a time."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from dualopt.eager.tensor import Revision, Tensor
from dualopt.graph.plan import Plan, Workspace
from dualopt.graph.program import Program
from dualopt.graph.recent import Recent
from dualopt.graph.variable import Variable
from dualopt.jit.layouts import Arranged, arrangement
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Array


def forms(arrays: Sequence[Array]) -> Hashable:
    """Return what a plan assumes of its feeds."""
    return tuple([(array.shape, arrangement(array)) for array in arrays])


class Staged:
    """A plan whose feeds keep their layouts, as they do in eager code."""

    def __init__(
        self,
        program: Program,
        workspace: Workspace,
        feeds: Mapping[Variable, Array],
        fetches: Sequence[Tensor],
        known: Mapping[Tensor, Tensor],
    ) -> None:
        device, self._lock = workspace.device, workspace.lock
        shapes, given = {}, dict(known)
        self._arranged: dict[int, Arranged] = {}
        for at, (feed, array) in enumerate(feeds.items()):
            if (how := arrangement(array)) is None:
                shapes[feed.name] = array.shape
            else:
                self._arranged[at] = Arranged(device, array.shape, array.dtype, how)
                given[feed] = Tensor(self._arranged[at].array, device)
        self.plan = Plan(program, workspace, shapes, fetches, given)

    def run(
        self, arrays: Sequence[Array], deliver: Callable[[Array], Any], seconds: Any = None
    ) -> list[Any]:
        """Run once, as `Plan.run` does."""
        if not self._arranged:
            return self.plan.run(arrays, deliver, seconds)
        with self._lock:
            for at, arranged in self._arranged.items():
                arranged.fill(arrays[at])
            dense = [array for at, array in enumerate(arrays) if at not in self._arranged]
            return self.plan.run(dense, deliver, seconds)


class Frame:
    """A workspace with its plans."""

    def __init__(self, device: Device) -> None:
        self._workspace = Workspace(device)
        self._plans: Recent[Staged] = Recent()
        self._revision = Revision.number

    def staged(
        self,
        program: Program,
        feeds: Sequence[Variable],
        arrays: Sequence[Array],
        fetches: Sequence[Tensor],
    ) -> Staged:
        """Return the plan for these arrays. A program always has the same feeds and fetches."""
        if self._revision != Revision.number:
            self._revision = Revision.number
            self._plans.clear()
        key = (program, forms(arrays))
        return self._plans.find(key) or self._plans.keep(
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
