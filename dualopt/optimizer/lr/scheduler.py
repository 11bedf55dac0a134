"""The base of all learning-rate schedules."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from dualopt import options
from dualopt.eager.arguments import checked
from dualopt.eager.capturing import Moving, deferred


@checked
class LRScheduler:
    """A rate that changes with each call of `step()`. A subclass defines `get_lr`.

    Args:
        learning_rate: The rate that the formula starts from, kept as `base_lr`.
        last_epoch: The last epoch already done. The schedule starts at the one after it.
        verbose: Whether each step prints the new rate.

    >>> class Halving(optimizer.lr.LRScheduler):
    ...     def get_lr(self):
    ...         return self.base_lr * 0.5**self.last_epoch
    >>> schedule = Halving(1.0)
    >>> schedule.step()
    >>> schedule()
    0.5
    """

    _state_checks: ClassVar[dict[str, Callable[[str, Any], Any]]] = {
        "last_epoch": options.position,
        "last_lr": options.rate,
    }

    last_lr = Moving[float]()
    last_epoch = Moving[float]()  # not an integer: step(epoch) takes fractions

    def __init_subclass__(cls) -> None:
        if "step" in vars(cls):
            cls.step = deferred(cls.step)  # type: ignore[method-assign]

    def __init__(
        self, learning_rate: float = 0.1, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.base_lr = self.last_lr = options.rate("learning_rate", learning_rate)
        self.last_epoch = options.count("last_epoch", last_epoch, at_least=-1)
        self.verbose = options.flag("verbose", verbose)
        self._start()

    def _start(self) -> None:
        self.step()

    def __call__(self) -> float:
        """Return the current rate."""
        return self.last_lr

    def get_lr(self) -> float:
        """Return the rate for `self.last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr(self)")

    @deferred
    def step(self, epoch: float | None = None) -> None:
        """Go on to the next epoch, or to the given one. A step that raises changes nothing."""
        before = self.last_epoch
        self.last_epoch = before + 1 if epoch is None else options.position("epoch", epoch)
        try:
            self.last_lr = options.rate("the scheduler's learning rate", float(self.get_lr()))
        except BaseException:
            self.last_epoch = before
            raise
        self._announce()

    def _announce(self) -> None:
        if self.verbose:
            print(f"Epoch {self.last_epoch}: {type(self).__name__} set the rate to {self.last_lr}.")

    def state_keys(self) -> None:
        """Set `self.keys` to the names of the attributes that make up the state."""
        self.keys = list(self._state_checks)

    def state_dict(self) -> dict[str, Any]:
        """Return the attributes that `state_keys` names."""
        self.state_keys()
        return {key: getattr(self, key) for key in self.keys}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned. A state that is refused changes nothing."""
        vars(self).update(self._checked_state(state_dict))

    def _checked_state(self, given: Any, *nested: str) -> dict[str, Any]:
        self.state_keys()
        expected = [*self.keys, *nested]
        if not isinstance(given, Mapping) or set(given) != set(expected):
            raise ValueError(f"the state of {type(self).__name__} has {expected}, got {given!r}")
        checks = self._state_checks
        try:
            return {k: checks[k](k, given[k]) if k in checks else given[k] for k in self.keys}
        except TypeError as error:
            raise ValueError(f"in the state of {type(self).__name__}, {error}") from None
