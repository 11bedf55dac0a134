"""Staging: stores that may depend on sums over the whole tensor become a list of kernels.

Each depth of `tensor_sum` costs one pass over the elements that only reads. All stores are done
in the last stage, so a later pass computes again what it shards with an earlier one, and no
temporary of a tensor's size is needed. What is the same for a whole tensor is worked out by a
scalar kernel before each pass, and handed over in a few scratch words.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT64
from dualopt.kernels.ir.nodes import (
    BLOCK,
    ROW_SIZE,
    Kernel,
    Level,
    Node,
    Slot,
    Store,
    depths,
    ordered,
)
from dualopt.kernels.ir.reductions import fold
from dualopt.kernels.ir.trace import FIRST, WHOLE_SIZE, Value, load, store
from dualopt.kernels.launch import Array, Column, Launch, Words, count_blocks

_SUMS = load(Slot("sums", FLOAT64), Level.BLOCK)
FOLD = Kernel("fold", (store(_SUMS, fold("sum", load(Slot("terms", FLOAT64), Level.ELEMENT))),))
"""Sums each block of a tensor: applied again and again, it takes block sums down to one."""

_SLOW_OPS = frozenset({"div", "rem", "sqrt", "powi", "serial_sum"})


@dataclass(frozen=True)
class Sum:
    """Add up the block sums in the slot `blocks`, and leave the result in the slot `result`."""

    blocks: Slot
    result: Slot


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
    """Kernels and sums in the order in which they run."""

    steps: tuple[Kernel | Sum, ...]
    handover: Mapping[Slot, int]
    """The scratch slots, and how many items each tensor needs in them."""
    by_rows: bool = False

    @property
    def kernels(self) -> list[Kernel]:
        """Every kernel that the pipeline may launch."""
        return [FOLD if isinstance(step, Sum) else step for step in self.steps]

    def bind(
        self,
        device: Device,
        sizes: Words,
        columns: Mapping[str, Column],
        shards: Shards | None = None,
    ) -> list[Launch | Merge]:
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
        rows = columns[ROW_SIZE.name] if self.by_rows else None
        bound = {**columns, FIRST.name: first, WHOLE_SIZE.name: whole}
        for slot, count in self.handover.items():
            bound[slot.name] = allot(slot, np.full_like(sizes, count))
        launches: list[Launch | Merge] = []
        for step in self.steps:
            if isinstance(step, Kernel):
                launches.append(Launch(step, sizes, bound, scratch))
                continue
            counts = count_blocks(whole) if merged == "blocks" else count_blocks(sizes, rows)
            terms = bound[step.blocks.name] = allot(step.blocks, counts)
            if merged == "blocks":
                bound[step.blocks.name] = terms + first // BLOCK * step.blocks.dtype.itemsize
                terms = allot(step.blocks, counts)
                launches.append(Merge(*scratch[-2:]))
            while counts.max(initial=0) > 1:
                sums = allot(step.blocks, count_blocks(counts))
                launches.append(Launch(FOLD, counts, {"terms": terms, "sums": sums}, scratch))
                terms, counts = sums, count_blocks(counts)
            if merged == "sums":
                terms = allot(step.blocks, counts)
                launches.append(Merge(*scratch[-2:]))
            bound[step.result.name] = terms
        return launches


def stage(
    name: str, stores: Sequence[Store], when: Value | None = None, *, by_rows: bool = False
) -> Pipeline:
    """Split stores into kernels. `when` skips a tensor's passes, but not its scalar stores."""
    guard = None if when is None else when.node
    nodes = Kernel(name, tuple(stores), guard).nodes
    depth = depths(nodes, lambda n: n.op == "tensor_sum")
    steps: list[Kernel | Sum] = []
    handover: Counter[Slot] = Counter()
    summed: dict[Node, Node] = {}

    def add_pass(kernel: Kernel, scalar_stores: Sequence[Store]) -> None:
        kernel = kernel.substituted(summed)
        scalar_stores = Kernel(name, tuple(scalar_stores)).substituted(summed).stores
        handed: dict[Node, Node] = {}
        shared = _scalar_inputs(kernel)
        if scalar_stores or any(n.op in _SLOW_OPS for n in ordered(shared)):
            for value in shared:
                slot = Slot(f"scalar {value.dtype.name}", value.dtype)
                handed[value] = load(slot, Level.TENSOR, handover[slot]).node
                handover[slot] += 1
            hand_stores = (Store(target, value) for value, target in handed.items())
            steps.append(Kernel(f"{kernel.name}_scalars", (*scalar_stores, *hand_stores)))
        if kernel.stores:
            steps.append(replace(kernel.substituted(handed), by_rows=by_rows))

    for level in range(1, max(depth.values()) + 1):
        wanted = [n for n in nodes if n.op == "tensor_sum" and depth[n] == level]
        sums = {
            n: Sum(Slot(f"block sums {k}", FLOAT64), Slot(f"tensor sum {k}", FLOAT64))
            for k, n in enumerate(wanted, len(summed))
        }
        block_stores = tuple(
            store(load(added.blocks, Level.BLOCK), fold("sum", Value(n.args[0])))
            for n, added in sums.items()
        )
        add_pass(Kernel(f"{name}_sums{level}", block_stores, guard), ())
        steps.extend(sums.values())
        summed.update({n: load(added.result, Level.TENSOR).node for n, added in sums.items()})

    last = tuple(s for s in stores if s.target.level > Level.TENSOR)
    add_pass(
        Kernel(name, last, guard if last else None),
        [s for s in stores if s.target.level is Level.TENSOR],
    )
    return Pipeline(tuple(steps), handover, by_rows)


def _scalar_inputs(kernel: Kernel) -> list[Node]:
    """Return the tensor-level values that a block kernel's elements, blocks and guard use."""
    used = [arg for n in kernel.nodes if n.level > Level.TENSOR for arg in n.args]
    used += [n for s in kernel.stores for n in (s.target.args[0], s.value)]
    used += [] if kernel.when is None else [kernel.when]
    return [n for n in dict.fromkeys(used) if n.level is Level.TENSOR and n.op != "const"]
