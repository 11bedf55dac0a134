"""`step_in_backward()`: the reverse walk fills buckets, and each is one `fused_update` op."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from dualopt.eager.capturing import depend_on
from dualopt.eager.dispatch import EAGER, mode
from dualopt.eager.paths import PerPath
from dualopt.eager.takers import Take, takers
from dualopt.eager.tensor import Tensor
from dualopt.optimizer.step import buckets
from dualopt.optimizer.step.buckets import Bucket, refusal
from dualopt.optimizer.step.custody import Custody
from dualopt.optimizer.step.op import Update


def scaler_error() -> RuntimeError:
    """Return the error for a loss scaler, which skips a whole step if one gradient overflows."""
    return refusal("a GradScaler", "Train in bfloat16, which needs none.")


class InBackward:
    """Takes the gradients of an optimizer's parameters, until it is turned off."""

    _updated = PerPath[frozenset[int]](merge=frozenset.union)
    """The positions of the members that a walk has updated since the last `step()`."""

    def __init__(self, optimizer: object, custody: Custody, bucket_bytes: int) -> None:
        self._optimizer, self._custody = weakref.ref(optimizer), custody
        self._limit, self._updated = buckets.checked_limit(bucket_bytes), frozenset()
        self._numbers_used: tuple[object, int] | None = None
        groups = custody.engine.groups
        if groups.adopts:
            raise ValueError(
                "step_in_backward() needs the parameters before backward(): pass the optimizer "
                "parameters=model.parameters()"
            )
        if any(taker.wants(p) for taker in takers.current() for p in groups.members):
            raise buckets.already_on_error()
        custody.split_steps(into_buckets=True)
        takers.add(self)

    def turn_off(self) -> None:
        """Leave the gradients to `step()` again."""
        takers.remove(self)
        self._custody.split_steps(into_buckets=False)

    def wants(self, leaf: Tensor) -> bool:
        """Return whether a leaf is one of the optimizer's parameters."""
        depend_on(groups := self._custody.engine.groups, "layout_changes")
        return leaf in groups.members and self._optimizer() is not None

    def _numbers(self) -> tuple[object, int]:
        engine = self._custody.engine
        rate = engine.rate.current()
        seen = (id(rate), rate._memory.written) if isinstance(rate, Tensor) else rate
        return seen, engine.groups.changes

    def _refuse_second(self, parameters: Sequence[Tensor], updated: frozenset[int]) -> None:
        for member in filter(None, map(self._custody.engine.groups.members.get, parameters)):
            if member.position in updated:
                raise buckets.second_gradient_error(repr(member.key))

    def _update(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        if parameters:
            Update(self._custody, parameters, self._optimizer(), is_bucket=True).apply(gradients)

    @contextmanager
    def taking(self, leaves: Sequence[Tensor], *, scaled: bool) -> Iterator[Take]:
        """Return the block around a walk. All that can be refused is, before any update."""
        if scaled:
            raise scaler_error()
        if sum(any(map(taker.wants, leaves)) for taker in takers.current()) > 1:
            raise buckets.already_on_error()
        engine = self._custody.engine
        engine.check_buckets()
        self._refuse_second(leaves, self._updated)
        self._numbers_used = self._numbers() if mode.get() is EAGER else None
        bucket, gradients, updated = Bucket[Tensor](self._limit), list[Tensor](), list[Tensor]()

        def empty() -> None:
            updated.extend(parameters := bucket.take())
            self._update(parameters, gradients.copy())
            gradients.clear()

        def take(parameter: Tensor, gradient: Tensor) -> None:
            gradients.append(gradient)
            if bucket.add(parameter, parameter._data.nbytes):
                empty()

        try:
            yield take
            empty()
        finally:
            self._updated |= {engine.groups.members[p].position for p in updated}

    def finish(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """End a step: update by the gradients that no walk has taken, such as those set by hand."""
        updated, self._updated = self._updated, frozenset()
        used, self._numbers_used = self._numbers_used, None
        self._refuse_second(parameters, updated)
        if used is not None and mode.get() is EAGER and used != self._numbers():
            buckets.warn_of_late_change("the rate, or a group's option,")
        self._update(parameters, gradients)

    @property
    def has_updated(self) -> bool:
        """Whether a walk has updated a parameter since the last `step()`."""
        return bool(self._updated)

    def __reduce__(self) -> tuple[object, ...]:
        return type(None), ()  # in a copy of the optimizer, it is off
