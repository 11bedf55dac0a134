"""A store that sums replicas' gradients, within a process or across MPI ranks, and can update."""

from dualopt.kvstore.store import KVStore, create

__all__ = ["KVStore", "create"]
