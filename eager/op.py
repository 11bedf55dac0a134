"""What an op is: one record of how to infer, compute and differentiate it, used by both modes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeAlias

from dualopt.eager.lines import LineForm
from dualopt.eager.shapes import Shape, Spec
from dualopt.eager.tensor import Tensor
from dualopt.kernels.calls import Call
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOAT32, HALVES, DType
from dualopt.kernels.launch import Array
from dualopt.kernels.locks import cached_property
from dualopt.kernels.pointwise import Formula

Inferred: TypeAlias = tuple[Shape, DType]
Forward: TypeAlias = Callable[..., None]
Bind: TypeAlias = Callable[..., Call]
Gradient: TypeAlias = Callable[..., Tensor]


def _at_once(bind: Bind) -> Forward:
    @wraps(bind)
    def forward(*args: Any, **attrs: Any) -> None:
        bind(*args, **attrs)()

    return forward


@dataclass(frozen=True, eq=False)
class Op:
    """An operation on tensors. Each function also takes the op's attributes, as keywords.

    Attributes:
        infer: `(*specs) -> (shape, dtype)`. It raises for inputs that do not fit.
        forward: `(device, out, *arrays)` fills `out`, which is C-contiguous.
        gradient: `(k, grad, out, *inputs)` gives input `k`'s gradient, in tensor ops. Under
            `creating_graph()` those ops are differentiated in turn.
        view: `(device, shape, *arrays)` gives the result as a view of the first input, or None to
            have `forward` copy it. Layout changes bits, so both modes ask this first.
        several: Whether it has several results, for `apply_all`. Then `infer` and `view` give a
            sequence with an item for each, and `out` is a tuple.
        saves: How many of the last of those results only serve its gradient, and have none. So
            under `creating_graph()` the gradient must do without them, to be differentiated.
        gradients: The gradient of an op with several results. `(wanted, grads, outs, *inputs)`
            gives one for each input, or None where `wanted` is false. A result that nothing has
            used has None in `grads`.
        random: Whether `forward` takes a `key`, from the next draw number. It is an int, or in a
            plan a 0-d int64 array of the device, which each run fills anew.
        writes: `(*inputs)` gives the tensors that the op changes. Such an op has no result, and
            its `out` is None.
        trains: Whether the op is left out of a program that is cloned for evaluation.
        evaluated: `(**attrs)` gives the op and the attributes that such a program has in its place.
            That op has the same inputs and results, but may save fewer.
        bind: Takes what `forward` takes, and returns the call that does it, with all that is the
            same from run to run already worked out. It neither reads nor writes its arrays, and
            takes other memory from `device.scratch`. `forward` defaults to making that call.
        formula: What an elementwise op computes, on traced values. It has the bits of `forward`
            wherever `exact(result's dtype, *inputs' dtypes)`, and a program may then fuse it.
        lines: `(*specs)` gives the `LineForm` with the op's bits, or None if it has none for those.
            A program may then fuse it.
        in_place: Whether the first result may be the very memory of an input of its form.
        reads_values: False if the gradient reads no input's values, which may then change.
        constant: Whether having no gradient is right, even inside another op's gradient. For any
            other op without one, a second derivative that passes through it raises an error.
        partly: For an op that writes and whose inputs are gradients. `(present, **attrs)` gives its
            attributes for only the inputs that a run has, or None if it then does nothing.
    """

    name: str
    infer: Callable[..., Any] | None = None
    forward: Forward | None = None
    gradient: Gradient | None = None
    view: Callable[..., Array | None] | None = None
    random: bool = False
    writes: Callable[..., Iterable[Tensor]] | None = None
    trains: bool = False
    reads_values: bool = True
    constant: bool = False
    in_place: bool = False
    bind: Bind | None = None
    formula: Formula | None = None
    exact: Callable[..., bool] = field(default=lambda *dtypes: True)
    lines: Callable[..., LineForm | None] | None = None
    several: bool = False
    saves: int = 0
    gradients: Callable[..., Sequence[Tensor | None]] | None = None
    evaluated: Callable[..., tuple[Op, dict[str, Any]]] | None = None
    partly: Callable[..., dict[str, Any] | None] | None = None

    def __post_init__(self) -> None:
        if self.forward is None and self.bind is not None:
            object.__setattr__(self, "forward", _at_once(self.bind))
        OPS[self.name] = self

    def specs(self, inputs: Iterable[Any], attrs: Mapping[str, Any]) -> Sequence[Inferred]:
        """Return the shape and dtype of each result, for arrays or specs."""
        assert self.infer is not None
        try:
            found = self.infer(*inputs, **attrs)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None
        return list(found) if self.several else [found]

    def views(
        self, device: Device, shapes: list[Shape], arrays: Sequence[Array], attrs: Mapping[str, Any]
    ) -> list[Array] | None:
        """Return the results as views of the first input, if they can be."""
        if self.view is None:
            return None
        found = self.view(device, shapes if self.several else shapes[0], *arrays, **attrs)
        return None if found is None else list(found) if self.several else [found]

    @cached_property
    def computes(self) -> bool:
        """Whether it does arithmetic on floats, whose precision `auto_cast` may choose."""
        has_gradient = self.gradient is not None or self.gradients is not None
        exempt = self.name in _COPIES or self.name.endswith("_grad")  # a gradient is never cast
        return has_gradient and self.view is None and not exempt


OPS: dict[str, Op] = {}
"""Every op, by its name."""

_COPIES = ("cast", "transfer", "concat", "take", "untake", "unslice")


def like_input(x: Spec, *others: Spec, **attrs: Any) -> Inferred:
    """Infer a result with the first input's shape and dtype."""
    return x.shape, x.dtype


def as_given(*inputs: Spec, shape: Shape, dtype: DType, **attrs: Any) -> Inferred:
    """Infer a result whose shape and dtype are attributes."""
    return shape, dtype


def in_shape_to(x: Spec, *others: Spec, to: Shape, **attrs: Any) -> Inferred:
    """Infer a result with the first input's dtype, whose shape is the attribute `to`."""
    return to, x.dtype


def each(*gradients: Gradient | None) -> Gradient:
    """Join one gradient function for each input. None marks an input that is never a float."""

    def gradient(k: int, *args: Tensor, **attrs: Any) -> Tensor:
        chosen = gradients[k]
        assert chosen is not None
        return chosen(*args, **attrs)

    return gradient


def widened(forward: Forward) -> Forward:
    """Make a forward function compute half precision in float32, and round once."""

    def run(device: Device, out: Array, *inputs: Array, **attrs: Any) -> None:
        if out.dtype not in HALVES and inputs[0].dtype not in HALVES:
            forward(device, out, *inputs, **attrs)
            return
        wide = device.empty(out.shape, FLOAT32) if out.dtype in HALVES else out
        forward(
            device, wide, *(x.astype(FLOAT32) if x.dtype in HALVES else x for x in inputs), **attrs
        )
        if wide is not out:
            out[...] = wide

    return run
