"""Evaluation: the numbers of a traced value for one parameter, by kernels that write to scratch."""

from collections.abc import Iterable, Mapping

import numpy as np

from dualopt.kernels.device import Device, HostArray
from dualopt.kernels.ir.nodes import Level, Node, Store, depths, ordered, rewritten
from dualopt.kernels.ir.shaped import Shape, Shaped, array, extent_of
from dualopt.kernels.ir.trace import TraceError, Value
from dualopt.kernels.launch import Array, Column, Words
from dualopt.kernels.pipeline import Merge
from dualopt.kernels.staging import stage
from dualopt.optimizer.step.merging import runner_of
from dualopt.optimizer.step.slots import state_slot


def shape_of(value: Value, whole: Shape) -> Shape:
    """Return the shape of a value's numbers, for a parameter of the shape `whole`."""
    extent = extent_of(value, whole)
    return whole if extent is None else extent


def _has_own_shape(n: Node) -> bool:
    return n.op == "axis_sum" or isinstance(n.attr, Shaped)


def _in_blocks(root: Node) -> list[Node]:
    """Return the parts that a pass along an axis would misread, since it cuts blocks anew."""
    nodes = ordered([root])
    shaped = depths(nodes, _has_own_shape)
    blocked = depths(nodes, lambda n: n.level is Level.BLOCK)
    parts = dict.fromkeys(arg for n in nodes if shaped[n] for arg in n.args)
    return [n for n in parts if blocked[n] and not shaped[n] and n.level is Level.ELEMENT]


def _rewritten(root: Node, mapping: Mapping[Node, Node]) -> Node:
    return rewritten(ordered([root]), mapping)[root]


class Evaluator:
    """Computes values from one entry of a step's table, and changes none of its memory.

    Args:
        live: The step's live words.
        by_rows: Whether the parameter's blocks start anew with each row.
    """

    def __init__(
        self,
        device: Device,
        shape: Shape,
        columns: Mapping[str, Column],
        live: list[int] | Words,
        *,
        by_rows: bool,
    ) -> None:
        self._device, self._shape, self._live, self._by_rows = device, shape, live, by_rows
        self._columns = dict(columns)
        self._held: list[Array] = []
        self.known: dict[Node, Node] = {}
        """The loads that stand for what has been worked out."""

    def _place(self, like: Value, memory: Array) -> Node:
        """Return the load from an array that has a value's shape."""
        name = f"evaluated {len(self._columns)}"
        self._columns[name] = self._device.address(memory)
        return array(name, like.dtype, extent_of(like, self._shape)).node

    def give(self, value: Value, memory: Array) -> None:
        """Say that a dense array holds a value's numbers."""
        self._held.append(memory)
        self.known[value.node] = self._place(value, memory)

    def computed(self, value: Value) -> Array:
        """Return a new array on the device, with the numbers of a value."""
        root = _rewritten(value.node, self.known)
        self._check_stored(ordered([root]))
        parts = {n: self.computed(Value(n)) for n in _in_blocks(root)}
        root = _rewritten(root, {n: self._place(Value(n), own) for n, own in parts.items()})
        memory = self._device.zeros(shape_of(value, self._shape), value.dtype)
        stores = [Store(self._place(value, memory), root)]
        pipeline = stage("evaluate", stores, by_rows=self._by_rows, shape=self._shape)
        sizes = np.array([np.prod(self._shape)], np.int64)
        steps = pipeline.bind(self._device, sizes, self._columns)
        runner = runner_of(self._device, [step for step in steps if not isinstance(step, Merge)])
        runner.run(self._live)
        self._device.wait()  # for the runner's table and scratch
        return memory

    def numbers(self, value: Value) -> HostArray:
        """Return a value's numbers on the host, in its own shape."""
        return self._device.download(self.computed(value))

    def lacks(self, value: Value, op: str) -> bool:
        """Return whether a value needs a node of this op that is not known."""
        return any(n.op == op for n in ordered([value.node], lambda n: n not in self.known))

    def _check_stored(self, nodes: Iterable[Node]) -> None:
        for name in (n.attr.name for n in nodes if n.op == "load"):
            if name.startswith(prefix := state_slot("")) and name not in self._columns:
                raise TraceError(
                    f"the state {name.removeprefix(prefix)!r} has no values, since the rule's "
                    "kernel never uses it"
                )
