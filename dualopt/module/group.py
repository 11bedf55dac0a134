"""A network's replicas at work on one batch: forward, backward, and what can be read after."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from dualopt.eager import generator
from dualopt.eager.ops.creation import host_array, zeros_like
from dualopt.eager.ops.transfer import to
from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Tensor
from dualopt.io import DataDesc
from dualopt.kernels.codecs.noise import derive
from dualopt.kernels.dtypes import FLOATS
from dualopt.module.copies import Copies
from dualopt.module.replica import Replica
from dualopt.module.samples import Deal, joined, part, total
from dualopt.module.updater import Updater
from dualopt.module.weights import Weights
from dualopt.nn.layer import Layer
from dualopt.parallel.reducer import Weighing

Described = Sequence[tuple[DataDesc, Any]]


class Group:
    """The replicas of one network in this process."""

    def __init__(self, network: Layer, loss: Any, weights: Weights) -> None:
        self._copies = Copies(network, loss, weights)
        self.weights = weights
        self.deal: Deal | None = None
        self.weighing: Weighing | None = None
        """How the gradients of the last batch add up, once it has any."""
        self._descs: list[DataDesc] = []
        self._scale = 1.0

    @property
    def _replicas(self) -> list[Replica]:
        return self._copies.replicas

    @property
    def _busy(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.outputs]

    @property
    def changed(self) -> bool:
        """Whether the network or the loss holds anything else than at the last batch."""
        return self._copies.changed

    @property
    def has_loss(self) -> bool:
        """Whether each replica with samples has computed a loss."""
        return all(replica.loss is not None for replica in self._busy)

    def _generators(self, updater: Updater | None) -> Iterator[AbstractContextManager[None]]:
        """Give each replica its own random generator, the same as it would have as an MPI rank."""
        count = len(self._replicas)
        if count == 1 and (updater is None or updater.world is None):
            return iter([nullcontext()])
        (key,), first = generator.current().keys(1), 0 if updater is None else updater.first
        seeds = (derive(key, number) for number in range(first, first + count))
        return (generator.replaying({"seed": seed, "draws": 0}) for seed in seeds)

    def forward(
        self,
        deal: Deal,
        inputs: tuple[Described, Described, Described],
        updater: Updater | None,
        fixed: Sequence[str],
        *,
        inputs_need_grad: bool,
        training: bool,
        **options: bool,
    ) -> None:
        """Run each replica that has samples, on its part of the data, the states and the labels."""
        self.deal = self.weighing = None
        for replica in self._replicas:
            replica.forget()
        count = len(self._replicas)
        averaging = count > 1 or (updater is not None and updater.world is not None)
        self._copies.follow(training=training, averaging=averaging)
        draws: Iterable[AbstractContextManager[None]] = (
            self._generators(updater) if training else [nullcontext()] * count
        )
        for replica, own, span, drawing in zip(
            self._replicas, self.weights.replicas, deal.spans, draws, strict=True
        ):
            if span.stop > span.start:
                data, states, labels = (
                    [part(x, d.batch_axis, span, d.dtype, replica.device) for d, x in kind]  # type: ignore[arg-type]
                    for kind in inputs
                )
                for tensor in data:
                    tensor.stop_gradient = not (inputs_need_grad and tensor.dtype in FLOATS)
                with drawing:
                    replica.forward([*data, *states], labels, [own[n] for n in fixed], **options)
        self._copies.settle(averaging=averaging)
        self.deal, self._descs = deal, [desc for desc, _ in inputs[0]]

    def backward(self, out_grads: Sequence[Any] | None, scale: Tensor | None) -> None:
        """Find each replica's gradients."""
        assert self.deal is not None
        busy, seeds = self._busy, []
        for given, parts in zip(out_grads or (), self.outputs(), strict=bool(out_grads and busy)):
            seeds.append(
                self.deal.like(given if isinstance(given, Tensor) else host_array(given), parts)
            )
        for at, replica in enumerate(busy):
            replica.backward(None if out_grads is None else [parts[at] for parts in seeds], scale)
        self.weighing = "batch" if out_grads is None else "sum"
        self._scale = 1.0 if scale is None else scale.clone()

    def gradients(self) -> list[dict[str, Tensor]]:
        """Return each replica's gradients by name."""
        names, by_replica = self.weights.names, []
        for replica in self._replicas:
            own: dict[str, Tensor] = {}
            for leaf, gradient in replica.gradients.items():
                # A loss that holds the network itself reaches the first replica's tensors.
                if (name := names.get(leaf)) is not None:
                    own[name] = own[name] + gradient if name in own else gradient
            by_replica.append(own)
        return by_replica

    def outputs(self) -> list[list[Tensor]]:
        """Return each output's parts, from the replicas that have samples."""
        by_output = zip(*(replica.outputs for replica in self._busy), strict=True)
        return [[tensor.detach() for tensor in parts] for parts in by_output]

    def _of_whole_batch(self, gradient: Tensor, replica: Replica) -> Tensor:
        """Return a replica's gradient as its term in that of this process's whole batch."""
        assert self.deal is not None
        samples = self.deal.samples
        share = (
            samples[self._replicas.index(replica)] / sum(samples) if self.weighing == "batch" else 1
        )
        scale = to(self._scale, gradient.place) if isinstance(self._scale, Tensor) else self._scale
        return (gradient * share / scale).astype(gradient.dtype)

    def input_gradients(self, *, merged: bool) -> list[Any]:
        """Return the gradient of each data input, or its parts. That of integers is zeros."""
        assert self.deal is not None
        found: list[Any] = []
        for at, desc in enumerate(self._descs if self._busy else ()):
            parts = [
                self._of_whole_batch(r.gradients[x], r)
                if (x := r.inputs[at]) in r.gradients
                else zeros_like(x)
                for r in self._busy
            ]
            if not merged:
                found.append(parts)
            elif desc.batch_axis is None:
                found.append(total(parts))
            else:
                found.append(self.deal.whole(parts, self.deal.size, desc.batch_axis))
        return found

    def watched(self, matches: Callable[[str], object]) -> Iterator[tuple[str, Tensor]]:
        """Yield the layers' outputs, the weights and the gradients whose names match."""
        for calls in zip(*(replica.seen for replica in self._busy), strict=False):
            if matches(name := calls[0][0]) and self.deal is not None:
                parts = [tensor for _, tensor in calls]
                axis = self.deal.axis_of(parts)
                if (
                    not parts[0].ndim
                    or len({p._shape[:axis] + p._shape[axis + 1 :] for p in parts}) > 1
                ):
                    parts, axis = [p.reshape([-1]) for p in parts], 0
                yield name, joined(parts, axis)
        gradients = list(zip(self.gradients(), self._replicas, strict=True))
        for name, tensor in self.weights.replicas[0].items():
            if matches(name):
                yield name, tensor.detach()
            if isinstance(tensor, Parameter) and matches(f"{name}_grad"):
                terms = [self._of_whole_batch(own[name], r) for own, r in gradients if name in own]
                if terms:
                    yield f"{name}_grad", total(terms)
