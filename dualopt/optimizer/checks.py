"""The check that what an optimizer's class declares fits together."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from dualopt.kernels.codecs.low_bit import RANGE
from dualopt.optimizer.declarations import Accumulator
from dualopt.optimizer.fields import RESERVED
from dualopt.optimizer.groups import SHARED_OPTIONS
from dualopt.options import Choice, Number


def check_declarations(optimizer: Any) -> None:
    """Raise a TypeError that names what is wrong with `hyperparameters` or `accumulators`."""
    for attribute in ("hyperparameters", "accumulators"):
        if not isinstance(given := getattr(optimizer, attribute), Mapping):
            raise TypeError(f"{attribute} must be a dict of declarations, got {given!r}")
    taken = {
        "lr",
        "step",
        "noise",
        "params",
        "learning_rate",
        "grad_clip",
        "accumulate_steps",
        *SHARED_OPTIONS,
    }
    for name, kind in optimizer.hyperparameters.items():
        if not isinstance(kind, Number | Choice) or name in taken or not name.isidentifier():
            raise TypeError(
                f"hyperparameter {name!r} must be a Number or a Choice, named by an identifier "
                f"other than {sorted(taken)}"
            )
    numbers = [
        "lr",
        *(n for n, kind in optimizer.hyperparameters.items() if isinstance(kind, Number)),
    ]
    for name, declared in optimizer.accumulators.items():
        if (
            not isinstance(declared, Accumulator)
            or not isinstance(name, str)
            or name in RESERVED
            or name.endswith(RANGE)
        ):
            raise TypeError(f"accumulator {name!r} must be an Accumulator not named {RESERVED}")
        if not isinstance(declared.initial, Real) and declared.initial not in numbers:
            raise TypeError(f"accumulator {name!r} must start from a number or one of {numbers}")
        rows = optimizer.hyperparameters.get(declared.history or "")
        if declared.history and (
            declared.scalar or not isinstance(rows, Choice) or not rows.at_least
        ):
            raise TypeError(
                f"the history of accumulator {name!r} must name a Choice with at_least=1, "
                "and cannot be scalar"
            )
        if isinstance(declared.exact, str) and not isinstance(
            optimizer.hyperparameters.get(declared.exact), Choice
        ):
            raise TypeError(f"exact of accumulator {name!r} must be a bool or name a Choice")
        summed = optimizer.accumulators.get(declared.sum_of or "")
        if declared.sum_of and not (declared.exact and getattr(summed, "history", None)):
            raise TypeError(
                f"accumulator {name!r} must be exact, and its sum_of must name an accumulator "
                "with a history"
            )
