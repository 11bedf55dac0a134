"""The table of where a run's time goes, with the memory that its plan takes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from dualopt.graph.plan import Plan
from dualopt.graph.program import Instruction
from dualopt.graph.text import type_text


class Entry(NamedTuple):
    """The calls of one op, with one type of result, that one line of source recorded."""

    op: str
    result: str
    line: str
    calls: int
    seconds: float


@dataclass(frozen=True, repr=False)
class Profile:
    """What `Executor.profile` measured. Print it for a table.

    Attributes:
        entries: Slowest first, each with `op`, `result`, `line`, `calls` and `seconds`.
        planned_bytes: The size of the buffer in which the feeds and all results lie.
        unshared_bytes: What they would take if each had a buffer of its own.
    """

    entries: tuple[Entry, ...]
    planned_bytes: int
    unshared_bytes: int

    def __repr__(self) -> str:
        total = sum(entry.seconds for entry in self.entries)
        rows = [("ms", "share", "calls", "op", "result", "line")]
        rows += [
            (f"{1e3 * seconds:.3f}", f"{seconds / (total or 1):.1%}", str(calls), op, result, line)
            for op, result, line, calls, seconds in self.entries
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        cells = "  ".join(f"{{:{side}{n}}}" for side, n in zip(">>><<<", widths, strict=True))
        summary = (
            f"{1e3 * total:.3f} ms in {sum(entry.calls for entry in self.entries)} calls; "
            f"{self.planned_bytes:,} bytes planned, {self.unshared_bytes:,} without reuse"
        )
        return "\n".join([*(cells.format(*row).rstrip() for row in rows), summary])


def _heading(step: Instruction) -> tuple[str, str, str]:
    links = step.attrs["chain"].links if "chain" in step.attrs else [step]
    result = ", ".join(map(type_text, step.results))
    line = f"{PurePath(step.line.file).name}:{step.line.number}"
    return "+".join(link.op.name for link in links), result, line


def tabulate(plan: Plan, seconds: Sequence[float]) -> Profile:
    """Return the profile of a run in which the plan's steps took these times."""
    times = defaultdict(list)
    for step, taken in zip(plan.steps, seconds, strict=True):
        times[_heading(step)].append(taken)
    entries = [Entry(*heading, len(taken), sum(taken)) for heading, taken in times.items()]
    entries.sort(key=lambda entry: -entry.seconds)
    unshared = sum(tensor.size * tensor._dtype.itemsize for tensor in plan.layout.offsets)
    return Profile(tuple(entries), plan.layout.size, unshared)
