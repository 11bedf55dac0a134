"""Running a step that has other calls between its launches: exchanges, or matrix functions."""

from collections.abc import Sequence
from itertools import groupby

from dualopt.kernels.calls import Call, InTurn, Joinable, parts
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Launch, Runner, Words


def _as_one(device: Device, calls: InTurn) -> Call:
    joinable = [call for call in calls if isinstance(call, Joinable)]
    if len(joinable) < len(calls):
        return calls
    return (device.join(joinable) or calls) if device.is_host else Joinable(calls)


class _Mixed(Runner):
    def __init__(self, device: Device, steps: Sequence[Launch | Call]) -> None:
        self._runners: list[Runner] = []
        calls: list[Call] = []
        for _, group in groupby(steps, type):
            alike = list(group)
            if launches := [step for step in alike if isinstance(step, Launch)]:
                self._runners.append(device.runner(launches))
                calls.append(self._runners[-1].launch)
            calls += [step for step in alike if not isinstance(step, Launch)]
        super().__init__(_as_one(device, InTurn(parts(InTurn(calls)))))

    def prepare(self, live: list[int] | Words) -> None:
        for runner in self._runners:
            runner.prepare(live)


def runner_of(device: Device, steps: Sequence[Launch | Call]) -> Runner:
    """Return what does launches and other calls in order. Without others, the device's own."""
    launches = [step for step in steps if isinstance(step, Launch)]
    return device.runner(launches) if len(launches) == len(steps) else _Mixed(device, steps)
