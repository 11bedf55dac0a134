"""What an optimizer declares beside its rule: its hyperparameters and its accumulators."""

from collections.abc import Mapping
from dataclasses import dataclass

from dualopt.eager.arguments import checked
from dualopt.options import Choice, Number

Declared = Mapping[str, Number | Choice]

SHARED_OPTIONS: Declared = {
    "multi_precision": Choice(False),
    "stochastic_rounding": Choice(False),
    "optim_bits": Choice(32),
    "min_8bit_size": Choice(4096, at_least=0),
    "block_wise": Choice(True),
    "percentile_clipping": Choice(100, at_least=0, at_most=100),
    "maximize": Choice(False),
}
"""What every optimizer and group takes, beside the rate, the clip and the decay."""


@checked
@dataclass(frozen=True, kw_only=True)
class Accumulator:
    """State that a rule keeps for each parameter. One that the rule never touches takes no memory.

    Args:
        initial: Its first value: a number, or the name of a hyperparameter, such as "lr".
        nonnegative: A promise that it is never below zero, which gives 8-bit state one more bit.
        exact: Whether it stays 32-bit under `optim_bits=8`, as one must whose errors never fade.
            It may name the `Choice` that decides.
        scalar: Whether it is one float64 for the whole tensor, not one value for each element.
        history: The name of a `Choice` n. The accumulator then has n pages, each of the
            parameter's shape, and step t reads and writes only page `(t - 1) % n`.
        sum_of: The accumulator with a history whose pages this one adds up. It is added up anew
            when loading rounds those pages to 8 bits.
    """

    initial: float | str = 0.0
    nonnegative: bool = False
    exact: bool | str = False
    scalar: bool = False
    history: str | None = None
    sum_of: str | None = None
