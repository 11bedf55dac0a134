"""A definition: an update rule with its declarations, which is all that an engine needs of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from numbers import Real
from typing import Any, Protocol, Self

from dualopt.eager.tensor import Tensor
from dualopt.kernels.codecs.low_bit import RANGE
from dualopt.kernels.locks import cached_property
from dualopt.optimizer.declarations import (
    FROM_PARAMETER,
    SHARED_OPTIONS,
    WIDTHS,
    Accumulator,
    Declared,
)
from dualopt.optimizer.rules import Fields, Updated, Value
from dualopt.optimizer.state.layout import RESERVED
from dualopt.options import Choice, Number


class Methods(Protocol):
    """The methods of `Optimizer` that its subclasses define."""

    def rule(self, p: Value, g: Value, state: Fields, hyper: Fields) -> Updated:
        """Return an element's new value, and its accumulators that change."""

    def evaluation_weights(self, p: Value, state: Fields, hyper: Fields) -> Value | None:
        """Return the weights to evaluate with, unless those are the parameter."""

    def multipliers(self, parameter: Tensor) -> Mapping[str, float]:
        """Return by what "lr", or any `Number`, is multiplied for one parameter."""


class Builtin(Enum):
    """The run-time numbers that every step has. No name of a user's can equal one."""

    CLIP_LOW = "the clip's lower limit"
    CLIP_HIGH = "the clip's upper limit"
    DECAY = "the coefficient of the group's regularizer"
    OWN_DECAY = "the coefficient of a parameter's own regularizer"
    EMA_DECAY = "the decay of the weights' average"


class _OfClass(dict[str, Accumulator]):
    """A class's accumulators. They are pickled by its name, since a `shape` is often a lambda."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner.accumulators)
        self._owner = owner

    def __reduce__(self) -> tuple[Any, ...]:
        return _OfClass, (self._owner,)


@dataclass(frozen=True, eq=False)
class Definition:
    """An optimizer's rule with its declarations.

    Attributes:
        name: What reports and programs call the optimizer.
        home: The class that has the rule. Its groups and its presets' share `overall` sums.
        accumulate_steps: How many calls' gradients are averaged for one update.
        evaluates: Whether the rule has `evaluation_weights`.
    """

    name: str
    home: type
    methods: Methods
    hyperparameters: Declared
    accumulators: Mapping[str, Accumulator]
    accumulate_steps: int = 1
    evaluates: bool = False

    @classmethod
    def of(
        cls, source: Any, methods: Methods, name: str | None = None, accumulate_steps: int = 1
    ) -> Self:
        """Return the definition that an instance of an `Optimizer` subclass declares."""
        _check_declarations(source.hyperparameters, source.accumulators)
        home = next(base for base in type(source).__mro__ if "rule" in vars(base))
        of_class = source.accumulators is getattr(type(source), "accumulators", None)
        return cls(
            type(source).__name__ if name is None else name,
            home,
            methods,
            dict(source.hyperparameters),
            _OfClass(type(source)) if of_class else dict(source.accumulators),
            Choice(1, at_least=1).checked("accumulate_steps", accumulate_steps),
            sum("evaluation_weights" in vars(base) for base in type(source).__mro__) > 1,
        )

    @property
    def kind(self) -> str:
        """What state dicts call the rule, so that a preset's state loads into its base."""
        return self.home.__name__

    @cached_property
    def numbers(self) -> list[str | Builtin]:
        """The run-time numbers of a group, in the order in which kernels find them."""
        return [*_number_names(self.hyperparameters), *Builtin]

    @property
    def shared(self) -> list[str]:
        """The accumulators that all the rule's parameters share."""
        return [name for name, own in self.accumulators.items() if own.per == "optimizer"]

    def starts_as_weights(self, name: str) -> bool:
        """Return whether an accumulator starts as its parameter. A number of that name wins."""
        initial = self.accumulators[name].initial
        return initial == FROM_PARAMETER and FROM_PARAMETER not in self.numbers


def _number_names(hyperparameters: Declared) -> list[str]:
    return ["lr", *(name for name, kind in hyperparameters.items() if isinstance(kind, Number))]


