"""A program for people: as text, and as a picture in Graphviz's language."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import count
from typing import TYPE_CHECKING

from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Scalar, Tensor
from dualopt.graph.variable import Tape, Variable

if TYPE_CHECKING:
    from dualopt.graph.instruction import Instruction
    from dualopt.graph.program import Program


def type_text(tensor: Tensor) -> str:
    """Return a tensor's dtype and shape as programs print them."""
    return "tape" if isinstance(tensor, Tape) else f"{tensor.dtype.name}{tensor.shape}"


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


def _listed(tensors: Iterable[Tensor], names: dict[Tensor, str]) -> list[str]:
    return [names.get(t) or (t.name if isinstance(t, Variable) else repr(t)) for t in tensors]


def _call(step: Instruction, names: dict[Tensor, str]) -> str:
    attrs = (f"{key}={value}" for key, value in step.attrs.items())
    return f"{step.op.name}({', '.join([*_listed(step.inputs, names), *attrs])})"


def _typed(variables: Iterable[Variable]) -> list[str]:
    return [f"{variable.name}: {type_text(variable)}" for variable in variables]


def _headings(step: Instruction, names: dict[Tensor, str]) -> list[str]:
    """Return what each of an op's blocks is called."""
    if arguments := ", ".join(_typed(step.arguments)):
        return [f"{role}({arguments})" for role in ("condition", "body")[-len(step.blocks) :]]
    if isinstance(step.inputs[0], Tape):
        return [f"after branch {at}" for at in range(len(step.blocks))]
    first, *others = _listed(step.inputs, names)
    return [f"if {first}", *(f"elif {name}" for name in others), "else"]


def _lines(steps: Iterable[Instruction], names: dict[Tensor, str], indent: str) -> Iterator[str]:
    for step in steps:
        target = f"{', '.join(_typed(step.results))} = " if step.results else ""
        yield f"{indent}{target}{_call(step, names)}"
        for at, block in enumerate(step.blocks):
            yield f"{indent}  {_headings(step, names)[at]}:"
            yield from _lines(block.steps, names, f"{indent}    ")
            yield f"{indent}    yield {', '.join(_listed(block.results, names))}".rstrip()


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
    return "\n".join([*lines, *_lines(program._instructions, names, "  ")])


def _label(*lines: str) -> str:
    clipped = (line if len(line) <= 80 else f"{line[:77]}..." for line in lines)
    escaped = (x.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for x in clipped)
    return 'label="' + "\\n".join(escaped) + '"'


class _Drawing:
    """Graphviz statements. Edges come last, since one would pull its nodes into its cluster."""

    def __init__(self, names: dict[Tensor, str]) -> None:
        self._names, self._count = names, count()
        self._nodes: dict[Tensor, str] = {}
        self.lines, self.edges = list[str](), list[str]()
        for tensor, name in names.items():
            shape = "ellipse" if isinstance(tensor, Variable) else "cylinder"
            self._add(shape, [tensor], name, type_text(tensor))

    def _add(self, shape: str, gives: Iterable[Tensor], *text: str) -> str:
        node = f"n{next(self._count)}"
        self.lines.append(f"  {node} [shape={shape}, {_label(*text)}];")
        self._nodes.update(dict.fromkeys(gives, node))
        return node

    def _join(self, tensors: Iterable[Tensor], node: str) -> None:
        read = (t for t in dict.fromkeys(tensors) if not isinstance(t, Scalar))
        self.edges += (f"  {self._nodes[tensor]} -> {node};" for tensor in read)

    def draw(self, steps: Iterable[Instruction]) -> None:
        """Add a node for each op, and a cluster for each block."""
        for step in steps:
            for argument in step.arguments:
                self._add("ellipse", [argument], argument.name, type_text(argument))
            for at, block in enumerate(step.blocks):
                heading = _label(_headings(step, self._names)[at].partition("(%")[0])
                self.lines.append(f"  subgraph cluster{next(self._count)} {{ {heading};")
                self.draw(block.steps)
                self.lines.append("  }")
            text = _call(step, self._names), *_typed(step.results)
            node = self._add("hexagon" if step.blocks else "box", step.results, *text)
            self._join([*step.inputs, *(t for block in step.blocks for t in block.results)], node)
            changed = [] if step.blocks else [t for t in step.targets if t in self._nodes]
            self.edges += (f"  {node} -> {self._nodes[t]} [style=dashed];" for t in changed)
            for argument in step.arguments:
                self.edges.append(f"  {node} -> {self._nodes[argument]} [style=dotted];")


def as_dot(program: Program) -> str:
    """Return a graph with a node for each feed, tensor and op.

    A dashed edge is a write, and a dotted one leads from a loop to its variables.
    """
    drawing = _Drawing(_names(program))
    drawing.draw(program._instructions)
    return "\n".join(["digraph program {", *drawing.lines, *drawing.edges, "}"])
