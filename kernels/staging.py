"""Staging: stores that may depend on sums and on functions of whole tensors become a pipeline.

Each depth of those costs one pass over the elements that only reads. All stores are done in the
last stage, so a later pass computes again what it shares with an earlier one, and no temporary of
a tensor's size is needed. What has a smaller extent than a pass, such as a number for each row or
for the whole tensor, is worked out before it and handed over in scratch.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from dualopt.kernels import axes
from dualopt.kernels.axes import Summed
from dualopt.kernels.dtypes import BOOL, FLOAT64
from dualopt.kernels.ir.access import load
from dualopt.kernels.ir.nodes import Kernel, Level, Node, Slot, Store, depths, ordered
from dualopt.kernels.ir.shaped import Extent, Shaped, array, extents
from dualopt.kernels.ir.trace import Value
from dualopt.kernels.pipeline import Apply, Join, Pass, Pipeline, Sum

_SLOW_OPS = frozenset({"div", "rem", "sqrt", "powi", "serial_sum"})
_CUTS = frozenset({"tensor_sum", "axis_sum", "apply"})

_Guarded = tuple[Store, Node | None]
"""A store, and the condition without which a tensor's pass skips it."""


class _Stager:
    """The cutting of one set of stores."""

    def __init__(
        self, roots: list[Node], guard: Node | None, whole: Extent, by_rows: bool, split: bool
    ) -> None:
        self.guard, self.whole, self.by_rows, self.split = guard, whole, by_rows, split
        self.extents = extents(roots, whole)
        self.steps: list[Pass | Sum | Join | Apply] = []
        self.handover: Counter[Slot] = Counter()
        self.known: dict[Node, Node] = {}
        """The loads that stand for what earlier steps have worked out."""
        self.counts: Counter[str] = Counter()

    def name(self, kind: str) -> str:
        self.counts[kind] += 1
        return f"{kind} {self.counts[kind] - 1}"

    def scratch(self, kind: str, like: Node, extent: Extent, items: int) -> Node:
        """Return the load from a new array of scratch."""
        name = self.name(kind)
        self.handover[Slot(name, like.dtype)] = items
        return array(name, like.dtype, extent or self.whole).node

    def handed_over(self, values: Iterable[Node]) -> dict[Node, Node]:
        """Return a place in scratch for each of some numbers that hold for a whole tensor."""
        places = {}
        for value in values:
            slot = Slot(f"scalar {value.dtype.name}", value.dtype)
            places[value] = load(slot, Level.TENSOR, self.handover[slot]).node
            self.handover[slot] += 1
        return places

    def work_out_smaller(self, name: str, value: Node, extent: Extent) -> None:
        """Store those parts of a value that a pass over `extent` would compute again and again."""
        inside = ordered([value], lambda n: n not in self.known and self.extents[n] == extent)
        for n in dict.fromkeys([value, *(arg for user in inside for arg in user.args)]):
            own = self.extents[n]
            if own not in (extent, ()) and n.op != "load" and n not in self.known:
                place = self.scratch("part", n, own, math.prod(own or self.whole or ()))
                self.add_passes(f"{name}_parts", [(Store(place, n), self.guard)])
                self.known[n] = place

    def extent_of(self, target: Node) -> Extent:
        extent = target.attr.extent if isinstance(target.attr, Shaped) else None
        return None if extent == self.whole else extent

    def add_passes(self, name: str, stores: Sequence[_Guarded]) -> dict[Slot, Pass]:
        """Add the kernels for stores that must not see each other, and return each slot's."""
        alike: dict[tuple[Extent, Node | None], list[Store]] = defaultdict(list)
        scalar_stores = [s for s, _ in stores if s.target.level is Level.TENSOR]
        for s, guard in stores:
            if s.target.level > Level.TENSOR:
                self.work_out_smaller(name, s.value, extent := self.extent_of(s.target))
                alike[extent, guard].append(s)
        # A pass may read the old state of a smaller extent, and never that of a larger one.
        order = sorted(alike, key=lambda key: -math.prod(key[0] or self.whole or ()))
        kernels = [Kernel(name, tuple(alike[key]), key[1]).substituted(self.known) for key in order]
        scalars = Kernel(f"{name}_scalars", tuple(scalar_stores)).substituted(self.known)
        shared = dict.fromkeys(n for kernel in kernels for n in _scalar_inputs(kernel))
        handed: dict[Node, Node] = {}
        if scalar_stores or any(n.op in _SLOW_OPS for n in ordered(shared)):
            handed = self.handed_over(shared)
            hand_stores = (Store(target, value) for value, target in handed.items())
            self.steps.append(Pass(Kernel(scalars.name, (*scalars.stores, *hand_stores))))
        passes: dict[Slot, Pass] = {}
        for (extent, _), kernel in zip(order, kernels, strict=True):
            walked = replace(kernel.substituted(handed), by_rows=self.by_rows and extent is None)
            self.steps.append(made := axes.lowered(walked, extent, self.whole, split=self.split))
            passes |= {s.target.attr: made for s in kernel.stores}
        return passes

    def cut(self, name: str, cuts: Sequence[Node], beside: Sequence[_Guarded] = ()) -> None:
        """Work out sums and functions whose arguments are known, in the pass of other stores."""
        begun = {n: self.begin_apply(n) if n.op == "apply" else self.begin_sum(n) for n in cuts}
        passes = self.add_passes(name, [*beside, *(s for own in begun.values() for s in own)])
        for n, stores in begun.items():
            slots = [s.target.attr for s, _ in stores]
            if n.op == "apply":
                self.end_apply(n, slots)
            elif n.op == "axis_sum":
                self.end_axis_sum(n, slots[0])
            else:
                result = Slot(self.name("tensor sum"), FLOAT64)
                self.steps.append(Sum(Slot(slots[0].name, FLOAT64), result, passes[slots[0]]))
                self.known[n] = load(result, Level.TENSOR).node

    def begin_sum(self, n: Node) -> list[_Guarded]:
        axis = n.attr[0] if n.op == "axis_sum" else None
        name = self.name("block sums" if axis is None else "partial sums")
        slot = Summed(name, FLOAT64, self.extents[n.args[0]] or self.whole, axis)
        return [(Store(load(slot, Level.ELEMENT).node, n.args[0]), self.guard)]

    def end_axis_sum(self, n: Node, slot: Any) -> None:
        walk = axes.Walk(slot.extent, self.split and slot.extent == self.whole)
        partials, shape = Slot(slot.name, FLOAT64), axes.partial_sums(walk, slot.axis)
        self.handover[partials] = shape[0] * max(shape[1], 1) * shape[2]
        self.known[n] = array(slot.name, FLOAT64, n.attr[1]).node
        if shape[1] > 1:
            self.known[n] = self.scratch("axis sum", n, n.attr[1], shape[0] * shape[2])
            result = Slot(self.known[n].attr.name, FLOAT64)
            self.steps.append(axes.adding_up(partials, shape, result))
        if walk.on_shard:
            own = self.known[n].attr.name
            self.known[n] = self.scratch("joined sum", n, n.attr[1], shape[0] * shape[2])
            self.steps.append(Join(own, self.known[n].attr.name))

    def begin_apply(self, n: Node) -> list[_Guarded]:
        when, *values = n.args
        guard = when if self.guard in (None, when) else (Value(when) & Value(self.guard)).node
        places = (array(self.name("argument"), v.dtype, self.extents[v]) for v in values)
        stores = [Store(place.node, value) for place, value in zip(places, values, strict=True)]
        asked = Store(array(self.name("asked"), BOOL, ()).node, guard)
        return [(s, guard) for s in (asked, *stores)]

    def end_apply(self, n: Node, slots: list[Slot]) -> None:
        outputs, shapes = {}, dict(zip(slots[1:], map(self.extents.get, n.args[1:]), strict=True))
        for result in self.extents:
            if result.op == "result" and result.args[0] is n:
                place = array(self.name("result"), result.dtype, self.extents[result]).node
                self.known[result], outputs[result.attr[0]] = place, place.attr
                shapes[place.attr] = self.extents[result]
        self.steps.append(Apply(n.attr(), tuple(slots[1:]), outputs, slots[0], shapes))

    def finish(self, name: str, stores: list[_Guarded], sums: list[Node], after: Kernel) -> None:
        """Do the stores, with some last sums in their pass, and then the scalar stores `after`."""
        waits = depths(after.nodes, set(sums).__contains__)
        users = [
            n
            for n in ordered((s.value for s in after.stores), lambda n: waits[n] > 0)
            if n not in sums
        ]
        early = [*(s.value for s in after.stores), *(arg for n in users for arg in n.args)]
        handed = self.handed_over(n for n in dict.fromkeys(early) if not waits[n])
        self.cut(name, sums, [*stores, *((Store(at, n), None) for n, at in handed.items())])
        if after.stores:
            self.steps.append(Pass(after.substituted(self.known | handed)))


