"""The hook through which automatic mixed precision casts an op's inputs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

from dualopt.eager.tensor import Tensor
from dualopt.kernels.settings import Scope, Setting

Policy: TypeAlias = Callable[[str, tuple[Tensor, ...]], tuple[Tensor, ...]]
"""Given an op's name and its inputs, it returns the inputs that the op is to get."""

policy: Setting[Policy | None] = Setting("policy", None)


def casting(chosen: Policy | None) -> Scope:
    """Cast the body's ops by a policy, or not at all."""
    return Scope((policy, chosen))


def without_casts() -> AbstractContextManager[None]:
    """Cast none of the body's ops, at no cost where none would be. The body sets no policy."""
    return nullcontext() if policy.get() is None else casting(None)


def cast_for(name: str, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Cast inputs now, for a function that would otherwise promote them before its op sees them."""
    current = policy.get()
    return inputs if current is None else current(name, inputs)
