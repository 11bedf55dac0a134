"""A pipeline: kernels, sums and functions in the order in which they run, and its launches."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from dualopt.kernels.calls import Call
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT64
from dualopt.kernels.ir.access import FIRST, WHOLE_SIZE, load, store
from dualopt.kernels.ir.nodes import BLOCK, Kernel, Level, Slot
from dualopt.kernels.ir.reductions import fold
from dualopt.kernels.ir.shaped import Extent
from dualopt.kernels.launch import Array, Column, Launch, Words, count_blocks

_SUMS = load(Slot("sums", FLOAT64), Level.BLOCK)
FOLD = Kernel("fold", (store(_SUMS, fold("sum", load(Slot("terms", FLOAT64), Level.ELEMENT))),))
"""Sums each block of a tensor: applied again and again, it takes block sums down to one."""


@dataclass(frozen=True)
class Pass:
    """One kernel, over the tensors' elements, or over `size` items for each tensor."""

    kernel: Kernel
    size: int | None = None
    words: Mapping[str, int] = field(default_factory=dict)
    """What the kernel is told of the shape that it walks."""

    def launch(self, sizes: Words, columns: dict[str, Column], scratch: list[Array]) -> Launch:
        """Return the launch for tensors of these sizes. Later steps may still add columns."""
        own = sizes if self.size is None else np.full_like(sizes, self.size)
        return Launch(self.kernel, own, ChainMap(dict(self.words), columns), scratch)


@dataclass(frozen=True)
class Sum:
    """Add up the block sums that a pass left in `blocks`, and leave the result in `result`."""

    blocks: Slot
    result: Slot
    source: Pass


@dataclass(frozen=True)
class Join:
    """Fill the scratch slot named `whole` with the sum of all processes' `own`."""

    own: str
    whole: str


@dataclass(frozen=True)
class Apply:
    """Run a function from the arrays in some slots to those in others, if any tensor asks."""

    function: Any
    inputs: tuple[Slot, ...]
    outputs: Mapping[int, Slot]
    """The slots of the results that are used, by their positions."""
    asked: Slot
    """A flag for each tensor."""
    extents: Mapping[Slot, Extent]
    """That of each input and output."""


Applier: TypeAlias = Callable[[Apply], tuple[Mapping[str, Column], Call]]
"""Returns the addresses of a function's slots, and the call that runs it."""


class Shards(NamedTuple):
    """For parts of tensors: where each starts in its whole tensor, and that tensor's size."""

    first: Words
    whole: Words
    merged: Literal["blocks", "sums"] | None = None
    """What processes exchange for a sum over a whole tensor. Shards that are runs of whole blocks
    exchange their block sums, which keeps the bits of one process. Others add up their own sums."""


class Merge(NamedTuple):
    """Between launches, `whole` must get the sum of all processes' `own`."""

    own: Array
    whole: Array


@dataclass(frozen=True)
class Pipeline:
    """Passes, sums and functions in the order in which they run."""

    steps: tuple[Pass | Sum | Join | Apply, ...]
    handover: Mapping[Slot, int]
    """The scratch slots, and how many items each tensor needs in them."""

    @property
    def passes(self) -> list[Pass]:
        """Every pass that the pipeline may launch."""
        steps = (step for step in self.steps if isinstance(step, Pass | Sum))
        return [Pass(FOLD, 0) if isinstance(step, Sum) else step for step in steps]

    @property
    def applies(self) -> list[Apply]:
        """The functions that run between its kernels."""
        return [step for step in self.steps if isinstance(step, Apply)]

    def bind(
        self,
        device: Device,
        sizes: Words,
        columns: Mapping[str, Column],
        shards: Shards | None = None,
        applier: Applier | None = None,
    ) -> list[Launch | Merge | Call]:
        """Return the launches for tensors of these sizes, with scratch memory of their own.

        With merged `shards`, each sum has a `Merge`, and is then that of the whole tensor.
        """
        scratch: list[Array] = []

        def allot(slot: Slot, counts: Words) -> Words:
            counts = np.maximum(counts, 1)
            scratch.append(device.zeros((int(counts.sum()),), slot.dtype))
            starts: Words = (np.cumsum(counts) - counts) * slot.dtype.itemsize
            return device.address(scratch[-1]) + starts

        first, whole, merged = shards or Shards(np.zeros_like(sizes), sizes)
        bound = {**columns, FIRST.name: first, WHOLE_SIZE.name: whole}
        arrays = {}
        for slot, count in self.handover.items():
            bound[slot.name] = allot(slot, np.full_like(sizes, count))
            arrays[slot.name] = scratch[-1]
        launches: list[Launch | Merge | Call] = []
        for step in self.steps:
            if isinstance(step, Pass):
                launches.append(step.launch(sizes, bound, scratch))
                continue
            if isinstance(step, Join):
                launches.append(Merge(arrays[step.own], arrays[step.whole]))
                continue
            if isinstance(step, Apply):
                assert applier is not None
                addresses, call = applier(step)
                bound.update(addresses)
                launches.append(call)
                continue
            own = step.source.launch(sizes, bound, scratch).blocks
            counts = count_blocks(whole) if merged == "blocks" else own
            terms = bound[step.blocks.name] = allot(step.blocks, counts)
            if merged == "blocks":
                bound[step.blocks.name] = terms + first // BLOCK * step.blocks.dtype.itemsize
                terms = allot(step.blocks, counts)
                launches.append(Merge(*scratch[-2:]))
            while counts.max(initial=0) > 1:
                sums = allot(step.blocks, count_blocks(counts))
                launches.append(Launch(FOLD, counts, {"terms": terms, "sums": sums}, scratch))
                terms, counts = sums, count_blocks(counts)
            if merged == "sums" and step.source.size is None:
                terms = allot(step.blocks, counts)
                launches.append(Merge(*scratch[-2:]))
            bound[step.result.name] = terms
        return launches
