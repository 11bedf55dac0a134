"""Recording a forward pass for a file: in evaluation, and with its gradient's paths intact."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from dualopt.eager import capturing
from dualopt.eager.dispatch import in_mode
from dualopt.eager.op import Op
from dualopt.eager.ops.operands import as_tensor
from dualopt.eager.ops.training import ALIAS
from dualopt.eager.parameter import Parameter
from dualopt.eager.shapes import FreeDim, Spec
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import is_grad_enabled
from dualopt.graph.drafts import Draft
from dualopt.graph.nests import mapped
from dualopt.graph.recording import data
from dualopt.graph.spec import InputSpec
from dualopt.graph.variable import Variable, source_of
from dualopt.jit.recorder import Capturer
from dualopt.kernels.device import Device
from dualopt.kernels.dtypes import FLOATS
from dualopt.nn.layer import Layer, watching_layers

_FOR_NOW: Any = 1
"""The `stop_gradient` of a variable that only frozen tensors lead to. It is true, but is not the
`True` of `detach()` or of an assignment: once those are unfrozen, a gradient flows through it."""


_Made = TypeVar("_Made", bound=Tensor)


def _fresh(variable: _Made) -> _Made:
    variable.stop_gradient = _FOR_NOW
    return variable


class Exporter(Capturer):
    """Records a call. An op keeps no trace of `detach()`, `stop_gradient` or `no_grad()`, so this
    puts an `alias`, which has no gradient, wherever they stop one."""

    is_for_file = True

    def __init__(self) -> None:
        super().__init__({})
        self.reads = self._reads
        self.dropped: list[tuple[str, Tensor]] = []
        """The tensors that the call replaced, each with the attribute that held it."""
        self._met: dict[int, Layer] = {}
        self._switching = False
        self._constant: set[Tensor] = set()
        self._passing: set[Tensor] = set()

    def _reads(self, itself: object, name: str) -> None:
        """Put each layer that the call meets into evaluation, before it looks at itself."""
        if isinstance(itself, Layer) and id(itself) not in self._met:
            self._met[id(itself)] = itself
            if not self._switching and itself.training:
                self._switch(itself)
        self.attributes.reads(itself, name)

    def _switch(self, layer: Layer) -> None:
        """Call `eval()` as the user would: on this layer, and not again on those below it."""
        self._switching, before = True, len(self.main._instructions)
        try:
            layer.eval()
        finally:
            self._switching = False
        if any(step.targets for step in self.main._instructions[before:]):
            raise ValueError(
                f"{type(layer).__name__}.eval() writes to a tensor, which the saved layer would do "
                "again in each call. Call eval() before jit.save."
            )

    def _may_need_gradient(self, x: Tensor) -> bool:
        if isinstance(x, Variable):
            return x._dtype in FLOATS and x._source not in self._constant
        return x._dtype in FLOATS and (x._memory.holds_parameter or not x.stop_gradient)

    def _stops_gradient(self, x: Tensor) -> bool:
        frozen_outside = isinstance(x, Parameter) and self.frozen_before.get(x, False)
        return not is_grad_enabled() or (x.stop_gradient is True and not frozen_outside)

    def _as_used(self, x: Tensor) -> Tensor:
        if not self._may_need_gradient(x):
            return x
        if not self._stops_gradient(x):
            self._passing.add(x)
            return x
        self._constant.update(aliases := super().run_all(ALIAS, [x], {}, None))
        return aliases[0]

    def run_all(
        self, op: Op, inputs: Sequence[Tensor], attrs: dict[str, Any], on: Device | None
    ) -> tuple[Tensor, ...]:
        if op.evaluated is not None and (evaluated := op.evaluated(**attrs))[0] is op:
            attrs = evaluated[1]  # without the choices that hold for this process alone
        differentiable = op.gradient is not None or op.gradients is not None
        inputs = list(map(self._as_used, inputs)) if differentiable else inputs
        results = super().run_all(op, inputs, attrs, on)
        if not (differentiable and any(map(self._may_need_gradient, inputs))):
            self._constant.update(results)
        return tuple(map(_fresh, results))

    def arguments(self, specs: Sequence[Spec]) -> list[Variable]:
        return list(map(_fresh, super().arguments(specs)))

    def control(self, *args: Any, **kwargs: Any) -> tuple[Variable, ...]:
        return tuple(map(_fresh, super().control(*args, **kwargs)))

    @contextmanager
    def block(self, *args: Any, **kwargs: Any) -> Iterator[Draft]:
        with super().block(*args, **kwargs) as draft:
            yield draft
            # A loop variable that is passed on as it is takes no copy, unless it gets an alias.
            passed_on = {x for x in draft.arguments if x.stop_gradient is not True}
            draft.results = [x if x in passed_on else self._as_used(x) for x in draft.results]

    def _declared(self, leaf: Any) -> Any:
        if not isinstance(leaf, InputSpec):
            return leaf
        assert leaf.name is not None
        return _fresh(data(leaf.name, leaf.shape, leaf.dtype))

    def _returned(self, leaf: Any) -> Any:
        if isinstance(leaf, FreeDim):
            return as_tensor(leaf)
        return source_of(self._as_used(leaf)) if isinstance(leaf, Tensor) else leaf

    def record(self, function: Callable[[Any], Any], arguments: Any) -> tuple[Any, Any]:
        """Call a function with a feed for each named `InputSpec` in a nest, and leave no change.

        Returns:
            That nest of feeds, and the function's result.
        """
        with in_mode(self):
            try:
                fed = mapped(self._declared, arguments)
                with watching_layers():
                    capturing.watcher.set(self)
                    # It gets containers of its own, which it may change.
                    result = mapped(self._returned, function(mapped(lambda leaf: leaf, fed)))
                self.dropped = list(self.attributes.dropped())
                if is_grad_enabled() and any(map(self._stops_gradient, self._passing)):
                    raise ValueError(
                        "the forward pass sets a tensor's stop_gradient after it has used that "
                        "tensor, which a saved layer would not do. Set it first, or use detach()."
                    )
            finally:
                capturing.watcher.set(None)
                self.attributes.undo()
                for tensor, frozen in self.frozen_before.items():
                    tensor.stop_gradient = frozen
        self.values.check_shared(self.main._backward.written)
        return fed, result
