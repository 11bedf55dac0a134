"""Random numbers on the host that follow `dualopt.seed`."""

import numpy as np

from dualopt.eager import generator
from dualopt.eager.capturing import refuse_in_capture
from dualopt.kernels.codecs.noise import derive
from dualopt.kernels.settings import Scope


def new_key() -> int:
    """Return 64 random bits, for one draw of dualopt's generator."""
    refuse_in_capture("drawing samples", "Draw them outside, and pass each batch in.")
    return generator.current().keys(1)[0]


def host_generator() -> np.random.Generator:
    """Return a NumPy generator, for one draw of dualopt's."""
    return np.random.default_rng(new_key())


def own_stream(key: int, number: int) -> Scope:
    """Return a scope with random numbers of its own. Entered again, it goes on where it was."""
    return generator.replaying({"seed": derive(key, number), "draws": 0})
