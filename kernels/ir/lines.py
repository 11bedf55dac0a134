"""Line kernels: the IR's form for tensor ops, whose operands are broadcast and strided.

A line kernel has one entry. Its blocks are *lines*, whose length it works out for itself, so a
block-level value is one for each line, and `index` counts from the line's start. It has four more
ops, and no `load`:

| op | arguments | meaning |
|---|---|---|
| `line` | | the line's number, or its bundle's |
| `row` | | the line's position in its bundle |
| `at` | offset, perhaps a stride | from slot `attr`, at offset, plus `index` strides for elements |
| `gather` | each element's offset | from slot `attr`, at that offset |

A *bundle* is a few lines that one worker does in order, so that each can add to what the one before
it stored. That is how columns are summed while memory is walked in order.

The order of a fold depends only on the kind of device and on the shape. On the CPU, element `i`
goes to running result `i % PARTIALS`, and those are folded in halves. A line may be of any length,
so each sweep computes again what it needs.
"""

from dataclasses import dataclass

from dualopt.kernels.dtypes import INT64
from dualopt.kernels.ir.nodes import FOLDS, Kernel, Level, Node, Slot, Sweep, depths, node, ordered
from dualopt.kernels.ir.trace import Operand, Value, typed
from dualopt.kernels.locks import cached_property

PARTIALS = 32


def line() -> Value:
    """Return the line's number."""
    return Value(node("line", INT64, level=Level.BLOCK))


def item_at(slot: Slot, offset: Operand, level: Level) -> Value:
    """Return the item at an offset of a slot's array, or for elements the items from there on."""
    return Value(node("at", slot.dtype, typed(offset, INT64).node, attr=slot, level=level))


@dataclass(frozen=True, kw_only=True)
class LineKernel(Kernel):
    """Stores that are done for each line."""

    length: Node
    words: tuple[Slot, ...]
    """The slots, in the order in which a launch gives their words."""
    bundle: tuple[Node, Node] | None = None
    """The number of lines in a full bundle, and in this one."""
    crosswise: bool = False
    """Whether the line's axis is not the shape's last, so that neighbouring lines interleave."""

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        """The slots of the entry. Word 0, before them, is the number of lines."""
        return self.words

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Every node that the kernel evaluates, each after its arguments."""
        places = [arg for store in self.stores for arg in store.target.args]
        extents = (self.length, *(self.bundle or ()))
        return ordered([*extents, *places, *(store.value for store in self.stores)])

    @cached_property
    def leading(self) -> tuple[Node, ...]:
        """The block values that follow from `line` alone, and so hold for a whole bundle."""
        later = depths(self.nodes, lambda n: n.op in ("row", "at", *FOLDS))
        return tuple(n for n in self.nodes if n.level is Level.BLOCK and not later[n])

    @cached_property
    def carried(self) -> tuple[Node, ...]:
        """The places that all the lines of a bundle store to."""
        by_row = depths(self.nodes, lambda n: n.op == "row")
        targets = (store.target for store in self.stores if self.bundle)
        return tuple(n for n in targets if n in by_row and not by_row[n])

    @cached_property
    def sweeps(self) -> list[Sweep]:
        """The work on one line, in order. Elements are stored in the last sweep alone."""
        sweeps = [Sweep([], [], [], []) for _ in range(max(self.phases.values()) + 1)]
        for n, phase in self.phases.items():
            if n.level is Level.BLOCK and n not in self.leading:
                sweeps[phase].blocks.append(n)
            if n.op in FOLDS:
                sweeps[phase - 1].folds.append(n)
        sweeps[-1].stores.extend(s for s in self.stores if s.target.level is Level.ELEMENT)
        for sweep in sweeps:
            roots = [*(n.args[0] for n in sweep.folds), *(s.value for s in sweep.stores)]
            sweep.elements.extend(ordered(roots, lambda n: n.level is Level.ELEMENT))
        return sweeps

    @property
    def cost(self) -> int:
        """About how many ops an element takes, counting its trip from memory as a dozen."""
        return 12 + sum(len(sweep.elements) for sweep in self.sweeps)
