"""Layouts: which quantities a parameter's state has, and which codec keeps each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from dualopt.kernels.codecs.codec import ArraySpec, StateCodec
from dualopt.kernels.codecs.plain import Plain
from dualopt.kernels.dtypes import BFLOAT16, FLOAT32, INT8, INT16
from dualopt.kernels.locks import cached_property

STEP, MASTER, NOISE = "step", "master", "noise"
ACCUMULATED, SEEN = "accumulated", "seen"
NORMS, NORM_RANKS = "norms", "norm_ranks"
RESERVED = (STEP, MASTER, ACCUMULATED, SEEN, NOISE, NORMS, NORM_RANKS)
"""The names of the state that the engine keeps beside a rule's accumulators."""
AVERAGE, SHARED_STEP = "averaged weights", "shared step"
"""More such names. They are no identifiers, so that they take none from a rule."""
MASTERS = {MASTER: FLOAT32, "master remainder16": INT16, "master remainder8": INT8}
"""The forms of a master: apart from the weight, or the bits that a bfloat16 lacks."""
LEAST_OFFLOADED = 4096
"""An array of fewer bytes than this page of memory stays on its device."""


class Initial(Enum):
    """First values that are not numbers."""

    PARAMETER = "the parameter's values"
    NOISE_KEY = "a key that the seed and the parameter's name decide"


@dataclass(frozen=True)
class Quantity:
    """One quantity of a parameter's state, such as an accumulator or the step count.

    Attributes:
        initial: Its first value. A string names the hyperparameter that has it.
        pages: `(n,)` for an accumulator with a history of n steps.
        others: The other codecs in which it may have been saved.
        sum_of: The quantity whose pages this one adds up.
        optional: Whether a saved state may lack it.
        relative_to: The quantity that one of its codecs needs the values of.
        offload: Whether its large arrays lie in host memory.
    """

    codec: StateCodec
    initial: float | str | Initial = 0.0
    pages: tuple[int, ...] = ()
    others: tuple[StateCodec, ...] = ()
    sum_of: str | None = None
    optional: bool = False
    relative_to: str | None = None
    offload: bool = False

    @cached_property
    def arrays(self) -> dict[str, ArraySpec]:
        """The arrays, by the suffix that their names have after the quantity's."""
        specs = self.codec.arrays.items()
        return {end: spec._replace(leading=(*self.pages, *spec.leading)) for end, spec in specs}

    def is_offloaded(self, suffix: str, of_tensor: tuple[int, ...]) -> bool:
        """Return whether one of its arrays lies in host memory, for a tensor of some shape.

        Blocks' ranges never do: each would cross the bus alone, ahead of its block's codes.
        """
        if not self.offload or suffix:
            return False
        spec = self.arrays[""]
        return math.prod(spec.shape(of_tensor)) * spec.dtype.itemsize >= LEAST_OFFLOADED

    def kept_by(self, codec: StateCodec) -> "Quantity":
        """Return the same quantity in another of its codecs."""
        others = tuple(other for other in (self.codec, *self.others) if other is not codec)
        return replace(self, codec=codec, others=others)

    @property
    def wide(self) -> "Quantity":
        """The same quantity in the codec that keeps all its bits."""
        return self.kept_by(next(codec for codec in (self.codec, *self.others) if codec.is_exact))

    def as_saved(self, name: str, saved: Mapping[str, Any]) -> "Quantity":
        """Return the quantity in the codec whose arrays best match those that were saved."""

        dtype = str(getattr(saved.get(name), "dtype", ""))

        def fit(codec: StateCodec) -> tuple[int, bool]:
            names = sum(1 if name + suffix in saved else -1 for suffix in codec.arrays)
            return names, (codec.arrays[""].dtype == BFLOAT16) == dtype.endswith("bfloat16")

        return self.kept_by(max((self.codec, *self.others), key=fit))


@dataclass(frozen=True)
class Layout:
    """A parameter's quantities, by name."""

    quantities: Mapping[str, Quantity]

    @cached_property
    def arrays(self) -> dict[str, ArraySpec]:
        """Every array, by its name in a state dict."""
        return {
            name + suffix: spec
            for name, quantity in self.quantities.items()
            for suffix, spec in quantity.arrays.items()
        }

    def as_saved(self, saved: Mapping[str, Any]) -> "Layout":
        """Return the layout that a saved state with these array names must have.

        A master may have any form. It changes that at the next step, when the weights are loaded.
        """
        quantities = {
            name: quantity.as_saved(name, saved)
            for name, quantity in self.quantities.items()
            if name in saved or not quantity.optional
        }
        if (own := self.quantities.keys() & MASTERS) and not quantities.keys() & MASTERS:
            offload = self.quantities[own.pop()].offload
            for name in [name for name in MASTERS if name in saved][:1]:
                quantities[name] = Quantity(Plain("", MASTERS[name]), offload=offload)
        return Layout(quantities)
