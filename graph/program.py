"""The program: a flat list of recorded ops, with the feeds and tensors that they read."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from dualopt.eager.arguments import checked
from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Memory, Scalar, Tensor
from dualopt.graph.evaluation import evaluation
from dualopt.graph.instruction import Instruction, all_steps
from dualopt.graph.text import as_dot, as_text
from dualopt.graph.variable import Variable


@dataclass
class Backward:
    """What the reverse walks and the writes that were recorded so far have left behind."""

    gradients: dict[Tensor, Tensor] = field(default_factory=dict)
    reached: dict[Tensor, list[Tensor]] = field(default_factory=dict)
    """For each loss, the leaves that its walk gave gradients."""
    spans: list[range] = field(default_factory=list)
    """The times at which each walk's ops were recorded."""
    written: dict[Memory, int] = field(default_factory=dict)
    has_blocks: bool = False
    """Whether the program branches or loops, so that a run may lack some gradients."""


class Initialization(NamedTuple):
    """How a startup program gives a parameter its first values again."""

    parameter: weakref.ref[Tensor]
    initialize: Callable[[Tensor], None]


class Program:
    """A list of ops that `program_guard` records and an `Executor` runs. Print it to read it.

    >>> main = static.Program()
    >>> with static.program_guard(main):
    ...     y = (static.data("x", [None, 3]) * 2).sum(axis=1)
    >>> print(main)
    program(x: float32[None, 3]):
      %0: float32[None, 3] = multiply(x, 2.0)
      %1: float32[None] = sum(%0, axes=(1,), keepdim=False)
    """

    def __init__(self) -> None:
        self._instructions: list[Instruction] = []
        self._feeds: dict[str, Variable] = {}
        self._variables: set[Tensor] = set()
        self._backward = Backward()
        self._initializations: list[Initialization] = []
        self._left_out = 0  # ops that cloning dropped, whose numbers new variables must not take

    def __len__(self) -> int:
        return len(self._instructions)

    def __bool__(self) -> bool:
        return True

    @property
    def _version(self) -> tuple[int, int]:
        """A program only ever grows, so its lengths tell its states apart."""
        return len(self._instructions), len(self._feeds)

    def _captured(self) -> list[Tensor]:
        """Return the tensors with values of their own that the ops read."""
        inputs = (tensor for instruction in self._instructions for tensor in instruction.reads)
        return [t for t in dict.fromkeys(inputs) if not isinstance(t, Variable | Scalar)]

    @property
    def num_blocks(self) -> int:
        """1 for the program itself, and 1 more for each branch, loop condition and loop body."""
        return 1 + sum(len(step.blocks) for step in all_steps(self._instructions))

    def all_parameters(self) -> list[Parameter]:
        """Return the parameters that the program reads, in the order of their creation."""
        found = [tensor for tensor in self._captured() if isinstance(tensor, Parameter)]
        return sorted(found, key=lambda parameter: parameter._born)

    @checked
    def clone(self, for_test: bool = False) -> Program:
        """Return a program with the same ops, variables and parameters, that grows by itself.

        With `for_test`, the backward ops and the optimizers' updates are left out, dropout passes
        its input on, and batch normalization uses its running statistics and leaves them alone.
        """
        twin = Program()
        twin._feeds = dict(self._feeds)
        twin._variables = set(self._feeds.values())
        twin._initializations = list(self._initializations)
        if for_test:
            steps = evaluation(self._instructions, twin._variables, self._backward.spans)
            twin._backward.has_blocks = self._backward.has_blocks
            twin._backward.written = (
                dict(self._backward.written) if self._backward.has_blocks else {}
            )
        else:
            steps = self._instructions
            twin._backward = Backward(*map(copy, vars(self._backward).values()))
        for step in steps:
            twin._append(step)
        twin._left_out = self._left_out + len(self) - len(twin)
        return twin

    def _append(self, instruction: Instruction) -> None:
        self._instructions.append(instruction)
        self._variables.update(instruction.results)

    def to_dot(self) -> str:
        """Return the program as a graph in Graphviz's language, for `dot -Tsvg` to draw."""
        return as_dot(self)

    def __str__(self) -> str:
        return as_text(self)

    def __repr__(self) -> str:
        return f"<Program of {len(self)} ops, fed by {list(self._feeds)}>"
