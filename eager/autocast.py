"""The hook through which automatic mixed precision casts an op's inputs."""

from collections.abc import Callable
from contextlib import ContextDecorator
from contextvars import ContextVar, Token
from typing import Self, TypeAlias

from dualopt.eager.tensor import Tensor

Policy: TypeAlias = Callable[[str, tuple[Tensor, ...]], tuple[Tensor, ...]]
"""Given an op's name and its inputs, it returns the inputs that the op is to get."""

policy: ContextVar[Policy | None] = ContextVar("policy", default=None)


class casting(ContextDecorator):  # noqa: N801 - used like a function
    """Cast the body's ops by a policy, or not at all."""

    def __init__(self, chosen: Policy | None) -> None:
        self._chosen = chosen
        self._tokens: list[Token[Policy | None]] = []

    def _recreate_cm(self) -> Self:
        return type(self)(self._chosen)  # calls of a decorated function may overlap in threads

    def __enter__(self) -> None:
        self._tokens.append(policy.set(self._chosen))

    def __exit__(self, *error: object) -> None:
        policy.reset(self._tokens.pop())


def cast_for(name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Cast inputs now, for a function that would otherwise promote them before its op sees them."""
    current = policy.get()
    return inputs if current is None else current(name, inputs)