def stage(
    name: str,
    stores: Sequence[Store],
    when: Value | None = None,
    *,
    by_rows: bool = False,
    shape: Extent = None,
    split: bool = False,
    reports: Sequence[Store] = (),
) -> Pipeline:
    """Split stores into kernels. `when` skips a tensor's passes, but not its scalar stores.

    Args:
        shape: That of all the tensors, if any value has another.
        split: Whether each process has a run of that shape's first axis. Values of any other shape
            are then whole, and the same in all processes.
        reports: Scalar stores that are done last, so that their own sums need no pass.
    """
    guard = None if when is None else when.node
    needed = Kernel(name, tuple(stores), guard).nodes
    after = Kernel(f"{name}_reports", tuple(reports))
    nodes = ordered([*needed, *after.nodes])
    depth = depths(nodes, lambda n: n.op in _CUTS)
    cuts = [n for n in nodes if n.op in _CUTS]
    first = {*needed, *ordered(arg for n in cuts for arg in n.args)}
    last = [n for n in cuts if n.op == "tensor_sum" and n not in first]
    stager = _Stager(list(nodes), guard, shape, by_rows, split)
    for level in range(1, max(depth.values()) + 1):
        if own := [n for n in cuts if depth[n] == level and n not in last]:
            stager.cut(f"{name}_sums{level}", own)
    stager.finish(name, [(s, guard) for s in stores], last, after)
    return Pipeline(tuple(stager.steps), stager.handover)


def _scalar_inputs(kernel: Kernel) -> list[Node]:
    """Return the tensor-level values that a block kernel's elements, blocks and guard use."""
    used = [arg for n in kernel.nodes if n.level > Level.TENSOR for arg in n.args]
    used += [n for s in kernel.stores for n in (s.target.args[0], s.value)]
    used += [] if kernel.when is None else [kernel.when]
    return [n for n in dict.fromkeys(used) if n.level is Level.TENSOR and n.op != "const"]
