"""The check on public calls that keeps an argument from being read as something else."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Annotated, Any, TypeAlias, TypeVar, cast

from dualopt.eager.tensor import Tensor

_Target = TypeVar("_Target", bound=Callable[..., Any])

Sizes: TypeAlias = Annotated[Any, "a list of integers, or the integers as separate arguments"]

_Checks: TypeAlias = tuple[set[str], list[tuple[int, str]], int | None, int]
_FLAGS = (bool, bool | None, "bool", "bool | None")
_TENSORS, _OPTIONAL = (Tensor, "Tensor"), (Tensor | None, "Tensor | None")
_PYTORCH_KEYWORDS = {
    "dim": ("axis", "axis="),
    "input": ("x", "x="),
    "eps": ("epsilon", "epsilon="),
    "bias": ("bias_attr", "bias_attr=False for no bias"),
    "requires_grad": ("stop_gradient", "stop_gradient=False for a gradient"),
    "batch_first": ("time_major", "time_major=False, the default, for the batch first"),
    "bidirectional": ("direction", 'direction="bidirect"'),
    "sampler": ("batch_sampler", "batch_sampler=io.BatchSampler(sampler=..., batch_size=...)"),
}
"""For each, the parameter that takes its place, and what to pass."""


class Separate(tuple[Any, ...]):
    """What a `Sizes` parameter gets for two or more integers that came as separate arguments."""


def _is_integer(value: Any) -> bool:
    return hasattr(type(value), "__index__") and not isinstance(value, bool)


def _gathered(args: tuple[Any, ...], start: int) -> tuple[Any, ...]:
    stop = start
    while stop < len(args) and _is_integer(args[stop]):
        stop += 1
    return args if stop - start < 2 else (*args[:start], Separate(args[start:stop]), *args[stop:])


def _check(owner: str, parameter: str, value: Any) -> None:
    if parameter == "name":
        if not isinstance(value, str):
            raise TypeError(
                f"{owner}() got {value!r} as its `name`, which must be a string or None. "
                "If that was meant as another argument, pass it by keyword."
            )
    elif value not in (False, True):
        raise TypeError(f"{owner}(): {parameter} must be True or False, got {value!r}")


def _check_tensors(owner: str, call: inspect.BoundArguments, lacking: object) -> None:
    """Explain a missing attribute, if the object that lacks it was given in place of a tensor."""
    for parameter, value in call.arguments.items():
        annotation = call.signature.parameters[parameter].annotation
        wants_tensor = annotation in _TENSORS or (annotation in _OPTIONAL and value is not None)
        if wants_tensor and value is lacking and not isinstance(value, Tensor):
            raise TypeError(
                f"{owner}(): {parameter} must be a tensor, got {type(value).__name__}. "
                "Convert it with dualopt.to_tensor."
            ) from None


def _check_keywords(owner: str, signature: inspect.Signature, given: Iterable[str]) -> None:
    """Explain a keyword of PyTorch's, if the signature has it under another name."""
    parameters = signature.parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return
    for keyword in given:
        ours, advice = _PYTORCH_KEYWORDS.get(keyword, ("", ""))
        if keyword not in parameters and ours in parameters:
            raise TypeError(
                f"{owner}() got an unexpected keyword argument {keyword!r}. Pass {advice}."
            ) from None


def _read_signature(target: Callable[..., Any]) -> _Checks:
    """Return the names to check, their positions, that of `Sizes`, and how many need no check."""
    listed = list(inspect.signature(target).parameters.values())
    guarded = {p.name for p in listed if p.name == "name" or p.annotation in _FLAGS}
    positional = [p for p in listed if p.kind is p.POSITIONAL_OR_KEYWORD]
    positions = [(at, p.name) for at, p in enumerate(positional) if p.name in guarded]
    sizes = next((at for at, p in enumerate(positional) if p.annotation is Sizes), None)
    unchecked = len(positional) if not positions else positions[0][0]
    if sizes is not None:
        unchecked = min(unchecked, sizes + 1)
    return guarded, positions, sizes, unchecked


def checked(target: _Target) -> _Target:
    """Have a function, or a class's constructor, hold its arguments to its signature.

    `name` takes a string or None, so that one argument too many does not vanish into it. A `bool`
    takes True, False, 1, 0 or None, so that "False" is not true. `Sizes` may come one by one. A
    call that passes none of these pays for one comparison. A `Tensor` is checked only on a failure.
    """
    if isinstance(target, type):
        target.__init__ = checked(target.__init__)  # type: ignore[misc]
        return cast(_Target, target)
    owner = target.__qualname__.removesuffix(".__init__")
    known: _Checks | None = None

    @wraps(target)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal known
        if known is None:  # reading every signature at import would slow each start
            known = _read_signature(target)
        guarded, positions, sizes, unchecked = known
        if len(args) > unchecked:
            if sizes is not None:
                args = _gathered(args, sizes)
            for at, parameter in positions:
                if at < len(args) and args[at] is not None:
                    _check(owner, parameter, args[at])
        try:
            if not kwargs:
                return target(*args)
            for parameter, value in kwargs.items():
                if parameter in guarded and value is not None:
                    _check(owner, parameter, value)
            return target(*args, **kwargs)
        except AttributeError as error:
            _check_tensors(owner, inspect.signature(target).bind(*args, **kwargs), error.obj)
            raise
        except TypeError:
            _check_keywords(owner, inspect.signature(target), kwargs)
            raise

    return cast(_Target, call)


def published(function: _Target, name: str, doc: str) -> _Target:
    """Do `checked` on a function that a factory has made, under its public name and docstring."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return checked(function)
