"""The scalar IR: nodes, the stores that make them a kernel, and walks over both.

A kernel runs over many tensors. Each has an *entry* in a table: its size, and one 64-bit word for
each of the kernel's slots, most often an array's address. Its elements are cut into blocks of
`BLOCK`. A node's level says how often its value changes: with each tensor, block or element.

| op | arguments | meaning |
|---|---|---|
| `const` | | `attr` holds the value's bytes |
| `size`, `index` | | the tensor's size; the element's position in it |
| `block`, `row` | | the block's number; in a kernel `by_rows`, that of its row |
| `word` | | the word of the slot `attr`, as an int64 |
| `load` | offset | from slot `attr`, at offset plus the element, the block or nothing, by level |
| `add sub mul div rem neg abs sqrt` | | exactly rounded; negative integers only divide evenly |
| `lt le eq ne`, `select` | | comparisons (only `ne` holds for NaN) and the choice |
| `and or xor shl shr` | | on booleans and unsigned integers |
| `cast`, `bitcast` | value | convert a number that is in range; reread the bits |
| `from_half`, `to_half` | value | between float32 and the bits of a float16 |
| `powi` | base, count | square-and-multiply, from the count's lowest bit |
| `block_sum block_min block_max` | value | fold a block in halves: `x[i] + x[i + 128]`, ... |
| `tensor_sum` | value | sum over the tensor; `staging` turns it into block sums |
| `serial_sum` | | add the tensor's elements in slot `attr`, first to last |
"""

from __future__ import annotations

import re
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Self

import numpy as np

from dualopt.kernels.dtypes import DType
from dualopt.kernels.locks import cached_property, fork_safe

BLOCK = 256

EXTREMES = frozenset({"block_min", "block_max"})
FOLDS = EXTREMES | {"block_sum"}


class Level(IntEnum):
    """How often a value changes."""

    TENSOR = 0
    BLOCK = 1
    ELEMENT = 2


@dataclass(frozen=True)
class Slot:
    """One word of each entry: the address of an array of `dtype`, or a plain number."""

    name: str
    dtype: DType


@dataclass(frozen=True)
class Nibbles(Slot):
    """The address of elements of 4 bits, which read as uint8. A byte's low half comes first.

    Each offset and each row starts a byte. A last half that no element has is written as 0.
    """


ROW_SIZE = Slot("row size", np.dtype("int64"))
"""In a kernel `by_rows`, how many elements make a row. It divides the size, and is not 0."""
BAND = Slot("band", np.dtype("int64"))
"""How many rows make a band. A kernel that has this slot visits each column of a band from its
first row to its last, so a block sees what the one above it has stored."""


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation. Make nodes with `node`, so that equal expressions are one object."""

    op: str
    dtype: DType
    args: tuple[Node, ...]
    attr: Any
    level: Level

    @property
    def number(self) -> Any:
        """The value of a `const`, as a NumPy scalar."""
        return np.frombuffer(self.attr, self.dtype)[0]


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()
_interning = fork_safe(threading.Lock())


def node(op: str, dtype: DType, *args: Node, attr: Any = None, level: Level | None = None) -> Node:
    """Return the one node for this expression. Its level defaults to its arguments' highest."""
    if level is None:
        level = max((arg.level for arg in args), default=Level.TENSOR)
    fields = (op, dtype, args, attr, level)
    with _interning:
        return _interned.setdefault(fields, Node(*fields))


def constant(number: float, dtype: DType) -> Node:
    """Return `number` rounded to `dtype`. Bytes tell -0.0 from 0.0 and make NaN equal itself."""
    with np.errstate(over="ignore"):
        return node("const", dtype, attr=np.array(number, dtype).tobytes())


def fold_identity(fold: Node) -> Node:
    """Return what stands in for the elements that a tensor's last block lacks."""
    if fold.op == "block_sum":
        return constant(-0.0, fold.dtype)  # x + -0.0 is x for every x; x + 0.0 is not, for -0.0
    if fold.dtype.kind == "f":
        return constant(np.inf if fold.op == "block_min" else -np.inf, fold.dtype)
    limits = np.iinfo(fold.dtype)
    return constant(limits.max if fold.op == "block_min" else limits.min, fold.dtype)


@dataclass(frozen=True)
class Store:
    """Write `value` to the place that the `load` node `target` reads."""

    target: Node
    value: Node


@dataclass(frozen=True)
class Sweep:
    """What a block kernel does between two rounds of folds: block values, then its elements."""

    blocks: list[Node]
    elements: list[Node]
    folds: list[Node]
    """The folds whose terms are known in this sweep."""
    stores: list[Store]

    @property
    def has_work(self) -> bool:
        """Whether the elements are visited at all."""
        return bool(self.elements or self.folds or self.stores)


