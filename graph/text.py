"""A program for people: as text, and as a picture in Graphviz's language."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Scalar, Tensor
from dualopt.graph.variable import Variable

if TYPE_CHECKING:
    from dualopt.graph.instruction import Instruction
    from dualopt.graph.program import Program


def type_text(tensor: Tensor) -> str:
    """Return a tensor's dtype and shape as programs print them."""
    return f"{tensor.dtype.name}{tensor.shape}"


def _quoted(name: str) -> str:
    """Return a user's name as it is if it is plain, and else in quotes."""
    return name if name.replace(".", "_").isidentifier() else repr(name)


def _names(program: Program) -> dict[Tensor, str]:
    """Return what the feeds, and the tensors with values of their own, are called."""
    return {
        **{feed: _quoted(name) for name, feed in program._feeds.items()},
        **{
            tensor: _quoted(tensor.name) if isinstance(tensor, Parameter) else f"${k}"
            for k, tensor in enumerate(program._captured())
        },
    }


def _call(step: Instruction, names: dict[Tensor, str]) -> str:
    args = [names.get(t) or (t.name if isinstance(t, Variable) else repr(t)) for t in step.inputs]
    args.extend(f"{key}={value}" for key, value in step.attrs.items())
    return f"{step.op.name}({', '.join(args)})"


def _results(step: Instruction) -> list[str]:
    return [f"{result.name}: {type_text(result)}" for result in step.results]


def as_text(program: Program) -> str:
    """Return the program's feeds and tensors, and a line for each op."""
    names = _names(program)
    feeds = ", ".join(f"{names[feed]}: {type_text(feed)}" for feed in program._feeds.values())
    lines = [f"program({feeds}):"]
    for tensor in program._captured():
        kind = "parameter" if isinstance(tensor, Parameter) else "tensor"
        lines.append(f"  {kind} {names[tensor]}: {type_text(tensor)}")
    living = (entry.parameter() for entry in program._initializations)
    begun = (getattr(tensor, "name", "buffer") for tensor in living if tensor is not None)
    lines.extend(f"  initialize({_quoted(name)})" for name in begun)
    for step in program._instructions:
        target = f"{', '.join(_results(step))} = " if step.results else ""
        lines.append(f"  {target}{_call(step, names)}")
    return "\n".join(lines)


def _node(number: int, shape: str, *lines: str) -> str:
    clipped = (line if len(line) <= 80 else f"{line[:77]}..." for line in lines)
    escaped = (x.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for x in clipped)
    label = "\\n".join(escaped)
    return f'  n{number} [shape={shape}, label="{label}"];'


def as_dot(program: Program) -> str:
    """Return a graph with a node for each feed, tensor and op. A dashed edge is a write."""
    names = _names(program)
    number = {tensor: at for at, tensor in enumerate(names)}
    lines = [
        _node(number[t], "ellipse" if isinstance(t, Variable) else "cylinder", name, type_text(t))
        for t, name in names.items()
    ]
    for at, step in enumerate(program._instructions, len(names)):
        lines.append(_node(at, "box", _call(step, names), *_results(step)))
        read = (t for t in dict.fromkeys(step.inputs) if not isinstance(t, Scalar))
        lines.extend(f"  n{number[tensor]} -> n{at};" for tensor in read)
        lines.extend(
            f"  n{at} -> n{number[t]} [style=dashed];" for t in step.targets if t in number
        )
        number.update(dict.fromkeys(step.results, at))
    return "\n".join(["digraph program {", *lines, "}"])
