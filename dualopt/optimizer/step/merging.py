"""Running a sharded step, whose ranks exchange block sums between launches."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby

from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Launch, Runner, Words
from dualopt.kernels.pipeline import Merge
from dualopt.optimizer.state.placement import Ranks


class _Merging(Runner):
    """Runs launches, and between them has the ranks merge their block sums."""

    def __init__(self, device: Device, steps: Sequence[Launch | Merge], ranks: Ranks) -> None:
        self._runners: list[Runner] = []
        calls: list[Call] = []
        for _, group in groupby(steps, type):
            alike = list(group)
            if launches := [step for step in alike if isinstance(step, Launch)]:
                self._runners.append(device.runner(launches))
                calls.append(self._runners[-1].launch)
            calls += [partial(_merge, device, ranks, x) for x in alike if isinstance(x, Merge)]
        super().__init__(in_turn(*calls))

    def prepare(self, live: list[int] | Words) -> None:
        for runner in self._runners:
            runner.prepare(live)


def _merge(device: Device, ranks: Ranks, merge: Merge) -> None:
    device.write(merge.whole, ranks.merge(device.download(merge.own), "a norm"))


def runner_of(device: Device, steps: Sequence[Launch | Merge], ranks: Ranks | None) -> Runner:
    """Return what does these steps in order. Without merges, that is the device's own runner."""
    launches = [step for step in steps if isinstance(step, Launch)]
    if ranks is None or len(launches) == len(steps):
        return device.runner(launches)
    return _Merging(device, steps, ranks)