@dataclass(frozen=True)
class Kernel:
    """Stores that are done for each tensor, after all loads of the same places.

    A *scalar kernel* stores only tensor-level values. A *block kernel* stores none, and leaves out
    the tensors for which `when` is false.
    """

    name: str
    stores: tuple[Store, ...]
    when: Node | None = None
    by_rows: bool = False
    """Whether blocks start anew with each row, so that none crosses the edge of a shard."""
    only: Node | None = None
    """A block kernel leaves out the blocks for which this is false. It waits for no fold."""
    upcoming: tuple[Node, ...] = ()
    """Where blocks lie apart: loads that a later block will make, which a CPU asks for early."""

    @property
    def over_blocks(self) -> bool:
        """Whether this is a block kernel."""
        return self.stores[0].target.level > Level.TENSOR

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Every node that the kernel evaluates, each after its arguments."""
        guard = [n for n in (self.when, self.only) if n is not None]
        offsets = [store.target.args[0] for store in self.stores]
        offsets += [load.args[0] for load in self.upcoming]
        return ordered([*guard, *offsets, *(store.value for store in self.stores)])

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        """The slots of an entry, in the order of their words. Word 0, before them, is the size."""
        users = (*self.nodes, *(store.target for store in self.stores))
        used = [n.attr for n in users if isinstance(n.attr, Slot)]
        return tuple(dict.fromkeys([*used, ROW_SIZE] if self.by_rows else used))

    @cached_property
    def reads(self) -> tuple[Node, ...]:
        """The loads of elements."""
        return tuple(n for n in self.nodes if n.op == "load" and n.level is Level.ELEMENT)

    @cached_property
    def writes(self) -> tuple[Node, ...]:
        """The targets of the stores of elements."""
        return tuple(s.target for s in self.stores if s.target.level is Level.ELEMENT)

    @cached_property
    def phases(self) -> dict[Node, int]:
        """For each node, how many folds of the block must be finished before it is known."""
        return depths(self.nodes, lambda n: n.op in FOLDS)

    @cached_property
    def schedule(self) -> dict[Node, int]:
        """For each node, the sweep that computes it.

        That is its phase. But an element with at most one operand to keep waits for its first
        use, since that operand is no more to keep than the result, and often serves others too.
        """
        loaded = depths(self.nodes, lambda n: n.op == "load" and n.level is Level.ELEMENT)
        stored = {store.value for store in self.stores}
        schedule, needed = dict(self.phases), dict[Node, int]()
        for n in reversed(self.nodes):
            operands = {arg for arg in n.args if arg.level is Level.ELEMENT and loaded[arg]}
            if n.level is Level.ELEMENT and n.op != "load" and len(operands) < 2:
                schedule[n] = schedule[n] if n in stored else needed.get(n, schedule[n])
            due = schedule[n] - (n.op in FOLDS)
            needed |= {arg: min(needed.get(arg, due), due) for arg in n.args}
        return schedule

    @cached_property
    def sweeps(self) -> list[Sweep]:
        """The work on one block, in order."""
        sweeps = [Sweep([], [], [], []) for _ in range(max(self.phases.values()) + 1)]
        for n, phase in self.schedule.items():
            if n.level > Level.TENSOR:
                (sweeps[phase].blocks if n.level is Level.BLOCK else sweeps[phase].elements).append(
                    n
                )
            if n.op in FOLDS:
                sweeps[phase - 1].folds.append(n)
        for store in self.stores:
            if store.target.level is Level.ELEMENT:
                sweeps[self.phases[store.value]].stores.append(store)
        return sweeps

    @cached_property
    def kept(self) -> tuple[Node, ...]:
        """What outlives its sweep: each fold's terms, and the elements that a later sweep uses."""
        elements = [n for n in self.nodes if n.level is Level.ELEMENT]
        uses = ((n, arg) for n in elements for arg in n.args if arg.level is Level.ELEMENT)
        carried = dict.fromkeys(arg for n, arg in uses if self.schedule[arg] < self.schedule[n])
        return (*(n for n in self.nodes if n.op in FOLDS), *carried)

    def label(self, slot: Slot) -> str:
        """Return a slot's name in generated source. Users choose names: only letters pass."""
        return _identifier(f"s{self.slots.index(slot)}", slot.name[:32])

    @property
    def symbol(self) -> str:
        """The function's name in generated source. The prefix keeps it apart from libraries'."""
        return _identifier("kernel", self.name)

    def substituted(self, mapping: Mapping[Node, Node]) -> Self:
        """Return this kernel with each node of `mapping` replaced."""
        new = rewritten(self.nodes, mapping)
        stores = tuple(Store(_rebuilt(s.target, new), new[s.value]) for s in self.stores)
        when, only = (guard and new[guard] for guard in (self.when, self.only))
        upcoming = tuple(_rebuilt(load, new) for load in self.upcoming)
        return replace(self, stores=stores, when=when, only=only, upcoming=upcoming)


def _rebuilt(old: Node, new: Mapping[Node, Node]) -> Node:
    return node(old.op, old.dtype, *(new[arg] for arg in old.args), attr=old.attr, level=old.level)


def rewritten(nodes: Iterable[Node], mapping: Mapping[Node, Node]) -> dict[Node, Node]:
    """Return what each of some ordered nodes becomes, when those of `mapping` are replaced."""
    new = dict(mapping)
    for old in nodes:
        if old not in new:
            new[old] = _rebuilt(old, new)
    return new


def _identifier(prefix: str, text: str) -> str:
    return "_".join([prefix, *re.findall("[A-Za-z0-9]+", text)])


def ordered(
    roots: Iterable[Node], among: Callable[[Node], bool] = lambda n: True
) -> tuple[Node, ...]:
    """Return the roots and all that they depend on, each after its arguments, within `among`."""
    done: dict[Node, None] = {}
    stack = list(filter(among, roots))[::-1]
    while stack:
        waiting = [arg for arg in stack[-1].args if arg not in done and among(arg)]
        if waiting:
            stack.extend(reversed(waiting))
        else:
            done[stack.pop()] = None
    return tuple(done)


def depths(nodes: Iterable[Node], counts: Callable[[Node], bool]) -> dict[Node, int]:
    """For ordered nodes, return the most nodes that count on any path up to each, itself too."""
    depth: dict[Node, int] = {}
    for n in nodes:
        depth[n] = max((depth[arg] for arg in n.args), default=0) + counts(n)
    return depth
