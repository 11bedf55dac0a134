"""Kernels over some rows of a table, made from kernels over all of it.

Such a kernel walks the *places* of a list, which has an id and a row of values for each. No id is
listed twice. A launch has room for more places than a run needs, and leaves out those beyond
`COUNT`, and those whose id is beyond the table. `ROW_SIZE` is the rows' width.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from dualopt.kernels.dtypes import INT64, DType
from dualopt.kernels.ir.access import block, load, row, size, store, whole_size, word
from dualopt.kernels.ir.nodes import (
    BLOCK,
    ROW_SIZE,
    Kernel,
    Level,
    Node,
    Slot,
    Store,
    node,
    ordered,
)
from dualopt.kernels.ir.trace import Value, minimum, typed, where
from dualopt.kernels.pipeline import Pass, Pipeline, Sum

IDS, COUNT = Slot("listed ids", INT64), Slot("listed count", INT64)
"""The list's ids, of which there is at least one, and how many of its places count."""
VALUES, TABLE = "listed values", "listed table"
"""The slots of `spreading`."""

_AHEAD = 8
"""How many places ahead a row is asked for, to hide the wait for memory."""
_WIDTH = word(ROW_SIZE)
_BLOCKS_PER_ROW = (_WIDTH + (BLOCK - 1)) // BLOCK


def _readable(place: Value) -> Value:
    return where(word(COUNT) > 0, minimum(place, word(COUNT) - 1), 0)


def _id_at(place: Value) -> Value:
    return load(IDS, Level.BLOCK, _readable(place) - block())


_IS_LISTED = (row() < word(COUNT)) & (_id_at(row()) * _WIDTH < whole_size())
_ID = where(_IS_LISTED, _id_at(row()), 0)


def _shifted(read: Node, offset: Node, rows: Value) -> Node:
    """Return a load of elements or of blocks, from some rows further on."""
    step = _WIDTH if read.level is Level.ELEMENT else _BLOCKS_PER_ROW
    return load(read.attr, read.level, Value(offset) + rows * step).node


def _listed_value(read: Node) -> Node:
    value = Value(_shifted(read, read.args[0], _readable(row()) - row()))
    return where(_IS_LISTED, value, typed(0, read.dtype)).node


def _in_table(kernel: Kernel, values: str) -> Kernel:
    """Return a kernel that finds the slot `values` by place, and all else by id."""
    new: dict[Node, Node] = {}
    for old in ordered([*kernel.nodes, *(s.target for s in kernel.stores)]):
        made = node(
            old.op, old.dtype, *map(new.__getitem__, old.args), attr=old.attr, level=old.level
        )
        if old.op == "size":
            made = whole_size().node
        elif old.op == "row":
            made = _ID.node
        elif old.op == "index":
            made = (Value(old) + (_ID - row()) * _WIDTH).node
        elif old.op == "load" and old.level > Level.TENSOR and old.attr.name != values:
            made = _shifted(old, made.args[0], _ID - row())
        new[old] = made
    stores = tuple(Store(new[s.target], new[s.value]) for s in kernel.stores)
    ahead = _id_at(row() + _AHEAD) - row()
    reads = (read for read in kernel.reads if read.attr.name != values)
    upcoming = tuple(_shifted(read, new[read.args[0]], ahead) for read in reads)
    when = kernel.when and new[kernel.when]
    return Kernel(kernel.name, stores, when, True, _IS_LISTED.node, upcoming)


def _in_list(kernel: Kernel) -> Kernel:
    """Return a kernel that reads zeros at the places which are left out."""
    masked = {read: _listed_value(read) for read in kernel.reads}
    return replace(kernel.substituted(masked | {size().node: whole_size().node}), by_rows=True)


def _converted(pipeline: Pipeline, convert: Callable[[Kernel], Kernel]) -> Pipeline:
    def of_pass(own: Pass) -> Pass:
        if own.kernel.over_blocks:
            return replace(own, kernel=convert(own.kernel))
        return replace(own, kernel=own.kernel.substituted({size().node: whole_size().node}))

    steps: list[Pass | Sum] = []
    for step in pipeline.steps:
        assert isinstance(step, Pass | Sum)
        steps.append(
            replace(step, source=of_pass(step.source)) if isinstance(step, Sum) else of_pass(step)
        )
    return replace(pipeline, steps=tuple(steps))


def updating_rows(pipeline: Pipeline, values: str) -> Pipeline:
    """Return an elementwise pipeline for the listed rows. The slot `values` is the list's own."""
    return _converted(pipeline, lambda kernel: _in_table(kernel, values))


def summing_rows(pipeline: Pipeline) -> Pipeline:
    """Return, for the list's values, a pipeline of sums to which zeros add nothing."""
    return _converted(pipeline, _in_list)


def walks_list(pipeline: Pipeline) -> bool:
    """Return whether a pipeline's sizes are those of lists, and not of tables."""
    return any(IDS in step.kernel.slots for step in pipeline.passes)


@cache
def spreading(bits: DType, *, undo: bool) -> Kernel:
    """Return the kernel that copies a list's values into a table, or puts zeros there again."""
    given = Slot(VALUES, bits)
    value = typed(0, bits) if undo else load(given, Level.ELEMENT)
    copy = store(load(Slot(TABLE, bits), Level.ELEMENT), value)
    name = "unspread" if undo else "spread"
    return _in_table(Kernel(name, (copy,), (word(COUNT) > 0).node), VALUES)
