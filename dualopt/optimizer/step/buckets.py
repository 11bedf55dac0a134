"""Buckets: a step that comes in parts, each as soon as its gradients are complete."""

import warnings
from collections.abc import Callable, Hashable
from typing import Generic, Self, TypeVar

from dualopt.kernels.caller import users_frame
from dualopt.optimizer.step.signature import NO_CLIP, Target
from dualopt.optimizer.step.tracing import Traced
from dualopt.options import Choice

BUCKET_BYTES = 4 << 20
_Parameter = TypeVar("_Parameter", bound=Hashable)


class Handle:
    """Turns `step_in_backward` off again: by `remove()`, or at the end of a `with` block."""

    def __init__(self, turn_off: Callable[[], None]) -> None:
        self._turn_off: Callable[[], None] | None = turn_off

    def remove(self) -> None:
        """Have `backward()` leave the gradients for `step()` again."""
        if self._turn_off is not None:
            self._turn_off()
            self._turn_off = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


class Bucket(Generic[_Parameter]):
    """The parameters whose gradients are complete, and wait for others to share a launch."""

    def __init__(self, limit: int) -> None:
        self._limit, self._bytes = limit, 0
        self._waiting: dict[_Parameter, None] = {}

    def add(self, parameter: _Parameter, nbytes: int) -> bool:
        """Add a parameter with a gradient of this size, and return whether the bucket is full."""
        self._waiting[parameter] = None
        self._bytes += nbytes
        return self._bytes >= self._limit

    def take(self) -> list[_Parameter]:
        """Empty the bucket, and return its parameters."""
        taken, self._waiting, self._bytes = list(self._waiting), {}, 0
        return taken


def checked_limit(bucket_bytes: int) -> int:
    """Return the size at which a bucket is full, if it is valid."""
    return int(Choice(BUCKET_BYTES, at_least=0).checked("bucket_bytes", bucket_bytes))


def refusal(what: str, instead: str) -> RuntimeError:
    """Return the error for something that needs all gradients before the first update."""
    return RuntimeError(
        f"step_in_backward() cannot be used with {what}: it updates a parameter before the other "
        f"gradients exist. {instead}"
    )


def check_separable(name: str, target: Target, traced: Traced) -> None:
    """Raise if a parameter's update, by the rule of this name, depends on other parameters."""
    if target.global_clip != NO_CLIP:
        raise refusal(
            "ClipGradByGlobalNorm", "Use ClipGradByValue, ClipGradByNorm or percentile_clipping."
        )
    if traced.sharing.accumulators or traced.terms:
        what = 'overall() sums or state with per="optimizer"'
        raise refusal(f"{name}, which has {what}", "Choose another rule, or turn it off.")


def already_on_error() -> RuntimeError:
    """Return the error for a parameter that would be updated by two callers."""
    return RuntimeError(
        "step_in_backward() is already on for a parameter of this optimizer, and only one can have "
        "its gradient. Call remove() on the handle that the earlier call returned."
    )


def second_gradient_error(key: str, also: str = "") -> RuntimeError:
    """Return the error for a gradient that an ordinary step would have added to the first."""
    return RuntimeError(
        f"parameter {key} got a second gradient, but step_in_backward() has already updated it by "
        "the first. Call step() after each backward(), also after one that failed. To add up "
        f"gradients of several passes, turn step_in_backward() off.{also}"
    )


def warn_of_late_change(what: str) -> None:
    """Warn that an ordinary step would have seen a change that came too late for this one."""
    warnings.warn(
        f"{what} changed between backward() and step(), but step_in_backward() had already updated "
        "the parameters, so it acts one step later. Change it before backward().",
        stacklevel=users_frame()[1],
    )
