"""Running a sharded step, whose ranks exchange block sums between launches."""

from collections.abc import Sequence
from itertools import groupby

from dualopt.kernels.device import Device
from dualopt.kernels.launch import Launch, Runner, Words
from dualopt.kernels.pipeline import Merge
from dualopt.optimizer.placement import Ranks


class _Merging:
    """Does merges, where a runner would launch kernels."""

    def __init__(self, device: Device, merges: Sequence[Merge], ranks: Ranks | None) -> None:
        assert ranks is not None
        self._device, self._merges, self._ranks = device, merges, ranks

    def run(self, live: list[int] | Words) -> None:
        for own, whole in self._merges:
            self._device.write(whole, self._ranks.merge(self._device.download(own), "a norm"))


class _InTurn(list[Runner]):
    def run(self, live: list[int] | Words) -> None:
        for runner in self:
            runner.run(live)


def runner_of(device: Device, steps: Sequence[Launch | Merge], ranks: Ranks | None) -> Runner:
    """Return what does these steps in order. Without merges, that is one runner of the device."""
    runners = _InTurn()
    for kind, group in groupby(steps, type):
        alike: list = list(group)  # type: ignore[type-arg]
        runners.append(device.runner(alike) if kind is Launch else _Merging(device, alike, ranks))
    return runners[0] if len(runners) == 1 else runners
