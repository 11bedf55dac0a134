"""This process's rank, and the optimizer that steps on the mean gradient of all ranks."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from dualopt.eager.arguments import checked
from dualopt.eager.capturing import refuse_in_capture
from dualopt.eager.dispatch import EAGER, in_mode
from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import FLOATS
from dualopt.kernels.launch import Array
from dualopt.optimizer.base import Optimizer, custody_of
from dualopt.optimizer.step.custody import Claim, Custody
from dualopt.optimizer.step.gate import Scaling
from dualopt.options import Choice, Number
from dualopt.parallel.reducer import Reducer
from dualopt.parallel.server import Server
from dualopt.parallel.team import Named, Team
from dualopt.parallel.world import world

_ROWS = Number(at_least=0)
_Optimizer = TypeVar("_Optimizer", bound=Optimizer)


def init_parallel_env() -> None:
    """Join the processes that `mpiexec` started now, and not at the first call that needs them.

    It does not share gradients: `distributed_optimizer` does.
    """
    world()


def get_rank() -> int:
    """Return this process's number among those that `mpiexec` started, or 0 without it."""
    return world().rank


def get_world_size() -> int:
    """Return how many processes `mpiexec` started, or 1 without it."""
    return world().size


class _AcrossRanks:
    """Does an optimizer's steps on the mean of all ranks' gradients."""

    def __init__(
        self, custody: Custody, shard: bool, buffers: Sequence[Tensor], samples: float | Tensor
    ) -> None:
        self._custody, self._shard, self._samples = custody, shard, samples
        self._claim = Claim("distributed_optimizer", "step()", self)
        self._buffers = {f"buffer {at}": buffer for at, buffer in enumerate(buffers)}
        self._averaged = [name for name, buffer in self._buffers.items() if buffer.dtype in FLOATS]
        self._names: dict[Tensor, str] = {}
        self._team: Team | None = None

    def admit(self) -> None:
        custody, members = self._custody, self._custody.engine.groups.members
        if not members:
            custody.hand_over(custody.engine, self._claim)
        if len(members) == len(self._names):
            return
        names = {parameter: f"parameter {member.key}" for parameter, member in members.items()}
        named = {name: parameter for parameter, name in names.items()} | self._buffers
        reducer = Reducer(next(iter(members))._device, world())

        def serve(own: Named) -> Server:
            values = {key: reducer.beside(parameter) for key, parameter in own.items()}
            return Server(custody, self._claim, own, values, reducer)

        with in_mode(EAGER):
            self._team = Team(
                custody, self._claim, [named], reducer, serve if self._shard else None
            )
        self._names = names
        for parameter in names:
            if isinstance(parameter, Parameter):
                parameter._restarted = _take_from_rank_0

    def step(self, parameters: Sequence[Tensor], gradients: list[Array], scaling: Scaling) -> None:
        assert self._team is not None
        samples = [float(_ROWS.checked("rows", self._samples))]
        own = {
            self._names[p]: Tensor(g, p._device) for p, g in zip(parameters, gradients, strict=True)
        }
        self._team.step(self._team.combine([own], samples), scaling)
        self._team.average(self._averaged, samples)


def _take_from_rank_0(parameter: Tensor) -> None:
    """Overwrite what a startup program has just drawn."""
    world().meet("a startup program", [f"{parameter.dtype}{parameter.shape}"])
    world().broadcast(host := parameter.numpy())
    parameter.set_value(host)


@checked
def distributed_optimizer(
    optimizer: _Optimizer,
    shard: bool = False,
    *,
    buffers: Iterable[Tensor] = (),
    rows: float | Tensor = 1,
) -> _Optimizer:
    """Make `step()` and `minimize()` use all ranks' mean gradient, and return the optimizer.

    Every rank calls this, and gets rank 0's parameters and buffers. From then on all ranks take
    each step together, in either mode. `p.grad` stays the rank's own. Ranks whose rates, options
    or weights come to differ get an error that names the difference.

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
    _AcrossRanks(custody_of(optimizer), *options).admit()
    return optimizer
