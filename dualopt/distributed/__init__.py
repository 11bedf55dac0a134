"""Data-parallel training across MPI ranks, for a loop of your own."""

from dualopt.distributed import fleet
from dualopt.distributed.ranks import (
    distributed_optimizer,
    get_rank,
    get_world_size,
    init_parallel_env,
)

__all__ = ["distributed_optimizer", "fleet", "get_rank", "get_world_size", "init_parallel_env"]
