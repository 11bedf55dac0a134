"""The executor: it checks a run's feeds and fetches, and keeps the plans that it has made."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import EAGER, in_mode
from dualopt.eager.ops.transfer import convert
from dualopt.eager.tensor import Tensor
from dualopt.graph.control.flow import Flow
from dualopt.graph.feeds import checked_feeds
from dualopt.graph.plan import Plan, Timing
from dualopt.graph.plan_cache import PlanCache
from dualopt.graph.profile import Profile, tabulate
from dualopt.graph.program import Program
from dualopt.graph.recording import default_main_program
from dualopt.graph.variable import Variable, foreign, source_of
from dualopt.graph.workspace import Workspace
from dualopt.kernels.launch import Array
from dualopt.kernels.places import PlaceLike, device_at

Feed: TypeAlias = Mapping[str, Any] | list[dict[str, Any]] | None
Fetches: TypeAlias = Sequence[Tensor | str] | Tensor | str | None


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
        raise ValueError(f"cannot fetch a variable: {foreign(item)}")
    return source_of(item)


class Executor:
    """Runs programs on one place, the current device by default.

    The first run with given feed shapes and fetches optimizes the program and makes a plan; later
    ones replay it. The latest 32 plans of each program are kept. All of them work in one buffer, so
    runs take turns: give each thread its own executor to have them overlap.

    >>> main = static.Program()
    >>> with static.program_guard(main):
    ...     total = static.data("x", [None]).sum()
    >>> static.Executor().run(main, feed={"x": [1.0, 2.0]}, fetch_list=[total])
    [array(3., dtype=float32)]
    """

    def __init__(self, place: PlaceLike | None = None) -> None:
        self._device = device_at(place)
        self._plans: PlanCache[Plan | Flow] = PlanCache()
        self._workspace = Workspace(self._device)
        self.place = self._device.place

    @checked
    def run(
        self,
        program: Program | None = None,
        feed: Feed = None,
        fetch_list: Fetches = None,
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
        program, feeds, fetches = self._checked(program, feed, fetch_list)
        if program._initializations:
            self._initialize(program)
        with self._device.active():
            deliver = self._device.download if return_numpy else self._as_tensor
            return self._plan(program, feeds, fetches).run(feeds.values(), deliver)

    def optimized(
        self, program: Program | None = None, feed: Feed = None, fetch_list: Fetches = None
    ) -> Program:
        """Return what `run` would run after its passes, to be printed or drawn. Nothing runs.

        >>> with static.program_guard(main := static.Program()):
        ...     y = static.data("x", [None]) * 2 + dualopt.ones([3]).sum()
        >>> print(static.Executor().optimized(main, {"x": [1.0, 2.0]}, [y]))
        program(x: float32[2]):
          tensor $0: float32[]
          %3: float32[2] = fused(x, 2.0, $0, chain={t0 = multiply(x0, x1); add(t0, x2)})
        """
        program, feeds, fetches = self._checked(program, feed, fetch_list)
        with self._device.active():
            result = self._plan(program, feeds, fetches).routine.as_program()
        result._left_out = program._left_out + len(program) - len(result)
        return result

    def profile(
        self, program: Program | None = None, feed: Feed = None, fetch_list: Fetches = None
    ) -> Profile:
        """Run a program once, updates included, and return its time per op and planned memory.

        An optimizer compiles its kernels in its first step, so profile a later one.
        """
        program, feeds, fetches = self._checked(program, feed, fetch_list)
        self._initialize(program)
        timings: list[Timing] = []
        with self._device.active():
            self._plan(program, feeds, fetches).run(feeds.values(), id, timings)
        return tabulate(timings)

    def close(self) -> None:
        """Free the plans and their buffer. A later run plans again."""
        with self._workspace.lock:
            self._plans.clear()
            self._workspace.release()

    def _checked(
        self, program: Program | None, feed: Feed, fetch_list: Fetches
    ) -> tuple[Program, dict[str, Array], list[Tensor]]:
        program = default_main_program() if program is None else program
        if not isinstance(program, Program):
            raise TypeError(f"run takes a Program, got {type(program).__name__}")
        feeds = checked_feeds({} if feed is None else feed, program._feeds, self._device)
        items = [fetch_list] if isinstance(fetch_list, Tensor | str) else fetch_list or []
        return program, feeds, [_fetched(program, item) for item in items]

    def _as_tensor(self, array: Array) -> Tensor:
        return Tensor(self._device.copy(array), self._device)

    def _initialize(self, startup: Program) -> None:
        with in_mode(EAGER):
            for entry in startup._initializations:
                if (parameter := entry.parameter()) is not None:
                    convert(parameter, self._device, None)
                    entry.initialize(parameter)

    def _plan(
        self, program: Program, feeds: Mapping[str, Array], fetches: list[Tensor]
    ) -> Plan | Flow:
        has_blocks, workspace = program._backward.has_blocks, self._workspace
        shapes = list(feeds) if has_blocks else [(name, x.shape) for name, x in feeds.items()]
        key = (program._version, *shapes, *map(id, fetches))
        with workspace.lock:
            if (plan := self._plans.find(program, key)) is not None:
                return plan
            if has_blocks:
                fed = [program._feeds[name] for name in feeds]
                plan = Flow(program, workspace, fed, fetches)
            else:
                plan = Plan(program, workspace, {n: x.shape for n, x in feeds.items()}, fetches)
            return self._plans.keep(program, key, plan)
