"""What a kernel can ask of its launch: its position, its slots' words, and loads and stores."""

from dualopt.kernels.dtypes import INT64
from dualopt.kernels.ir.nodes import Level, Slot, Store, node
from dualopt.kernels.ir.trace import LEVEL_NAMES, Operand, TraceError, Value, typed


def size() -> Value:
    """Return the number of elements in the tensor."""
    return Value(node("size", INT64))


WHOLE_SIZE, FIRST = Slot("whole size", INT64), Slot("first", INT64)
"""For a shard: the whole tensor's size, and the position in it of the shard's first element."""


def whole_size() -> Value:
    """Return the number of elements in the whole tensor."""
    return word(WHOLE_SIZE)


def block() -> Value:
    """Return the number of the block in its tensor."""
    return Value(node("block", INT64, level=Level.BLOCK))


def row() -> Value:
    """Return the number of the block's row, in a kernel that goes by rows."""
    return Value(node("row", INT64, level=Level.BLOCK))


def index() -> Value:
    """Return the element's position in its tensor."""
    return Value(node("index", INT64, level=Level.ELEMENT))


def word(slot: Slot) -> Value:
    """Return a slot's own word: a plain number, or an address that is 0 for a missing array."""
    return Value(node("word", INT64, attr=slot))


def load(slot: Slot, level: Level, offset: Operand = 0) -> Value:
    """Read the item of a slot's array that belongs to this tensor, block or element."""
    start = typed(offset, INT64)
    if start.node.level > min(level, Level.BLOCK):
        extent = "a whole block" if level else LEVEL_NAMES[level]
        raise TraceError(f"an offset must be the same for {extent}, got {start!r}")
    return Value(node("load", slot.dtype, start.node, attr=slot, level=level))


def store(target: Value, value: Operand) -> Store:
    """Write `value` to the place that `target` was loaded from."""
    written = typed(value, target.dtype)
    if written.node.level > target.node.level:
        raise TraceError(
            f"{target.node.attr.name!r} holds one number for {LEVEL_NAMES[target.node.level]}, "
            f"got {written!r}. Reduce it first, with total, mean or norm."
        )
    return Store(target.node, written.node)
