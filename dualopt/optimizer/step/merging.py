"""Running a step that exchanges sums with other ranks or devices between its launches."""

from collections.abc import Sequence
from itertools import groupby

from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Launch, Runner, Words


class _Exchanging(Runner):
    def __init__(self, device: Device, steps: Sequence[Launch | Call]) -> None:
        self._runners: list[Runner] = []
        calls: list[Call] = []
        for _, group in groupby(steps, type):
            alike = list(group)
            if launches := [step for step in alike if isinstance(step, Launch)]:
                self._runners.append(device.runner(launches))
                calls.append(self._runners[-1].launch)
            calls += [step for step in alike if not isinstance(step, Launch)]
        super().__init__(in_turn(*calls))

    def prepare(self, live: list[int] | Words) -> None:
        for runner in self._runners:
            runner.prepare(live)


def runner_of(device: Device, steps: Sequence[Launch | Call]) -> Runner:
    """Return what does launches and exchanges in order. Without exchanges, the device's own."""
    launches = [step for step in steps if isinstance(step, Launch)]
    return device.runner(launches) if len(launches) == len(steps) else _Exchanging(device, steps)