def _check_declarations(hyperparameters: Any, accumulators: Any) -> None:
    """Raise a TypeError that names what is wrong with `hyperparameters` or `accumulators`."""
    for attribute, given in (("hyperparameters", hyperparameters), ("accumulators", accumulators)):
        if not isinstance(given, Mapping):
            raise TypeError(f"{attribute} must be a dict of declarations, got {given!r}")
    taken = {"lr", "step", "params", "learning_rate", "grad_clip", "accumulate_steps"}
    taken |= set(SHARED_OPTIONS)
    for name, kind in hyperparameters.items():
        if not isinstance(kind, Number | Choice):
            raise TypeError(
                f"hyperparameter {name!r} must be a Number or a Choice, such as Number(0.9), "
                f"got {kind!r}"
            )
        if name in taken or not name.isidentifier():
            raise TypeError(
                f"hyperparameter {name!r} must be named by an identifier other than those that "
                f"every optimizer already has: {sorted(taken)}"
            )
    for name, declared in accumulators.items():
        if not isinstance(declared, Accumulator):
            raise TypeError(f"accumulator {name!r} must be an Accumulator(...), got {declared!r}")
        if not isinstance(name, str) or name in RESERVED or name.endswith(RANGE):
            raise TypeError(f"accumulator {name!r} must be an Accumulator not named {RESERVED}")
        _check_accumulator(name, declared, hyperparameters, accumulators)


def _check_accumulator(
    name: str, declared: Accumulator, hyperparameters: Declared, others: Mapping[str, Any]
) -> None:
    if declared.per not in (kinds := ("element", "row", "column", "optimizer")):
        raise TypeError(f"accumulator {name!r}: per must be one of {kinds}")
    if declared.shape is not None and not callable(declared.shape):
        raise TypeError(f"accumulator {name!r}: shape must be a function of rows and columns")
    forms = [declared.per != "element", declared.shape is not None, declared.scalar]
    if sum(forms) > 1 or (any(forms[:2]) and (declared.history or declared.sum_of)):
        raise TypeError(
            f"accumulator {name!r} can have only one of per, shape, scalar and a history"
        )
    starts = _number_names(hyperparameters)
    starts += [] if any(forms) or declared.history else [FROM_PARAMETER]
    if not isinstance(declared.initial, Real) and declared.initial not in starts:
        raise TypeError(f"accumulator {name!r} must start from a number or one of {starts}")
    pages = hyperparameters.get(declared.history or "")
    if declared.history and (
        declared.scalar or not isinstance(pages, Choice) or not pages.at_least
    ):
        raise TypeError(
            f"the history of accumulator {name!r} must name a Choice with at_least=1, "
            "and cannot be scalar"
        )
    exact = declared.exact
    if isinstance(exact, str) and not isinstance(hyperparameters.get(exact), Choice):
        raise TypeError(f"accumulator {name!r}: exact must be a bool or name a Choice")
    least = declared.min_bits
    by_choice = least if isinstance(least, Mapping) else {}
    if not {*by_choice.values(), *([] if by_choice else [least])} <= {*WIDTHS} or not all(
        isinstance(hyperparameters.get(choice), Choice) for choice in by_choice
    ):
        raise TypeError(
            f"accumulator {name!r}: min_bits must be one of {WIDTHS}, or a dict from Choice names "
            "to those"
        )
    if declared.relative_to is not None:
        _check_pair(name, declared, others.get(declared.relative_to))
    summed = others.get(declared.sum_of or "")
    if declared.sum_of and not (exact and getattr(summed, "history", None)):
        raise TypeError(
            f"accumulator {name!r} must be exact, and its sum_of must name an accumulator "
            "with a history"
        )


def _check_pair(name: str, own: Accumulator, other: Any) -> None:
    if not (
        isinstance(other, Accumulator)
        and other.nonnegative
        and other.relative_to is None
        and own.initial == 0
        and all(a.per == "element" and not (a.scalar or a.shape or a.history) for a in (own, other))
    ):
        raise TypeError(
            f"accumulator {name!r} must start at 0, and its relative_to must name a nonnegative "
            "one. Both need one value for each element, and no history."
        )
