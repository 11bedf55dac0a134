"""Two forms of a random op: one that also gives its key, and one that draws again from that key."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from dualopt.eager.op import Inferred, Op
from dualopt.eager.shapes import Spec
from dualopt.kernels.calls import Call, in_turn
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import INT64
from dualopt.kernels.launch import Array
from dualopt.kernels.pointwise import bind_pointwise, unchanged


def _bind(op: Op, device: Device, outs: Sequence[Array], *inputs: Array, **attrs: Any) -> Call:
    assert op.bind is not None
    return op.bind(device, tuple(outs) if op.several else outs[0], *inputs, **attrs)


@cache
def giving_key(op: Op) -> Op:
    """Return the op that does as a random one, and has the key as one more result."""

    def infer(*inputs: Spec, **attrs: Any) -> list[Inferred]:
        return [*op.specs(inputs, attrs), ((), INT64)]

    def bind(device: Device, outs: Sequence[Array], *inputs: Array, **attrs: Any) -> Call:
        keep = bind_pointwise(device, unchanged, outs[-1], attrs["key"])
        return in_turn(keep, _bind(op, device, outs[:-1], *inputs, **attrs))

    return Op(
        f"{op.name}_and_key",
        infer,
        bind=bind,
        random=True,
        trains=op.trains,
        several=True,
        saves=op.saves + 1,
        evaluated=op.evaluated or (lambda **attrs: (op, attrs)),
    )


@cache
def from_key(op: Op) -> Op:
    """Return the op that repeats a random one, given its key as one more input."""

    def bind(device: Device, outs: Sequence[Array], *inputs: Array, **attrs: Any) -> Call:
        return _bind(op, device, outs, *inputs[:-1], key=inputs[-1], **attrs)

    return Op(
        f"{op.name}_from_key",
        lambda *inputs, **attrs: op.specs(inputs[:-1], attrs),
        bind=bind,
        several=True,
    )
