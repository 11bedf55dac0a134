"""The hook through which automatic mixed precision casts an op's inputs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from dualopt.eager.tensor import Tensor

Policy: TypeAlias = Callable[[str, tuple[Tensor, ...]], tuple[Tensor, ...]]
"""Given an op's name and its inputs, it returns the inputs that the op is to get."""

policy: ContextVar[Policy | None] = ContextVar("policy", default=None)


@contextmanager
def casting(chosen: Policy | None) -> Iterator[None]:
    """Cast the body's ops by a policy, or not at all."""
    token = policy.set(chosen)
    try:
        yield
    finally:
        policy.reset(token)


def cast_for(name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Cast inputs now, for a function that would otherwise promote them before its op sees them."""
    current = policy.get()
    return inputs if current is None else current(name, inputs)
