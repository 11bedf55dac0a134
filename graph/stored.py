"""A program as plain data, and back. Reading trusts nothing: it records each op anew."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from dualopt.eager.op import OPS, Op
from dualopt.eager.parameter import Parameter
from dualopt.eager.shapes import COMPARISONS, FreeDim, Shape, Spec
from dualopt.eager.tensor import Scalar, Tensor
from dualopt.graph.control import branches, loops
from dualopt.graph.control.branches import COND
from dualopt.graph.control.forms import spec_of
from dualopt.graph.control.loops import WHILE_LOOP
from dualopt.graph.instruction import Block, Instruction, Line
from dualopt.graph.program import Program
from dualopt.graph.recorder import Recorder
from dualopt.graph.variable import Tape, Variable
from dualopt.kernels.dtypes import as_dtype

FORMAT, VERSION = "dualopt program", 1

_MOST_AXES, _MOST_POWER = 32, 8
_ON_SIZES = {"add", "sub", "mul", "truediv", "floordiv", "mod", *COMPARISONS}
_CONTROLS = {COND: branches.result_specs, WHILE_LOOP: loops.result_specs}


class Form(NamedTuple):
    """What a stored op may have: its numbers of inputs, and its attributes."""

    inputs: range
    attrs: frozenset[str]
    optional: frozenset[str]


def _encoded(item: Any, number: Mapping[Tensor, int]) -> Any:
    if isinstance(item, FreeDim):
        if item.op == "axis":
            return {"axis": (number[item.args[0]], item.args[1])}
        return {item.op: _encoded(item.args, number)}
    if isinstance(item, tuple):
        return tuple(_encoded(part, number) for part in item)
    if isinstance(item, np.dtype):
        return {"dtype": item.name}
    if isinstance(item, Tensor):
        return (item._dtype.name, item._data.item()) if isinstance(item, Scalar) else number[item]
    return item.item() if isinstance(item, np.generic) else item


def _form_of(variable: Variable) -> tuple[str, Shape]:
    return variable._dtype.name, spec_of(variable).shape


def _defined(steps: Sequence[Instruction]) -> Iterator[Variable]:
    """Yield variables as they are numbered: an op's arguments, its blocks' own, its results."""
    for step in steps:
        yield from step.arguments
        for block in step.blocks:
            yield from _defined(block.steps)
        yield from (x for x in step.results if not isinstance(x, Tape))  # only a gradient reads it


def _described(step: Instruction, number: Mapping[Tensor, int]) -> tuple[Any, ...]:
    attrs = {name: _encoded(value, number) for name, value in step.attrs.items()}
    if step.blocks:
        attrs["arguments"] = list(map(_form_of, step.arguments))
        attrs["blocks"] = [
            ([_described(inner, number) for inner in block.steps], _encoded(block.results, number))
            for block in step.blocks
        ]
    line = PurePath(step.line.file).name, step.line.number
    return step.op.name, _encoded(step.inputs, number), attrs, line


def as_data(
    steps: Sequence[Instruction], feeds: Sequence[Variable], fetches: Sequence[Tensor]
) -> dict[str, Any]:
    """Return a tree for a checkpoint. Values are numbered: feeds, then tensors, then results."""
    used = dict.fromkeys([*(tensor for step in steps for tensor in step.reads), *fetches])
    captured = [tensor for tensor in used if not isinstance(tensor, Variable | Scalar)]
    first = {id(tensor._data): tensor for tensor in reversed(captured)}  # twins share an array
    tensors = [tensor for tensor in captured if first[id(tensor._data)] is tensor]
    number = {tensor: at for at, tensor in enumerate([*feeds, *tensors, *_defined(steps)])}
    number.update({tensor: number[first[id(tensor._data)]] for tensor in captured})
    return {
        "format": FORMAT,
        "version": VERSION,
        "feeds": [(x.name, *_form_of(x)) for x in feeds],
        "tensors": [(getattr(tensor, "name", None), tensor) for tensor in tensors],
        "ops": [_described(step, number) for step in steps],
        "fetches": [number[fetch] for fetch in fetches],
    }


def _checked_shape(shape: Sequence[Any]) -> tuple[Any, ...]:
    def is_size(d: Any) -> bool:
        return d is None or isinstance(d, FreeDim) or (type(d) is int and 0 <= d < 2**63)

    if len(shape) > _MOST_AXES or not all(map(is_size, shape)):
        raise ValueError(f"expected a shape of at most {_MOST_AXES} axes, got {shape!r:.80}")
    return tuple(shape)


class _Reader:
    def __init__(self, forms: Mapping[str, Form]) -> None:
        self._forms = forms
        self.program = Program()
        self._recorder = Recorder(self.program, Program())
        self.values: list[Tensor] = []

    def value(self, number: Any) -> Tensor:
        if type(number) is not int or not 0 <= number < len(self.values):
            raise ValueError(f"{number!r:.80} is not the number of an earlier value")
        return self.values[number]

    def feed(self, name: Any, dtype: Any, shape: Any) -> None:
        if not isinstance(name, str) or not name or name in self.program._feeds:
            raise ValueError(f"feed names must be distinct strings, got {name!r:.80}")
        feed = self.program._feeds[name] = Variable(name, _checked_shape(shape), _dtype(dtype))
        self.program._variables.add(feed)
        self.values.append(feed)

    def tensor(self, name: Any, tensor: Any) -> None:
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name!r:.80} is not a tensor")
        self.values.append(tensor if name is None else Parameter(tensor, False, name=name))

    def _operand(self, given: Any) -> Tensor:
        match given:
            case (dtype, bool() | int() | float() as number):
                with np.errstate(all="ignore"):
                    return Scalar(_dtype(dtype).type(number))
        return self.value(given)

    def _attribute(self, given: Any) -> Any:
        if isinstance(given, tuple):
            return tuple(map(self._attribute, given))
        if given is None or isinstance(given, bool | int | float):
            return given
        match list(given.items()) if isinstance(given, dict) else None:
            case [("dtype", name)]:
                return _dtype(name)
            case [("axis", (number, int(axis)))] if 0 <= axis < self.value(number).ndim:
                return FreeDim("axis", self.value(number), axis)
            case [("pow", (base, int() | float() as power))] if abs(power) <= _MOST_POWER:
                return FreeDim("pow", self._attribute(base), power)
            case [(op, tuple(args))] if op == "sum" or len(args) == (
                1 if op == "neg" else 2 if op in _ON_SIZES else -1
            ):
                return FreeDim(op, *self._attribute(args))
        raise ValueError(f"unsupported attribute value {given!r:.80}")

    def step(self, name: Any, operands: Any, attributes: Any, line: Any) -> None:
        form, op = self._forms[name], OPS[name]
        if len(operands) not in form.inputs or set(attributes) - form.optional != form.attrs:
            raise ValueError(
                f"{name} has {len(operands)} inputs, and attributes {list(attributes)}"
            )
        inputs = [self._operand(operand) for operand in operands]
        if op in _CONTROLS:
            self._control(op, inputs, **attributes)
        else:
            self._plain(op, inputs, {key: self._attribute(x) for key, x in attributes.items()})
        steps = self.program._instructions
        steps[-1] = replace(steps[-1], line=Line(str(line[0]), int(line[1])))

    def _plain(self, op: Op, inputs: list[Tensor], attrs: dict[str, Any]) -> None:
        if op.writes is not None:
            self._recorder.write(op, inputs, attrs)
            return
        for result in self._recorder.run_all(op, inputs, attrs, None):
            _checked_shape(result._shape)
            _dtype(result._dtype.name)
            self.values.append(result)

    def _control(self, op: Op, inputs: list[Tensor], arguments: Any, blocks: Any) -> None:
        recorder, read = self._recorder, list[Block]()
        specs = [Spec(_checked_shape(shape), _dtype(dtype)) for dtype, shape in arguments]
        self.values += (given := recorder.arguments(specs))
        for steps, results in blocks:
            with recorder.block(given) as draft:
                for fields in steps:
                    self.step(*fields)
                draft.results = list(map(self.value, results))
            read.append(draft.block)
        self.values += recorder.control(op, inputs, read, _CONTROLS[op](inputs, read))


def _op_names(ops: Any) -> Iterator[str]:
    for name, _, attributes, _ in ops:
        yield str(name)
        for steps, _ in attributes["blocks"] if OPS.get(name) in _CONTROLS else ():
            yield from _op_names(steps)


def _dtype(name: Any) -> Any:
    if not isinstance(name, str) or not name.isalnum():
        raise ValueError(f"unknown dtype {name!r:.80}")
    return as_dtype(name)


def from_data(data: Any, forms: Mapping[str, Form]) -> tuple[Program, list[Tensor]]:
    """Return the program and the fetches that `as_data` described, or raise a ValueError."""
    if (
        not isinstance(data, dict)
        or not isinstance(kind := data.get("format"), str)
        or kind != FORMAT
    ):
        raise ValueError("it is a checkpoint, not a saved program. Open it with dualopt.load().")
    if type(version := data.get("version")) is not int or version != VERSION:
        raise ValueError(
            f"it has program format version {version!r:.80}, and this dualopt reads up to "
            f"{VERSION}. Upgrade dualopt."
        )
    reader, where = _Reader(forms), "its lists"
    try:
        unknown = sorted(set(_op_names(data["ops"])) - set(forms))
        for part, read in (
            ("feeds", reader.feed),
            ("tensors", reader.tensor),
            ("ops", reader.step),
        ):
            for at, fields in enumerate([] if unknown else data[part]):
                where = f"{part}[{at}]"
                read(*fields)
        where = "its fetches"
        fetches = [] if unknown else list(map(reader.value, data["fetches"]))
        if any(isinstance(x, Variable) and x not in reader.program._variables for x in fetches):
            raise ValueError("one lies inside a branch or a loop")
    except Exception as error:  # inference is written for our own attributes, not for any
        raise ValueError(f"it is damaged, in {where}: {error}") from None
    if unknown:
        raise ValueError(
            f"it has ops that this dualopt does not know, {unknown!r:.200}. Upgrade dualopt."
        )
    return reader.program, fetches
