"""Running a sharded step, whose ranks exchange block sums between launches."""

from collections.abc import Sequence
from itertools import groupby

from dualopt.kernels.device import Device
from dualopt.kernels.launch import Launch, Runner, Words
from dualopt.kernels.pipeline import Merge
from dualopt.optimizer.state.placement import Ranks


class _Merging(Runner):
    """Runs launches, and between them has the ranks merge their block sums."""

    def __init__(self, device: Device, steps: Sequence[Launch | Merge], ranks: Ranks) -> None:
        super().__init__()
        self._device, self._ranks = device, ranks
        self._parts: list[Runner | Merge] = []
        for _, group in groupby(steps, type):
            alike = list(group)
            launches = [step for step in alike if isinstance(step, Launch)]
            self._parts += [device.runner(launches)] if launches else []
            self._parts += [step for step in alike if isinstance(step, Merge)]

    def prepare(self, live: list[int] | Words) -> None:
        for part in self._parts:
            if isinstance(part, Runner):
                part.prepare(live)

    def launch(self) -> None:
        for part in self._parts:
            if isinstance(part, Runner):
                part.launch()
            else:
                merged = self._ranks.merge(self._device.download(part.own), "a norm")
                self._device.write(part.whole, merged)


def runner_of(device: Device, steps: Sequence[Launch | Merge], ranks: Ranks | None) -> Runner:
    """Return what does these steps in order. Without merges, that is the device's own runner."""
    launches = [step for step in steps if isinstance(step, Launch)]
    if ranks is None or len(launches) == len(steps):
        return device.runner(launches)
    return _Merging(device, steps, ranks)
