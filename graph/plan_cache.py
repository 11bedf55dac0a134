"""The one cache of plans, for the executor and for captured functions alike."""

import weakref
from collections.abc import Hashable
from typing import Generic, Protocol, TypeVar

from dualopt.eager.tensor import Revision
from dualopt.graph.program import Program
from dualopt.graph.recent import Recent


class _Checkable(Protocol):
    def is_current(self) -> bool: ...


_Plan = TypeVar("_Plan", bound=_Checkable)


class PlanCache(Generic[_Plan]):
    """The latest plans of each living program. One thread at a time may use it.

    A plan leaves when it is the oldest, when its program dies, or when one of its own tensors has
    been converted. Nothing else refers to it, so what it owns is freed with it.
    """

    def __init__(self) -> None:
        self._plans: weakref.WeakKeyDictionary[Program, Recent[_Plan]] = weakref.WeakKeyDictionary()
        self._checked_at = Revision.number

    def find(self, program: Program, key: Hashable) -> _Plan | None:
        """Return the plan that was kept under a key, if it can still run."""
        if (revision := Revision.number) != self._checked_at:
            for kept in list(self._plans.values()):
                for outdated in [at for at, plan in kept.items() if not plan.is_current()]:
                    del kept[outdated]
            self._checked_at = revision
        plans = self._plans.get(program)
        return None if plans is None else plans.find(key)

    def keep(self, program: Program, key: Hashable, plan: _Plan) -> _Plan:
        """Add a plan, and return it."""
        return self._plans.setdefault(program, Recent()).keep(key, plan)

    def clear(self) -> None:
        """Drop every plan."""
        self._plans.clear()
