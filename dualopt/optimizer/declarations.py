"""What an optimizer declares beside its rule: its hyperparameters and its accumulators."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from dualopt.eager.arguments import checked
from dualopt.options import Choice, Number

Declared = Mapping[str, Number | Choice]

WIDTHS = (4, 8, 16, 32)


def _one_of(allowed: Sequence[int], name: str, value: Any) -> int:
    if (bits := Choice(0).checked(name, value)) not in allowed:
        raise ValueError(f"{name} must be one of {list(allowed)}, got {value!r}")
    return int(bits)


def _optim_bits(name: str, value: Any) -> Any:
    if not isinstance(value, Mapping):
        return _one_of(WIDTHS, name, value)
    return {key: _one_of(WIDTHS, f"{name}[{key!r}]", bits) for key, bits in value.items()}


def _master_bits(name: str, value: Any) -> int | None:
    return None if value is None else _one_of((24, 32), name, value)


SHARED_OPTIONS: Declared = {
    "multi_precision": Choice(False),
    "stochastic_rounding": Choice(False),
    "optim_bits": Choice(32, check=_optim_bits),
    "min_8bit_size": Choice(4096, at_least=0),
    "block_wise": Choice(True),
    "percentile_clipping": Choice(100, at_least=0, at_most=100),
    "maximize": Choice(False),
}
"""What every optimizer and group takes, beside the rate, the clip and the decay."""

YIELDING_OPTIONS: Declared = {
    "ema_decay": Number(0.0, at_least=0, at_most=1, optional=True),
    "cautious": Choice(False),
    "cautious_decay": Choice(False),
    "master_bits": Choice(None, check=_master_bits),
    "offload": Choice(False),
    "lazy_mode": Choice(False),
}
"""More of those, but a rule's hyperparameter of the same name takes an option's place."""

FROM_PARAMETER = "parameter"


@checked
@dataclass(frozen=True, kw_only=True)
class Accumulator:
    """State that a rule keeps for each parameter. One that the rule never touches takes no memory.

    Args:
        initial: Its first value: a number, or the name of a hyperparameter, such as "lr". With
            "parameter" it starts as the weights, and is exact.
        nonnegative: A promise that it is never below zero, which gives 8-bit state one more bit.
        exact: Whether it stays 32-bit under any `optim_bits`, as one must whose errors never fade.
            It may name the `Choice` that decides.
        scalar: Whether it is one float64 for the whole tensor, not one value for each element.
        history: The name of a `Choice` n. The accumulator then has n pages, each of the
            parameter's shape, and step t reads and writes only page `(t - 1) % n`.
        sum_of: The accumulator with a history whose pages this one adds up. It is added up anew
            when loading rounds those pages to 8 bits.
        per: "row" or "column" for one value for each, along the last two axes. "optimizer" for one
            float64 that all the rule's parameters share. All three are exact.
        shape: For matrix state, which is exact: given the `rows, columns` that `matrix` sees, it
            returns the state's own two sides.
        relative_to: A nonnegative accumulator, over whose root this one is kept in 4 bits. The rule
            must return both or neither.
        min_bits: The fewest bits that one number as `optim_bits` gives it, where coarser rounding
            would mislead the rule. A dict gives them for each `Choice` that is true.
        keeps_sign: Whether its sign matters however small it is. In 8 and 4 bits a value that is
            too small for its block then rounds up, and not to zero.
    """

    initial: float | str = 0.0
    nonnegative: bool = False
    exact: bool | str = False
    scalar: bool = False
    history: str | None = None
    sum_of: str | None = None
    per: Literal["element", "row", "column", "optimizer"] = "element"
    shape: Callable[[int, int], Sequence[int]] | None = None
    relative_to: str | None = None
    min_bits: int | Mapping[str, int] = 4
    keeps_sign: bool = False
