"""What a call of a captured function owes to `grad` and to gradient hooks, beside running them."""

from collections.abc import Callable, Mapping

from dualopt.eager.hooks import hooks_of, register_hook
from dualopt.eager.tensor import Tensor
from dualopt.graph.hooks import HOOK
from dualopt.graph.instruction import all_steps
from dualopt.jit.attributes import AttributeLog
from dualopt.jit.guards import Guards
from dualopt.jit.recorder import Capturer


class HookDuties:
    """The checks around a run, and the hooks that the function gives to its arguments."""

    def __init__(self, recorder: Capturer, feeds: list[Tensor], *, is_differentiable: bool) -> None:
        self._walked, self._told_apart = recorder.walked, recorder.told_apart
        calls_hooks = any(step.op is HOOK for step in all_steps(recorder.main._instructions))
        self._attributes = recorder.attributes.touched() if calls_hooks else []
        given = feeds if is_differentiable else []
        self._given = [(feed, hook) for feed in given for hook in hooks_of(feed).values()]

    def __bool__(self) -> bool:
        return bool(self._walked or self._told_apart or self._attributes or self._given)

    def begin(self, actual: Mapping[Tensor, Tensor]) -> Callable[[], None]:
        """Check a call's arguments, and return what is to be called once its program has run."""
        for tensor in map(actual.__getitem__, self._walked):
            if hooks_of(tensor) or (tensor._origin is not None and tensor._origin.retains):
                raise RuntimeError(
                    "an argument has a hook or retain_grads(), which a backward pass inside a "
                    "to_static function does not see. Register it inside the function."
                )
        if any(actual[feed] is held for feed, held in self._told_apart):
            raise RuntimeError(
                "this to_static function gets a tensor as an argument and also uses it directly, "
                "so grad() would miss a part of its gradient. Use only the argument."
            )
        log = AttributeLog()
        for attribute in self._attributes:
            log.reads(*attribute)

        def end() -> None:
            if (broken := Guards(log.guards).broken()) is not None:
                raise RuntimeError(
                    f"a hook changed {broken.what}, which this to_static function uses too. The "
                    "call has run without seeing that change. Use retain_grads() and .grad instead."
                )
            for feed, hook in self._given:
                register_hook(actual[feed], hook)

        return end
