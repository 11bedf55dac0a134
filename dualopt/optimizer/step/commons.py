"""What the plans of one step's buckets share, so that it does not grow with their count."""

from collections import defaultdict
from functools import partial

from dualopt.graph.workspace import Workspace
from dualopt.kernels.device import Device
from dualopt.optimizer.groups import Groups
from dualopt.optimizer.step.numbers import Numbers


class Commons:
    """The run-time numbers, and the workspaces of matrix functions. Plans use them in turn."""

    def __init__(self) -> None:
        self._numbers: dict[Device, Numbers] = {}
        self._workspaces: dict[Device, dict[int, Workspace]] = {}

    def numbers(self, device: Device, groups: Groups) -> Numbers:
        """Return the numbers on a device."""
        if device not in self._numbers or not self._numbers[device].is_current():
            self._numbers[device] = Numbers(device, groups)
        return self._numbers[device]

    def workspaces(self, device: Device) -> dict[int, Workspace]:
        """Return the workspaces on a device, by a function's position in its pipeline."""
        return self._workspaces.setdefault(device, defaultdict(partial(Workspace, device)))

    @property
    def room(self) -> int:
        """The workspaces' bytes. When it grows, earlier plans are left with the old buffers."""
        return sum(space.size for own in self._workspaces.values() for space in own.values())
