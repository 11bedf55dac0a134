"""The pass that drops what neither a fetch nor a write needs."""

from dataclasses import replace

from dualopt.graph.passes.routine import Routine


def prune(routine: Routine) -> Routine:
    """Keep the writes, and what they and the fetches need."""
    needed = set(routine.fetches)
    kept = []
    for step in reversed(routine.steps):
        if step.acts or not needed.isdisjoint(step.results):
            kept.append(step)
            needed.update(step.needs)
    return replace(routine, steps=kept[::-1])
