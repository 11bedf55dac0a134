"""The global clips' norms, where parameters lie on several devices or on other ranks."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from dualopt.kernels.calls import Call
from dualopt.kernels.launch import Array
from dualopt.optimizer.step.norms import totals_shape
from dualopt.torch.link import Link
from dualopt.torch.memory import to_torch
from dualopt.torch.shards import summed


def _process_group(name: bool | str) -> Any:
    distributed: Any = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        raise RuntimeError(f"sharded_over={name!r} needs torch.distributed.init_process_group()")
    if name is True:
        return distributed.group.WORLD
    try:
        return distributed.distributed_c10d._resolve_process_group(name)
    except RuntimeError:
        raise ValueError(f"sharded_over={name!r} is no process group's group_name") from None


def _check_apart(group: Any, name: bool | str, links: Iterable[Link]) -> None:
    """Raise if a group's other ranks hold shards of these parameters, whose norms are whole."""
    ranks_of = torch.distributed.get_process_group_ranks
    boxes = (link.box for link in links if link.box is not None)
    for other in {own for box in boxes if box.peers for own in box.peers.groups}:
        if len(set(ranks_of(group)) & set(ranks_of(other))) > 1:
            raise ValueError(
                f"sharded_over={name!r} has ranks that share a DTensor parameter, whose norm would "
                "count once for each. Leave it out: a clip already covers a DTensor's shards."
            )


class SharedNorms:
    """Adds up all devices' and ranks' sums of squares, between measuring and updating.

    Each device's step stops at its exchange and runs the next device's from there. So all have
    measured before any updates, and an error in one leaves all as they were.
    """

    def __init__(self, groups: int, sharded_over: bool | str, links: Iterable[Link]) -> None:
        self._shape = totals_shape(groups)
        self._groups = [_process_group(sharded_over)] if sharded_over else []
        for group in self._groups:
            _check_apart(group, sharded_over, links)
        self._waiting: list[Call] = []
        self._measured: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __call__(self, own: Array, whole: Array) -> Call:
        return partial(self._go_on, (to_torch(own), to_torch(whole)))

    def run(self, steps: Sequence[Call]) -> None:
        """Do each device's step. With none, still take part in the other ranks' sum."""
        self._waiting, self._measured = list(reversed(steps)), []
        try:
            self._go_on()
        finally:
            self._waiting, self._measured = [], []

    def _go_on(self, *measured: tuple[torch.Tensor, torch.Tensor]) -> None:
        self._measured += measured
        if self._waiting:
            self._waiting.pop()()
            return
        place = self._meeting_place()
        total = torch.zeros(self._shape, dtype=torch.float64, device=place)
        for own, _ in self._measured:
            total += own.to(place)
        total = summed(total, self._groups)
        for _, whole in self._measured:
            whole.copy_(total)

    def _meeting_place(self) -> torch.device:
        if not self._groups:
            return self._measured[0][0].device if self._measured else torch.device("cpu")
        if "nccl" in torch.distributed.get_backend(self._groups[0]):
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")
