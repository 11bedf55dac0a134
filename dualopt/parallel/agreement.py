"""Checking that the ranks take the same step from the same weights, so that none drifts apart."""

from collections.abc import Mapping
from functools import cache

import numpy as np

from dualopt.eager.tensor import Revision, Tensor
from dualopt.kernels.codecs.plain import PerTensor, Plain
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT64, UINT16, UINT32, DType
from dualopt.kernels.ir.reductions import total
from dualopt.kernels.launch import Launch, Live
from dualopt.kernels.pipeline import Pipeline
from dualopt.kernels.staging import stage
from dualopt.optimizer.definition import Builtin
from dualopt.optimizer.state.layout import STEP
from dualopt.optimizer.step.engine import Engine, is_frozen
from dualopt.optimizer.step.gate import Scaling
from dualopt.optimizer.step.numbers import group_numbers
from dualopt.parallel.reducer import dense_on
from dualopt.parallel.world import World

_TURNS = 16
"""A step compares this fraction of each tensor, which finds a load at once for little traffic."""


def _named(name: str | Builtin) -> str:
    return name.value if isinstance(name, Builtin) else name


def _describe(engine: Engine) -> list[str]:
    """Return all that decides a step's kernels and each parameter's multipliers."""
    definition = engine.definition
    about = [f"{definition.kind} with accumulate_steps={definition.accumulate_steps}"]
    for member in engine.groups.members.values():
        target = engine.unfitted(member)
        pairs = zip(engine.rule_of(member).numbers, target.multipliers, strict=True)
        scales = "".join(
            f", {_named(name)} times {by}"
            for name, by in pairs
            if by != (0 if name is Builtin.OWN_DECAY else 1)
        )
        about.append(f"{member.key!r} under [{target.signature}{scales}] in group {member.group}")
    return about


def agreed_seed(engine: Engine, world: World | None) -> int:
    """Raise unless all ranks' optimizers launch the same kernels, and return rank 0's seed."""
    if world is None:
        return engine.seed
    world.meet("the optimizer's set-up", _describe(engine))
    return world.poll("the optimizer's seed", engine.seed)[0]


class SameStep:
    """Checks that all ranks have the same rate, options, loss scale and step counts."""

    def __init__(self, engine: Engine, world: World) -> None:
        self._engine, self._world = engine, world
        self._described_at: tuple[int, int] | None = None
        self._description: list[str] = []
        self._loads: int | None = None

    def _numbers(self, scaling: Scaling) -> list[str]:
        engine, scale = self._engine, scaling.loss_scale
        about = [f"the learning rate {float(engine.rate.current())}"]
        about.append("no loss scaler" if scale is None else f"the loss scale {float(scale.scale)}")
        about.append("not called unscale_" if scaling.still_scaled else "called unscale_")
        for number, group in enumerate(engine.groups.groups):
            pairs = zip(group.definition.numbers, group_numbers(group), strict=True)
            about += [f"{_named(name)} = {float(value)} in group {number}" for name, value in pairs]
        members = engine.groups.members
        return [*about, *(f"{members[p].key!r} frozen" for p in filter(is_frozen, members))]

    def _counts(self) -> list[str]:
        store, about = self._engine.store, []
        for parameter, member in self._engine.groups.members.items():
            about.append(f"{member.key!r} at step {int(store.of(parameter).get(STEP, 0))}")
        if self._engine.definition.accumulate_steps > 1:
            about.append(f"{int(self._engine.gate_state().calls)} accumulated calls")
        return about

    def check(self, scaling: Scaling) -> None:
        """Raise on all ranks, naming the difference, unless they will take the same step."""
        engine, world = self._engine, self._world
        if self._described_at != (now := (Revision.number, engine.groups.layout_changes)):
            self._description, self._described_at = _describe(engine), now
        world.meet("a step", [*self._numbers(scaling), *self._description])
        flag = None if scaling.still_scaled else engine.gate_state().unscale_overflowed
        own = np.array([engine.loads != self._loads, flag is not None and bool(flag)])
        loaded, overflowed = world.table(own).max(axis=0)
        if loaded:
            world.meet("a step from loaded state, which all ranks must load", self._counts())
            self._loads = engine.loads
        if flag is not None:  # a clip may have hidden one rank's overflow from the summed gradient
            flag.set_value(bool(overflowed))


@cache
def _checksum(word: DType) -> Pipeline:
    bits = Plain("bits", word).read().astype(FLOAT64)
    return stage("checksum", PerTensor("checksum", FLOAT64).write(total(bits)))


class SameWeights:
    """Checks that all ranks have the same weights, by checksums of a different part each step."""

    def __init__(self, tensors: Mapping[str, Tensor], device: Device, world: World) -> None:
        self._tensors, self._device, self._world, self._turn = tensors, device, world, 0
        self._bind()

    def _bind(self) -> None:
        tensors, device = self._tensors, self._device
        self._nbytes = np.array([tensor._data.nbytes for tensor in tensors.values()])
        self._unit = np.array([min(tensor.dtype.itemsize, 4) for tensor in tensors.values()])
        self._part = -(-self._nbytes // (self._unit * _TURNS)) * self._unit
        self._sums = device.zeros((len(tensors),), FLOAT64)
        launches: list[Launch] = []
        for word in (UINT16, UINT32):
            if len(chosen := np.flatnonzero(self._unit == word.itemsize)):
                sums, sizes = (
                    device.address(self._sums) + 8 * chosen,
                    self._part[chosen] // word.itemsize,
                )
                steps = _checksum(word).bind(
                    device, sizes, {"bits": Live(chosen), "checksum": sums}
                )
                launches += [step for step in steps if isinstance(step, Launch)]
        self._runner = device.runner(launches)

    def check(self) -> None:
        """Raise on all ranks if one has changed a weight that the others have not."""
        arrays = [dense_on(self._device, tensor) for tensor in self._tensors.values()]
        if [array.nbytes for array in arrays] != self._nbytes.tolist():
            self._bind()  # a parameter that takes no part in steps has been converted
        offsets = np.minimum(self._turn * self._part, self._nbytes - self._part)
        self._runner.run(np.array(self._device.starts(arrays)) + offsets)
        sums = self._world.table(self._device.download(self._sums))
        for rank, at in np.argwhere(sums != sums[0])[:1]:
            raise RuntimeError(
                f"the ranks' weights differ: {list(self._tensors)[at]!r} has other values on rank "
                f"{rank} than on rank 0. Load or change the weights in the same way on every rank, "
                "or before rank 0's weights are broadcast at the start."
            )
        self._turn = (self._turn + 1) % _TURNS
