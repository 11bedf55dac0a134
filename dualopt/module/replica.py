"""One replica: a network and its loss as static programs, and what its last batch left."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dualopt.eager import autodiff
from dualopt.eager.hooks import hooks_of, run_leaf_hooks
from dualopt.eager.ops.creation import ones_like
from dualopt.eager.ops.transfer import to
from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import Walk, no_grad, tracked
from dualopt.jit.function import StaticFunction
from dualopt.kernels.device import Device
from dualopt.kernels.places import making_on
from dualopt.nn.layer import Layer, observing


def as_tensors(result: Any) -> list[Tensor]:
    """Return the tensors in what a layer returned."""
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in as_tensors(item)]
    return [result] if isinstance(result, Tensor) else []


def _bare(tensors: Sequence[Tensor]) -> Any:
    return tensors[0] if len(tensors) == 1 else list(tensors)


@contextmanager
def _frozen(parameters: Sequence[Tensor]) -> Iterator[None]:
    thawed = [parameter for parameter in parameters if not parameter.stop_gradient]
    for parameter in thawed:
        parameter.stop_gradient = True
    try:
        yield
    finally:
        for parameter in thawed:
            parameter.stop_gradient = False


class Replica:
    """Runs a network on its samples of each batch."""

    def __init__(self, network: Layer, loss: Callable[..., Tensor] | None, device: Device) -> None:
        def compute(inputs: list[Tensor], labels: list[Tensor]) -> tuple[list[Tensor], Any]:
            if not (outputs := as_tensors(result := network(*inputs))):
                raise TypeError(
                    f"the network must return a tensor or a list of them, got {result!r}"
                )
            if loss is None or not labels:
                return outputs, None
            value = loss(_bare(outputs), _bare(labels))
            if not isinstance(value, Tensor) or value.size != 1:
                raise ValueError("the loss must return one number, the mean over the batch")
            return outputs, value

        self.network, self.device = network, device
        self._compute, self._program = compute, StaticFunction(compute)
        self.forget()

    def forget(self) -> None:
        """Let go of the last batch, whose buffers then serve the next."""
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.loss: Tensor | None = None
        self.gradients: dict[Tensor, Tensor] = {}
        self.seen: list[tuple[str, Tensor]] = []

    def forward(
        self,
        inputs: list[Tensor],
        labels: list[Tensor],
        fixed: Sequence[Tensor],
        *,
        tracking: bool,
        watched: bool,
    ) -> None:
        """Run the network. When it is `watched`, run it eagerly, and keep each layer's outputs."""
        with making_on(self.device), _frozen(fixed), tracked(tracking):
            run = self._watch if watched else self._program
            self.outputs, self.loss = run(inputs, labels)
        self.inputs = inputs

    def _watch(self, inputs: list[Tensor], labels: list[Tensor]) -> Any:
        paths = {id(layer): path for path, layer in self.network.named_sublayers(include_self=True)}

        def keep(layer: Layer, result: Any) -> None:
            tensors = as_tensors(result) if id(layer) in paths else []
            for at, tensor in enumerate(tensors):
                name = f"{paths[id(layer)]}_output{at if len(tensors) > 1 else ''}".lstrip("_")
                if tensor._device is not None:  # in a to_static function, a layer has no values
                    self.seen.append((name, tensor.detach()))

        with observing(keep):
            return self._compute(inputs, labels)

    def backward(self, out_grads: Sequence[Tensor] | None, scale: Tensor | None) -> None:
        """Find the gradients of the loss, or those that the outputs' gradients give."""
        if out_grads is None:
            assert self.loss is not None
            seeds = [(self.loss, ones_like(self.loss))]
        else:
            seeds = list(zip(self.outputs, out_grads, strict=False))
        found: dict[Tensor, Tensor] = {}

        def add(leaf: Tensor, gradient: Tensor) -> None:
            found[leaf] = found[leaf] + gradient if leaf in found else gradient

        with making_on(self.device), no_grad():
            if scale is not None:
                seeds = [(t, (g * to(scale, self.device.place)).astype(g.dtype)) for t, g in seeds]
            autodiff.propagate([seed for seed in seeds if not seed[0].stop_gradient], add)
            if any(hooks_of(leaf) for leaf in found if isinstance(leaf, Parameter)):
                raise RuntimeError(
                    "a Module does not call the gradient hooks of parameters, since each replica "
                    "has only a part of the gradient. Give the optimizer a callable grad_clip."
                )
            with autodiff.walking_as(Walk()):
                run_leaf_hooks(found)
        self.gradients = found
