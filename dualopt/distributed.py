"""Data-parallel training across MPI ranks, for a loop of your own."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from dualopt.eager.capturing import refuse_in_capture
from dualopt.eager.dispatch import EAGER, in_mode
from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import FLOATS
from dualopt.kernels.launch import Array
from dualopt.kvstore.store import KVStore
from dualopt.optimizer.base import Optimizer
from dualopt.optimizer.engine import Update
from dualopt.options import Choice, Number
from dualopt.parallel.team import Team
from dualopt.parallel.world import world

__all__ = ["distributed_optimizer", "get_rank", "get_world_size"]

_ROWS = Number(at_least=0)
_Optimizer = TypeVar("_Optimizer", bound=Optimizer)


def get_rank() -> int:
    """Return this process's number among those that `mpiexec` started, or 0 without it."""
    return world().rank


def get_world_size() -> int:
    """Return how many processes `mpiexec` started, or 1 without it."""
    return world().size


class _AcrossRanks:
    """The route of a distributed optimizer."""

    def __init__(
        self, optimizer: Optimizer, shard: bool, buffers: Sequence[Tensor], rows: float | Tensor
    ) -> None:
        self._optimizer, self._shard, self._rows = optimizer, shard, rows
        self._buffers = {f"buffer {at}": buffer for at, buffer in enumerate(buffers)}
        self._averaged = [name for name, buffer in self._buffers.items() if buffer.dtype in FLOATS]
        self._names: dict[Tensor, str] = {}
        self._team: Team | None = None

    def admit(self) -> None:
        members = self._optimizer._groups.members
        if len(members) != len(self._names):
            names = {parameter: f"parameter {m.key}" for parameter, m in members.items()}
            named = {name: parameter for parameter, name in names.items()} | self._buffers
            with in_mode(EAGER):
                self._team = Team(self._optimizer, [named], KVStore("dist_sync"), self._shard)
            self._names = names
            for parameter in names:
                if isinstance(parameter, Parameter):
                    parameter._restarted = _take_from_rank_0
        self._optimizer._engine.route = self

    def take(self, parameters: Sequence[Tensor], gradients: list[Array], update: Update) -> None:
        assert self._team is not None
        rows = [float(_ROWS.checked("rows", self._rows))]
        own = {
            self._names[p]: Tensor(g, p._device) for p, g in zip(parameters, gradients, strict=True)
        }
        self._team.step(self._team.combine([own], rows), update.scale, update.still_scaled)
        self._team.average(self._averaged, rows)


def _take_from_rank_0(parameter: Tensor) -> None:
    """Overwrite what a startup program has just drawn."""
    world().meet("a startup program", [f"{parameter.dtype}{parameter.shape}"])
    world().broadcast(host := parameter.numpy())
    parameter.set_value(host)


def distributed_optimizer(
    optimizer: _Optimizer,
    shard: bool = False,
    *,
    buffers: Iterable[Tensor] = (),
    rows: float | Tensor = 1,
) -> _Optimizer:
    """Make `step()` and `minimize()` use all ranks' mean gradient, and return the optimizer.

    Every rank calls this, and gets rank 0's parameters and buffers. From then on all ranks take
    each step together, in either mode. `p.grad` stays the rank's own.

    Args:
        shard: Whether each rank keeps and updates only its share of the state. The bits are the
            same. All ranks must then call `state_dict()` together.
        buffers: Tensors to average after each step in which they were written, such as
            `model.buffers()` with batch normalization.
        rows: The weight of this rank's gradient: its batch's rows, where ranks differ in that.
            A one-element tensor is read at each step.

    >>> w = dualopt.Parameter([1.0])
    >>> opt = dualopt.distributed.distributed_optimizer(optimizer.SGD(0.25, [w]), shard=True)
    >>> _ = opt.minimize((w * w).sum())
    >>> w.item()
    0.5
    """
    refuse_in_capture("distributed_optimizer()", "Call it outside.")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be one of dualopt's optimizers, got {optimizer!r}")
    tensors = list(buffers)
    if isinstance(buffers, Tensor) or not all(isinstance(t, Tensor) for t in tensors):
        raise TypeError("buffers must be a list of tensors, such as model.buffers()")
    options = Choice(False).checked("shard", shard), tensors, _ROWS.checked("rows", rows)
    world()
    _AcrossRanks(optimizer, *options).admit()
    return optimizer
