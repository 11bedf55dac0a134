"""The executor: it checks a run's feeds and fetches, and keeps the plans that it has made."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from dualopt.eager.dispatch import EAGER, in_mode
from dualopt.eager.ops.transfer import convert
from dualopt.eager.tensor import Revision, Tensor
from dualopt.graph.feeds import checked_feeds
from dualopt.graph.plan import Plan
from dualopt.graph.program import Program
from dualopt.graph.recording import default_main_program
from dualopt.graph.variable import Variable, source_of
from dualopt.kernels.launch import Array
from dualopt.kernels.places import PlaceLike, device_at

_PLANS_PER_PROGRAM = 8


def _fetched(program: Program, item: Any) -> Tensor:
    if isinstance(item, str):
        named = [*program._feeds.values(), *program.all_parameters(), *program._variables]
        for tensor in named:
            if tensor.name == item:
                return tensor
        raise ValueError(f"the program has no variable or parameter named {item!r}")
    if not isinstance(item, Tensor):
        raise TypeError(f"fetch_list takes variables, parameters and names, got {item!r}")
    if isinstance(item, Variable) and item._source not in program._variables:
        raise ValueError(f"{item!r} cannot be fetched: it belongs to another program")
    return source_of(item)


class Executor:
    """Runs programs on one place, the current device by default.

    The first run with given feed shapes and fetches makes a plan; later ones replay it into the
    same buffers. The latest 8 plans of each program are kept.

    >>> main = static.Program()
    >>> with static.program_guard(main):
    ...     total = static.data("x", [None]).sum()
    >>> static.Executor().run(main, feed={"x": [1.0, 2.0]}, fetch_list=[total])
    [array(3., dtype=float32)]
    """

    def __init__(self, place: PlaceLike | None = None) -> None:
        self._device = device_at(place)
        self._plans: weakref.WeakKeyDictionary[Program, OrderedDict[Hashable, Plan]]
        self._plans = weakref.WeakKeyDictionary()
        self._revision = Revision.number
        self._planning = threading.Lock()
        self.place = self._device.place

    def run(
        self,
        program: Program | None = None,
        feed: Mapping[str, Any] | None = None,
        fetch_list: Sequence[Tensor | str] | Tensor | str | None = None,
        *,
        return_numpy: bool = True,
        use_program_cache: bool = False,
    ) -> list[Any]:
        """Run a program once, and return a copy of each fetch, which belongs to the caller.

        Args:
            program: By default, `default_main_program()`.
            feed: An array for each `data` that the fetches and updates need. Lists, float64 for
                float32 and int32 for int64 are converted; anything else must match.
            fetch_list: Variables, parameters or their names. Values are read after the updates.
            return_numpy: Whether to return NumPy arrays rather than tensors.
            use_program_cache: Paddle's switch. Plans are kept with either value.
        """
        program = default_main_program() if program is None else program
        if not isinstance(program, Program):
            raise TypeError(f"run takes a Program, got {type(program).__name__}")
        feeds = checked_feeds({} if feed is None else feed, program._feeds, self._device)
        items = [fetch_list] if isinstance(fetch_list, Tensor | str) else fetch_list or []
        fetches = [_fetched(program, item) for item in items]
        if program._initializations:
            self._initialize(program)
        with self._device.active():
            plan = self._plan(program, feeds, fetches)
            return plan.run(feeds, self._device.download if return_numpy else self._as_tensor)

    def close(self) -> None:
        """Free the plans and their buffers. A later run plans again."""
        self._plans.clear()

    def _as_tensor(self, array: Array) -> Tensor:
        return Tensor(self._device.copy(array), self._device)

    def _initialize(self, startup: Program) -> None:
        with in_mode(EAGER):
            for entry in startup._initializations:
                if (parameter := entry.parameter()) is not None:
                    convert(parameter, self._device, None)
                    entry.initialize(parameter)

    def _plan(self, program: Program, feeds: Mapping[str, Array], fetches: list[Tensor]) -> Plan:
        shapes = [(name, array.shape) for name, array in feeds.items()]
        key = (program._version, *shapes, *map(id, fetches))
        with self._planning:
            if self._revision != Revision.number:
                self._revision = Revision.number
                self._plans.clear()
            plans = self._plans.get(program)
            if plans is None:
                plans = self._plans[program] = OrderedDict()
            if key not in plans:
                plans[key] = Plan(program, self._device, feeds, fetches)
                if len(plans) > _PLANS_PER_PROGRAM:
                    plans.popitem(last=False)
            plans.move_to_end(key)
            return plans[key]
