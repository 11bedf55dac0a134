"""The feeds that stand for a function's arguments, and for the attributes that it replaces."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from dualopt.eager import capturing
from dualopt.eager.tensor import Tensor
from dualopt.graph.recording import data
from dualopt.graph.variable import Variable
from dualopt.jit.arguments import Arguments, Input
from dualopt.jit.attributes import Attribute
from dualopt.jit.guards import Guard
from dualopt.jit.recorder import Capturer


def declare(arguments: Arguments, stand_ins: dict[Tensor, Tensor]) -> Iterator[Any]:
    """Yield the leaves with a feed in the place of each `Input`, and note what it stands for."""
    feeds: dict[int, Variable] = {}
    for leaf in arguments.leaves:
        if isinstance(leaf, Input) and leaf.position not in feeds:
            feed = data(leaf.name or f"x{leaf.position}", leaf.shape, leaf.dtype)
            feed.stop_gradient = leaf.stop_gradient
            feeds[leaf.position], stand_ins[feed] = feed, arguments.tensors[leaf.position]
        yield feeds[leaf.position] if isinstance(leaf, Input) else leaf


def feed_form(attribute: Attribute) -> tuple[Any, ...] | None:
    """Return what a program assumes of an attribute that it is fed, if it can be fed."""
    x = attribute.get()
    if type(x) is not Tensor or (x.is_leaf and not x.stop_gradient):
        return None
    return x._shape, x._dtype, x._device, x.stop_gradient


def carry(attribute: Attribute, recorder: Capturer, stand_ins: dict[Tensor, Tensor]) -> Guard:
    """Put a feed in an attribute for as long as the function is recorded."""
    guard = Guard(partial(feed_form, attribute), feed_form(attribute), str(attribute))
    tensor = attribute.get()
    feed = data(f"{attribute} {len(stand_ins)}", tensor.shape, tensor.dtype)
    feed.stop_gradient, stand_ins[feed] = tensor.stop_gradient, tensor
    recorder.writes(*attribute)
    capturing.attributes_of(attribute.owner)[attribute.name] = feed
    return guard
