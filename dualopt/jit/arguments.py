"""A call's arguments: its tensors, and the signature that says which program can serve it."""

import copy
from collections.abc import Hashable, Iterator, Mapping, Sequence
from operator import countOf
from typing import Any, NamedTuple

import numpy as np

from dualopt.eager import autocast
from dualopt.eager.ops.creation import constant, float_dtype
from dualopt.eager.parameter import Parameter
from dualopt.eager.shapes import Shape
from dualopt.eager.sparse import rows_of
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import is_grad_enabled
from dualopt.graph.nests import Outline, flatten
from dualopt.graph.spec import InputSpec
from dualopt.kernels.dtypes import TENSOR_DTYPES, DType
from dualopt.kernels.places import device_at


class Input(NamedTuple):
    """What a program assumes of a tensor argument. A size of None is free."""

    position: int
    """Among the distinct tensors of the call."""
    shape: Shape
    dtype: DType
    stop_gradient: bool
    is_leaf: bool
    name: str | None


class Arguments(NamedTuple):
    """A call's arguments, as the leaves of the nest `(args, kwargs)`."""

    outline: Outline
    leaves: list[Any]
    """An `Input` in the place of each tensor that is fed."""
    tensors: list[Tensor]
    signature: Hashable


def check_input_spec(input_spec: Any) -> None:
    """Raise unless an `input_spec` is a list or None."""
    if not isinstance(input_spec, list | tuple | None):
        raise TypeError(f"input_spec must be a list with an item per argument, got {input_spec!r}")


def as_specs(given: Any) -> Any:
    """Return an `input_spec` with a description in the place of each example tensor."""
    if isinstance(given, Tensor):
        return InputSpec.from_tensor(given)
    if isinstance(given, Mapping):
        return {key: as_specs(item) for key, item in given.items()}
    if isinstance(given, list | tuple):
        return [as_specs(item) for item in given]
    if isinstance(given, InputSpec | None):
        return copy.copy(given)  # `batch` changes one in place
    raise TypeError(
        f"input_spec holds InputSpecs, tensors, None, and lists and dicts of them, got {given!r}"
    )


def _spec_of_each(outline: Outline, spec: Any, depth: int = 0) -> Iterator[InputSpec | None]:
    """Yield each leaf's description, or None where the nest of descriptions has none."""
    if outline is None:
        if not isinstance(spec, InputSpec | None):
            raise TypeError(f"input_spec has the container {spec!r} for a plain argument")
        yield spec
        return
    kind, keys, parts = outline
    if spec is not None and not isinstance(spec, list if keys is None else dict):
        raise TypeError(f"input_spec has {spec!r} where the call has a {kind.__name__}")
    described = dict(enumerate(spec)) if isinstance(spec, list) else spec or {}
    names = keys or range(len(parts))
    absent = [key for key, item in described.items() if key not in names and item is not None]
    if absent and depth > 1:  # above that, an argument may be given by name or left to its default
        raise ValueError(
            f"input_spec describes {absent} in a {kind.__name__}, "
            f"but the argument has {list(names)}"
        )
    for key, part in zip(names, parts, strict=True):
        yield from _spec_of_each(part, described.get(key), depth + 1)


def _declared(tensor: Any, spec: InputSpec) -> Shape:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"input_spec has {spec!r}, but the call has {tensor!r} in its place")
    shape = tensor._shape
    if len(shape) != len(spec.shape) or any(
        wanted not in (-1, size) for size, wanted in zip(shape, spec.shape, strict=True)
    ):
        raise ValueError(f"an argument has shape {shape}, but its input_spec is {spec!r}")
    if tensor._dtype != spec.dtype:
        raise TypeError(f"an argument has dtype {tensor.dtype}, but its input_spec is {spec!r}")
    return tuple([None if size == -1 else size for size in spec.shape])


def _constant(value: Any) -> Any:
    """Return what tells an argument from others, as 0.0 from -0.0, and 1 from True."""
    if isinstance(value, Tensor):
        return id(value)  # its trace keeps it alive
    if isinstance(value, float | np.floating):
        return type(value), float(value).hex()
    if isinstance(value, slice):
        return slice, value.start, value.stop, value.step
    if not isinstance(value, Hashable):
        raise TypeError(
            "a to_static function takes tensors, arrays, hashable values, and tuples, lists, dicts "
            f"and dataclasses of them, got {type(value).__name__}"
        )
    return type(value), value


def _context() -> tuple[Hashable, ...]:
    return device_at(None), is_grad_enabled(), autocast.policy.get(), float_dtype(None)


def plain_signature(args: Sequence[Any]) -> Hashable | None:
    """Return the signature of the usual call, of arrays or distinct tensors alone, or else None."""
    parts: list[Hashable] = [context := _context()]
    for x in args:
        if type(x) is np.ndarray and x.dtype in TENSOR_DTYPES:
            parts += (x.shape, x.dtype, True, True, context[0])
        elif type(x) is Tensor and countOf(map(id, args), id(x)) == 1:
            parts += (x._shape, x._dtype, x.stop_gradient, x._origin is None, x._device)
        else:
            return None
    return tuple(parts)


def as_tensors(args: Sequence[Any]) -> list[Tensor]:
    """Return the tensors of a call that has a plain signature."""
    return [x if type(x) is Tensor else constant(x) for x in args]


def read_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], specs: list[Any] | None
) -> Arguments:
    """Take a call apart. Arrays become tensors. A parameter is used in place, as a global is."""
    leaves: list[Any] = []
    outline = flatten((args, kwargs), leaves)
    described = list(_spec_of_each(outline, specs)) if specs else [None] * len(leaves)
    inputs: dict[Tensor, Input] = {}
    parts: list[Hashable] = [outline, _context()]
    for at, spec in enumerate(described):
        leaf = constant(leaves[at]) if isinstance(leaves[at], np.ndarray) else leaves[at]
        shape = None if spec is None else _declared(leaf, spec)
        if isinstance(leaf, Parameter) or not isinstance(leaf, Tensor):
            parts.append(_constant(leaf))
            continue
        if rows_of(leaf) is not None:
            raise TypeError(
                "a sparse gradient cannot be an argument of a to_static function. Read the "
                "parameter's .grad inside it, or pass the gradient's clone(), which is dense."
            )
        form = (shape or leaf._shape, leaf._dtype, leaf.stop_gradient, leaf._origin is None)
        name = None if spec is None else spec.name
        leaves[at] = inputs.setdefault(leaf, Input(len(inputs), *form, name))
        parts += (leaves[at], leaf._device)
    return Arguments(outline, leaves, list(inputs), tuple(parts))
