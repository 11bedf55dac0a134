"""The table of where a run's time goes, with the memory that its plan takes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple

from dualopt.graph.instruction import Instruction
from dualopt.graph.plan import Plan, Timing
from dualopt.graph.segments import calls_of
from dualopt.graph.text import type_text
from dualopt.kernels.calls import Joinable, parts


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
        paths: For each op that has a choice, what did its work, such as "cuDNN" or "tiles".
        replay: What the plan's last ordinary run called, such as "1 CUDA graph". A plan is joined
            once it has run steadily, which for a training step is at its third run.
    """

    entries: tuple[Entry, ...]
    planned_bytes: int
    unshared_bytes: int
    paths: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    replay: str = ""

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
        paths = (f"{op} ran by {' and '.join(ways)}" for op, ways in self.paths.items())
        lines = [*(cells.format(*row).rstrip() for row in rows), *paths]
        return "\n".join([*lines, f"an ordinary run makes {self.replay}", summary])


def _heading(step: Instruction) -> tuple[str, str, str]:
    links = step.attrs["chain"].links if "chain" in step.attrs else [step]
    result = ", ".join(map(type_text, step.results))
    line = f"{PurePath(step.line.file).name}:{step.line.number}"
    return "+".join(link.op.name for link in links), result, line


def _paths(plans: Iterable[Plan]) -> dict[str, tuple[str, ...]]:
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for call, step in (piece for plan in plans for piece in plan.pieces):
        assert step is not None
        for part in parts(call):
            if isinstance(part, Joinable) and part.path is not None:
                found[step.op.name][part.path] = None
    return {op: tuple(ways) for op, ways in found.items()}


def _counted(count: int, thing: str) -> str:
    return f"{count} {thing}{'' if count == 1 else 's'}"


def _replay(plans: Sequence[Plan]) -> str:
    made = [piece for plan in plans for piece in calls_of(plan.segments)]
    apart = [step.op.name for _, step in made if step is not None]
    kind = "native call" if all(plan.routine.device.is_host for plan in plans) else "CUDA graph"
    if not (joined := len(made) - len(apart)):
        return _counted(len(apart), "separate call")
    others = f" and {_counted(len(apart), 'separate call')} ({', '.join(dict.fromkeys(apart))})"
    return _counted(joined, kind) + (others if apart else "")


def tabulate(timings: Sequence[Timing]) -> Profile:
    """Return the profile of a run. One that branches or loops runs several plans."""
    times = defaultdict(list)
    for plan, seconds in timings:
        for step, taken in zip(plan.steps, seconds, strict=True):
            times[_heading(step)].append(taken)
    entries = [Entry(*heading, len(taken), sum(taken)) for heading, taken in times.items()]
    entries.sort(key=lambda entry: -entry.seconds)
    ran = [timing.plan for timing in timings]
    plans = dict.fromkeys(ran)
    planned = sum(plan.layout.size for plan in plans)
    unshared = sum(t.size * t._dtype.itemsize for plan in plans for t in plan.layout.offsets)
    return Profile(tuple(entries), planned, unshared, _paths(plans), _replay(ran))
