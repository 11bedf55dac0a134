"""The base of all learning-rate schedules."""

from collections.abc import Mapping
from typing import Any

from dualopt.optimizer.declarations import RATE


class LRScheduler:
    """A rate that changes with each call of `step()`. A subclass defines `get_lr`.

    >>> class Halving(optimizer.lr.LRScheduler):
    ...     def get_lr(self):
    ...         return self.base_lr * 0.5**self.last_epoch
    >>> schedule = Halving(1.0)
    >>> schedule.step()
    >>> schedule()
    0.5
    """

    def __init__(
        self, learning_rate: float = 0.1, last_epoch: int = -1, verbose: bool = False
    ) -> None:
        self.base_lr = self.last_lr = float(RATE.checked("learning_rate", learning_rate))
        self.last_epoch = last_epoch
        self.verbose = verbose
        self.step()

    def __call__(self) -> float:
        """Return the current rate."""
        return self.last_lr

    def get_lr(self) -> float:
        """Return the rate for `self.last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr(self)")

    def step(self, epoch: int | None = None) -> None:
        """Go on to the next epoch, or to the given one."""
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self.last_lr = self.get_lr()
        if self.verbose:
            print(f"Epoch {self.last_epoch}: {type(self).__name__} set the rate to {self.last_lr}.")

    def state_keys(self) -> None:
        """Set `self.keys` to the names of the attributes that make up the state."""
        self.keys = ["last_epoch", "last_lr"]

    def state_dict(self) -> dict[str, Any]:
        """Return the attributes that `state_keys` names."""
        self.state_keys()
        return {key: getattr(self, key) for key in self.keys}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned."""
        self.state_keys()
        if not isinstance(state_dict, Mapping) or set(state_dict) != set(self.keys):
            raise ValueError(
                f"the state of {type(self).__name__} has {self.keys}, got {state_dict!r}"
            )
        RATE.checked("last_lr", state_dict["last_lr"])
        vars(self).update(state_dict)
