"""Files that all ranks save and load together."""

import os
from typing import Any

from dualopt.checkpoint.files import load_onto, save
from dualopt.kernels.cpu.device import CPU
from dualopt.optimizer.base import Optimizer
from dualopt.parallel.world import World


def save_once(state: Any, path: str | os.PathLike[str], world: World | None) -> None:
    """Have rank 0 write a file, and return on each rank when it is there."""
    if world is None or world.rank == 0:
        save(state, path)
    if world is not None:
        world.meet("the end of a save")


def save_states(optimizer: Optimizer, path: str | os.PathLike[str], world: World | None) -> None:
    """Write an optimizer's whole state."""
    save_once(optimizer.state_dict(), path, world)


def load_states(optimizer: Optimizer, path: str | os.PathLike[str]) -> None:
    """Load an optimizer's state by way of the host, of which a rank keeps its shard."""
    optimizer.set_state_dict(load_onto(path, CPU))
