"""The instruction: one recorded op, with the blocks that it holds if it branches or loops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dualopt.eager.op import Op
from dualopt.eager.shapes import size_sources
from dualopt.eager.tensor import Tensor
from dualopt.graph.variable import Variable, source_of
from dualopt.kernels.caller import users_frame
from dualopt.kernels.dtypes import DType


class Line(NamedTuple):
    """A place in the user's source."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def users_line() -> Line:
    """Return the line of the user's code that is running."""
    frame, _ = users_frame()
    return Line(frame.f_code.co_filename, frame.f_lineno)


@dataclass(frozen=True, eq=False)
class Block:
    """A branch, or a loop's condition or body. Its ops may read any variable from before it."""

    arguments: tuple[Variable, ...]
    steps: tuple[Instruction, ...]
    results: tuple[Tensor, ...]

    @property
    def variables(self) -> list[Variable]:
        """Its own variables, without those of blocks within it."""
        return [*self.arguments, *(result for step in self.steps for result in step.results)]

    def yielding(self, more: Iterable[Tensor]) -> Block:
        """Return the block with more results."""
        return replace(self, results=(*self.results, *map(source_of, more)))

    @property
    def needs(self) -> list[Tensor]:
        """What it reads from outside, if only for its sizes."""
        own = set(self.variables)
        read = (*(tensor for step in self.steps for tensor in step.needs), *self.results)
        return [tensor for tensor in dict.fromkeys(read) if tensor not in own]


@dataclass(frozen=True, eq=False, slots=True)
class Instruction:
    """One recorded op. One that only writes has no results."""

    op: Op
    inputs: tuple[Tensor, ...]
    attrs: dict[str, Any]
    results: tuple[Variable, ...]
    line: Line
    time: int
    dtypes: tuple[DType, ...]
    """The inputs' dtypes when recorded: `Layer.to` can change a parameter's later."""
    blocks: tuple[Block, ...] = ()
    causes: tuple[Tensor, ...] = ()
    """The gradients that it passes on, or clips. If a run has none of them, it is skipped."""

    @property
    def arguments(self) -> tuple[Variable, ...]:
        """A loop's variables, which its blocks share. Any other op has none."""
        return self.blocks[0].arguments if self.blocks else ()

    @property
    def reads(self) -> list[Tensor]:
        """The inputs, and what the blocks read from outside."""
        return [*self.inputs, *(tensor for block in self.blocks for tensor in block.needs)]

    @property
    def needs(self) -> list[Tensor]:
        """What it reads, its causes, and the variables whose sizes the attributes use."""
        return [*self.reads, *self.causes, *size_sources(tuple(self.attrs.values()))]

    @property
    def targets(self) -> Iterable[Tensor]:
        """The tensors that it changes in place."""
        if self.op.writes is not None:
            return self.op.writes(*self.inputs, **self.attrs)
        return [t for block in self.blocks for step in block.steps for t in step.targets]

    @property
    def acts(self) -> bool:
        """Whether it matters even if no result is needed: it writes, or it may or may not draw."""
        if not self.blocks:
            return not self.results or (self.op.random and bool(self.causes))
        return any(step.acts or step.op.random for block in self.blocks for step in block.steps)

    def blame(self, error: Exception) -> None:
        """Add to an error's message this op, and the user's line that recorded it."""
        where = f"in {self.op.name}, recorded at {self.line}"
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]} ({where})",)
        else:
            error.add_note(where)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Take the blame for the body's errors."""
        try:
            yield
        except Exception as error:
            self.blame(error)
            raise


def all_steps(steps: Iterable[Instruction]) -> Iterator[Instruction]:
    """Yield steps, each after those of its blocks."""
    for step in steps:
        for block in step.blocks:
            yield from all_steps(block.steps)
        yield step
