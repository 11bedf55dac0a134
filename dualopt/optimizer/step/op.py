"""The op `fused_update`: a step or a bucket, so that no optimizer knows which mode it is in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

from dualopt.eager.dispatch import apply_write
from dualopt.eager.op import Op
from dualopt.eager.sparse import rows_among
from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call, Joinable, Prepared
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Array
from dualopt.optimizer.step.custody import Custody
from dualopt.optimizer.step.gate import UNSCALED, Scaling
from dualopt.optimizer.step.gradients import ALL_DENSE, RowArrays, SparseRows


@dataclass(eq=False, slots=True)
class Update:
    """The attribute of a `fused_update` op, whose inputs are these parameters' gradients."""

    custody: Custody
    parameters: Sequence[Tensor]
    optimizer: object
    """Kept alive for its rule, for as long as a program holds the op."""
    scaling: Scaling = UNSCALED
    is_bucket: bool = False
    """Whether this is one of several parts of a step, which then has no scaling."""
    sparse: Sequence[Tensor] = ()
    """The parameters whose gradients are rows of values. Their ids are the last inputs."""

    def apply(self, gradients: Sequence[Tensor]) -> None:
        """Run or record the op. Of a sparse gradient, it takes only the rows."""
        if not (found := rows_among(gradients)):
            return apply_write(FUSED_UPDATE, gradients, update=self)
        inputs = [found[at].values if at in found else g for at, g in enumerate(gradients)]
        update = replace(self, sparse=[self.parameters[at] for at in found])
        inputs += [rows.ids for rows in found.values()]
        return apply_write(FUSED_UPDATE, inputs, update=update)

    def only(self, present: Sequence[bool]) -> "Update | None":
        """Return the update by just those inputs that are present, or None if it does nothing."""
        if all(present):
            return self
        parameters = list(compress(self.parameters, present))
        if not parameters and self.custody.claim is None:  # with a claim, other ranks wait
            return None
        sparse = list(compress(self.sparse, present[len(self.parameters) :]))
        return replace(self, parameters=parameters, sparse=sparse)

    def _split(self, inputs: list[Array]) -> tuple[list[Array], SparseRows]:
        if not self.sparse:
            return inputs, ALL_DENSE
        gradients, ids = inputs[: len(self.parameters)], inputs[len(self.parameters) :]
        values = dict(zip(self.parameters, gradients, strict=True))
        pairs = zip(self.sparse, ids, strict=True)
        return gradients, {p: RowArrays(own, values[p]) for p, own in pairs}

    def run(self, device: Device, inputs: list[Array]) -> None:
        """Do the update."""
        gradients, rows = self._split(inputs)
        if self.is_bucket:
            self.custody.step_bucket(device, self.parameters, gradients, rows)
        else:
            self.custody.step(device, self.parameters, gradients, self.scaling, rows)

    def prepare(self, device: Device, inputs: list[Array]) -> Call | None:
        """Do the host's part of `run` ahead of time, and return the launches, if that can be."""
        gradients, rows = self._split(inputs)
        if self.is_bucket:
            return self.custody.prepare_bucket(device, self.parameters, gradients, rows)
        return self.custody.prepare(device, self.parameters, gradients, self.scaling, rows)

    def __str__(self) -> str:
        names = ", ".join(repr(getattr(p, "name", "tensor")) for p in self.parameters)
        return f"{self.custody.engine.definition.name}({names})"


def _written(*gradients: Tensor, update: Update) -> Sequence[Tensor]:
    parameters, scale = update.parameters, update.scaling.loss_scale
    if parameters is not update.custody.engine.groups.parameters:
        parameters = update.custody.written(parameters)
    return parameters if scale is None else [*parameters, scale.overflowed, scale.skipped]


def _fused_update(device: Device, out: None, *gradients: Array, update: Update) -> None:
    update.run(device, list(gradients))


class _BoundUpdate(Prepared):
    """A recorded update. In a steady run, its launches join those of the ops around it."""

    def __init__(self, device: Device, out: None, *gradients: Array, update: Update) -> None:
        self._custody, self._engine = update.custody, update.custody.engine
        self._prepare = partial(update.prepare, device, list(gradients))
        self._whole_step = partial(update.run, device, list(gradients))
        self.lock = self._engine.lock

    def prepare(self) -> Call:
        if self._custody.engine is not self._engine:
            return self._whole_step
        try:
            launches = self._prepare()
        except (ValueError, TypeError):  # the step raises it again in its turn, as in eager mode
            return self._whole_step
        return launches if isinstance(launches, Joinable) else self._whole_step

    def __call__(self) -> None:
        self._whole_step()


def _partly(present: Sequence[bool], update: Update) -> dict[str, Update] | None:
    return None if (rest := update.only(present)) is None else {"update": rest}


FUSED_UPDATE = Op(
    "fused_update",
    forward=_fused_update,
    bind=_BoundUpdate,
    writes=_written,
    partly=_partly,
    trains=True,
)
