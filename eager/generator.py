"""The source of randomness: a seed and a count of draws, from which each random op gets a key."""

import os
import threading
from collections.abc import Mapping

from dualopt.eager.capturing import refuse_in_capture
from dualopt.eager.shapes import as_int
from dualopt.kernels.codecs.noise import derive
from dualopt.kernels.locks import fork_safe
from dualopt.kernels.settings import Scope, Setting


class Generator:
    """A seed, and how many random ops have drawn from it."""

    def __init__(self, seed: int, draws: int = 0) -> None:
        self.seed, self.draws = seed, draws
        self._drawing = fork_safe(threading.Lock())

    def keys(self, count: int) -> list[int]:
        """Take the next `count` draw numbers, and return their keys."""
        with self._drawing:
            first, self.draws = self.draws, self.draws + count
            return [derive(self.seed, draw) for draw in range(first, self.draws)]


_process = Generator(int.from_bytes(os.urandom(8)) >> 1)
_current = Setting("generator", _process)


def current() -> Generator:
    """Return the generator that random ops draw from."""
    return _current.get()


def replaying(state: Mapping[str, int]) -> Scope:
    """Draw again from an earlier state, and leave the process's generator as it is."""
    return Scope((_current, Generator(state["seed"], state["draws"])))


def seed(seed: int) -> None:
    """Start the random numbers anew. A seed gives the same numbers in both modes, on any device."""
    set_rng_state({"seed": seed, "draws": 0})


def get_rng_state() -> dict[str, int]:
    """Return the seed and the number of draws since, for `set_rng_state`."""
    return {"seed": current().seed, "draws": current().draws}


def set_rng_state(state: Mapping[str, int]) -> None:
    """Go on from a state that `get_rng_state` returned."""
    refuse_in_capture("seeding", "Seed before calling it.")
    if not isinstance(state, Mapping) or set(state) != {"seed", "draws"}:
        raise ValueError(f"a random state has the keys 'seed' and 'draws', got {state!r}")
    checked = [as_int(state[key], key) % 2**64 for key in ("seed", "draws")]
    current().seed, current().draws = checked
