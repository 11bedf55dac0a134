"""The module: a network bound to its inputs, on one replica for each context."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from dualopt.amp.scaler import GradScaler
from dualopt.checkpoint.files import load_onto
from dualopt.eager.arguments import checked
from dualopt.eager.dispatch import EAGER, mode
from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Tensor
from dualopt.io import DataBatch, DataDesc
from dualopt.kernels.caller import users_frame
from dualopt.kernels.cpu.device import CPU
from dualopt.kernels.dtypes import FLOAT64
from dualopt.kernels.places import PlaceLike, device_at
from dualopt.kvstore.store import KVStore
from dualopt.metric.running import EvalMetric
from dualopt.module.base import BaseModule
from dualopt.module.group import Group
from dualopt.module.inputs import Inputs, States, count_samples, described
from dualopt.module.monitor import Monitor
from dualopt.module.resuming import Prefix, checkpoint_path
from dualopt.module.samples import Deal, part, samples_along
from dualopt.module.updater import Updater, optimizer_from, store_from
from dualopt.module.weights import Weights
from dualopt.nn.initializer import Initializer
from dualopt.nn.layer import Layer
from dualopt.optimizer.base import Optimizer
from dualopt.options import Number, one_of


def _names(given: Sequence[str] | None, what: str) -> list[str]:
    if not isinstance(given, list | tuple | None) or not all(
        isinstance(n, str) for n in given or ()
    ):
        raise TypeError(f"{what} must be a list of names, got {given!r}")
    return list(given or ())


def _ignored(call: str, flag: str) -> None:
    message = f"{call} was done already, so this call is ignored. Pass {flag}=True to do it again."
    warnings.warn(message, stacklevel=users_frame()[1])


class Module(BaseModule):
    """Trains a network on several replicas, as one device would on the whole batch.

    Args:
        network: Is called with the data and then the states. It is the first replica, so it moves
            to the first context, and always holds the current weights.
        loss: `loss(outputs, labels)` gives the batch's mean. Each is a list, or a bare tensor
            where there is one. Without a loss, `backward` needs the outputs' gradients.
        context: A device or a list of them. "cpu:N" is the host, for any N.
        work_load_list: Each context's share of a batch's samples, in proportion.
        fixed_param_names: Parameters that are not trained, by their keys in the state dict.
        state_names: Inputs that `set_states` sets, not the batch.

    >>> x = np.random.default_rng(0).standard_normal((64, 2), "float32")
    >>> batches = dualopt.io.NDArrayIter(x, (x[:, 0] > 0).astype("int64"), 16)
    >>> two = ["cpu:0", "cpu:1"]
    >>> module = dualopt.module.Module(nn.Linear(2, 2), nn.CrossEntropyLoss(), context=two)
    >>> module.fit(batches, optimizer="adam", optimizer_params={"learning_rate": 0.1}, num_epoch=20)
    >>> module.score(batches, "acc")[0][1] > 0.9
    True
    """

    def __init__(
        self,
        network: Layer,
        loss: Callable[..., Tensor] | None = None,
        data_names: Sequence[str] = ("data",),
        label_names: Sequence[str] | None = ("label",),
        context: PlaceLike | Sequence[PlaceLike] = "cpu",
        work_load_list: Sequence[float] | None = None,
        fixed_param_names: Sequence[str] | None = None,
        state_names: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(network, Layer) or not (loss is None or callable(loss)):
            raise TypeError(
                f"a Module takes a Layer and a loss function, got {network!r}, {loss!r}"
            )
        self.network, self._loss = network, loss
        self.data_names = _names(data_names, "data_names")
        self.label_names = _names(label_names, "label_names")
        self._states = States(_names(state_names, "state_names"))
        if len({*self.data_names, *self._states.names}) < len(data_names) + len(self._states.names):
            raise ValueError(
                "data_names and state_names must all differ, got "
                f"{[*self.data_names, *self._states.names]}"
            )
        places: Any = context if isinstance(context, list | tuple) else [context]
        self._devices = list(map(device_at, places))
        loads = [1] * len(places) if work_load_list is None else work_load_list
        self._loads = [float(Number(at_least=0).checked("a work load", load)) for load in loads]
        if len(loads) != len(places) or not sum(self._loads):
            raise ValueError(
                f"work_load_list must have one number for each of the {len(places)} contexts, and "
                f"not all 0, got {loads}"
            )
        self._fixed_names = _names(fixed_param_names, "fixed_param_names")
        self._group: Group | None = None
        self._monitor: Monitor | None = None
        self._preloaded_params = self._borrows = False
        self._preloaded_states: Any = None
        self._tracked = self.for_training = self.inputs_need_grad = False

    @classmethod
    @checked
    def load(
        cls, prefix: Prefix, epoch: int, load_optimizer_states: bool = False, **kwargs: Any
    ) -> Self:
        """Return `Module(**kwargs)` with the weights of `save_checkpoint`. A file holds no network.

        Args:
            load_optimizer_states: Whether `init_optimizer` is to load the saved state.
        """
        module = cls(**kwargs)
        if load_optimizer_states:
            module._preloaded_states = load_onto(checkpoint_path(prefix, epoch, "states"), CPU)
        module.network.set_state_dict(load_onto(checkpoint_path(prefix, epoch, "params"), CPU))
        module._preloaded_params = True
        return module

    @property
    def binded(self) -> bool:
        return self._group is not None

    @property
    def params_initialized(self) -> bool:
        return self._group is not None and self._group.weights.initialized

    @property
    def data_shapes(self) -> list[DataDesc]:
        """The descriptions of the data, as it was bound or as the last batch had it."""
        self._bound("data_shapes")
        return list(self._data.descs)

    @property
    def label_shapes(self) -> list[DataDesc]:
        """The descriptions of the labels."""
        self._bound("label_shapes")
        return list(self._labels.descs)

    def _bound(self, call: str) -> Group:
        if self._group is None:
            raise RuntimeError(f"call bind before {call}")
        if mode.get() is not EAGER:
            raise RuntimeError("a Module records its own programs: call it in eager mode")
        return self._group

    def _ready(self, call: str) -> Group:
        if not (group := self._bound(call)).weights.initialized:
            raise RuntimeError(f"call init_params or set_params before {call}")
        return group

    def _ran(self, call: str) -> tuple[Group, Deal]:
        if (group := self._ready(call)).deal is None:
            raise RuntimeError(f"call forward before {call}")
        return group, group.deal

    def _shaped(
        self, data_shapes: Any, label_shapes: Any
    ) -> tuple[Inputs, Inputs, dict[str, DataDesc]]:
        wide = any(parameter.dtype == FLOAT64 for parameter in self.network.parameters())
        data, labels = (
            Inputs("data", self.data_names, wide),
            Inputs("label", self.label_names, wide),
        )
        given = described(data_shapes, "data_shapes")
        states = {name: given.pop(name) for name in self._states.names if name in given}
        data.descs = data.ordered(given)
        if self.label_names:
            labels.descs = labels.ordered(described(label_shapes or [], "label_shapes"))
        count_samples([*data.descs, *labels.descs])
        return data, labels, states

    def _group_on(self, other: Module | None) -> Group:
        if other is None:
            # A lone replica trains on with new buffers, so they need not cost it its optimizer.
            updater = self._updater
            alone = len(self._devices) == 1 and updater is not None and updater.world is None
            if self._group is not None and not self._group.weights.outdated(buffers=not alone):
                return self._group
            weights = Weights(self.network, self._devices, initialized=self.params_initialized)
            return Group(self.network, self._loss, weights)
        if not isinstance(other, Module) or other._devices != self._devices:
            raise ValueError("shared_module must be another Module on the same contexts")
        return Group(self.network, self._loss, other._bound("sharing a module").weights)

    def _take(self, group: Group) -> None:
        named = dict(self.network.named_parameters(remove_duplicate=False))
        self._fixed = [group.weights.names[named[n]] for n in self._fixed_names if n in named]
        if self._group is not None and self._group.weights is not group.weights:
            self._updater = None
        group.weights.initialized |= self._preloaded_params
        self._group = group

    def _adopt_new_tensors(self) -> None:
        """Replicate the network's tensors anew if it has others by now, unless it borrows them."""
        if not self._borrows:
            self._take(self._group_on(None))

    @checked
    def bind(
        self,
        data_shapes: Sequence[Any],
        label_shapes: Sequence[Any] | None = None,
        for_training: bool = True,
        inputs_need_grad: bool = False,
        force_rebind: bool = False,
        shared_module: Module | None = None,
        grad_req: str = "write",
    ) -> None:
        """Describe the inputs, and make the replicas.

        Args:
            data_shapes: `(name, shape)` pairs or `DataDesc`s of the data, and of any states.
            inputs_need_grad: Whether `backward` also finds what `get_input_grads` returns.
            shared_module: A bound module. This network's tensors are replaced by its tensors of the
                same names, and its optimizer, if it has one, is borrowed.
            grad_req: With "add", each `backward` adds to the gradient until the next `update`.
                With "null", parameters get none.
        """
        if self.binded and not force_rebind:
            return _ignored("bind", "force_rebind")
        one_of("grad_req", grad_req, "write", "add", "null")
        if inputs_need_grad and not for_training:
            raise ValueError("inputs_need_grad=True needs for_training=True")
        named = dict(self.network.named_parameters(remove_duplicate=False))
        if shared_module is None and (unknown := set(self._fixed_names) - set(named)):
            raise ValueError(f"the network has no parameter {min(unknown)!r}; it has {list(named)}")
        data, labels, states = self._shaped(data_shapes, label_shapes)
        before = self._group
        self._take(self._group_on(shared_module))
        self._borrows = shared_module is not None or (self._borrows and self._group is before)
        self._data, self._labels, self._grad_req = data, labels, grad_req
        self._states.descs |= states
        self.for_training, self.inputs_need_grad = bool(for_training), bool(inputs_need_grad)
        if shared_module is not None:
            self._updater = shared_module._updater
        return None

    def reshape(
        self, data_shapes: Sequence[Any], label_shapes: Sequence[Any] | None = None
    ) -> None:
        """Describe the inputs anew. `forward` does so by itself for a batch of another shape."""
        self._bound("reshape")
        self._data, self._labels, states = self._shaped(data_shapes, label_shapes)
        self._states.descs |= states

    @checked
    def init_params(
        self,
        initializer: Initializer | None = None,
        arg_params: Mapping[str, Any] | None = None,
        aux_params: Mapping[str, Any] | None = None,
        allow_missing: bool = False,
        force_init: bool = False,
        allow_extra: bool = False,
    ) -> None:
        """Set the first weights, all or none. What no argument covers keeps the network's values.

        Args:
            initializer: Fills each parameter of two or more axes that `arg_params` lacks.
            arg_params, aux_params: Parameters and buffers, by their keys in the state dict.
        """
        weights, given = self._bound("init_params").weights, (arg_params, aux_params)
        if weights.initialized and not force_init:
            if (initializer, *given) != (None,) * 3:
                _ignored("init_params", "force_init")
            return
        weights.load(initializer, given, allow_missing=allow_missing, allow_extra=allow_extra)
        if self._updater is not None:
            self._updater.broadcast()

    def get_params(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the parameters and the buffers: the network's own, which go on changing."""
        return self._ready("get_params").weights.split()

    @checked
    def init_optimizer(
        self,
        kvstore: KVStore | str | None = "local",
        optimizer: Optimizer | str = "sgd",
        optimizer_params: Any = None,
        force_init: bool = False,
        *,
        update_on_kvstore: bool | None = None,
        scaler: GradScaler | None = None,
    ) -> None:
        """Choose the optimizer and the store.

        Args:
            kvstore: A store, None, or a store's kind. One device gets a store only for "dist_sync".
            optimizer: An optimizer, with the network's parameters or with none; or a class's name
                in lower case, whose keyword arguments are `optimizer_params`, at the rate 0.01.
            update_on_kvstore: Whether the store updates, which on "dist_sync" shards the state, or
                each replica updates itself. The bits are the same. By default the store does,
                unless it is "local" and a parameter has more than 2**24 values.
            scaler: Scales the loss, and has `update` skip a step whose summed gradient overflowed.
        """
        self._ready("init_optimizer")
        if self._updater is not None and not force_init:
            return _ignored("init_optimizer", "force_init")
        self._adopt_new_tensors()
        weights = self._ready("init_optimizer").weights
        weights.check_members(self.network, buffers=False)
        made = optimizer_from(optimizer, optimizer_params)
        store, on_store = store_from(kvstore, weights, update_on_kvstore)
        if not any(group["params"] for group in made.param_groups):
            named = weights.replicas[0].items()
            own = [(n, p) for n, p in named if isinstance(p, Parameter) and p.is_floating_point()]
            made.add_param_group({"params": own})
        if self._preloaded_states is not None:
            made.set_state_dict(self._preloaded_states)
        self._updater = Updater(made, weights, store, on_store, scaler)
        self._preloaded_states = None
        return None

    def borrow_optimizer(self, shared_module: Module) -> None:
        """Share another module's optimizer, state and store, and so its weights, by their names."""
        group, updater = self._bound("borrow_optimizer"), shared_module._optimizing("lending it")
        if group.weights is not shared_module._bound("borrow_optimizer").weights:
            self._take(self._group_on(shared_module))
            self._borrows = True
        self._updater = updater

    @checked
    def forward(self, data_batch: DataBatch, is_train: bool | None = None) -> None:
        """Run the network. In training, padding samples are left out, and their outputs are zeros.

        Args:
            is_train: Whether dropout drops and `backward` may follow; by default, `for_training`.
        """
        self._ready("forward")
        if not hasattr(data_batch, "data") or hasattr(data_batch, "dtype"):
            raise TypeError(f"forward takes a DataBatch, got {type(data_batch).__name__}")
        training = self.for_training if is_train is None else bool(is_train)

        def field(name: str) -> Any:
            return getattr(data_batch, name, None)

        data = self._data.read(data_batch.data, field("provide_data"))
        labels = self._labels.read(field("label"), field("provide_label"))
        size, axis = count_samples([desc for desc, _ in (*data, *labels)])
        if (pad := field("pad") or 0) not in range(size + 1):
            raise ValueError(f"pad must be from 0 to the batch's {size} samples, got {pad!r}")
        deal = Deal.of(size, size - pad, size - pad if training else size, axis, self._loads)
        self._run(deal, (data, self._states.read(size), labels if training else []), training)
        self._given_labels, self._provided_labels = field("label"), field("provide_label")
        self._data.descs = [desc for desc, _ in data]
        self._labels.descs = [desc for desc, _ in labels] or self._labels.descs

    def _run(self, deal: Deal, inputs: Any, training: bool) -> None:
        if self._updater is None and self._ready("forward").changed:
            self._adopt_new_tensors()
        group, monitor = self._ready("forward"), self._monitor
        every = [n for n, t in group.weights.replicas[0].items() if isinstance(t, Parameter)]
        self._tracked = training and self.for_training
        group.forward(
            deal,
            inputs,
            self._updater,
            every if self._grad_req == "null" else self._fixed,
            inputs_need_grad=self.inputs_need_grad and self._tracked,
            training=training,
            tracking=self._tracked,
            watched=monitor is not None and monitor.activated,
        )
        if monitor is not None and monitor.activated:
            monitor._source = group.watched

    def _forward_without_samples(self) -> None:
        self._run(Deal.of(0, 0, 0, 0, self._loads), ([], [], []), True)

    def backward(self, out_grads: Any = None) -> None:
        """Find the gradients of the loss, or from `out_grads`, a gradient for each whole output."""
        group, deal = self._ran("backward")
        if not self._tracked:
            raise RuntimeError(
                "call bind(for_training=True) and forward(is_train=True) before backward"
            )
        if out_grads is None and not group.has_loss:
            raise RuntimeError("backward needs out_grads, or a loss and a batch with labels")
        if out_grads is not None:
            out_grads = out_grads if isinstance(out_grads, list | tuple) else [out_grads]
            if len(out_grads) != (count := len(group.outputs())) and count:
                raise ValueError(f"{count} outputs need as many gradients, got {len(out_grads)}")
        updater = self._optimizing("backward") if self._grad_req == "add" else self._updater
        group.backward(out_grads, None if updater is None else updater.scale)
        if self._grad_req == "add" and updater is not None and group.weighing is not None:
            updater.add(group.gradients(), deal.samples, group.weighing)

    def update(self) -> None:
        """Step once, on the replicas' gradients weighted by samples, and average the buffers."""
        updater = self._optimizing("update")
        group, deal = self._ran("update")
        if self._grad_req == "null":
            raise RuntimeError(
                "update needs gradients, but the module was bound with grad_req='null'"
            )
        if group.weighing is None or not self._tracked:
            raise RuntimeError("call forward and backward before update")
        updater.step(
            None if self._grad_req == "add" else group.gradients(), deal.samples, group.weighing
        )
        self._tracked = False

    @checked
    def get_outputs(self, merge_multi_context: bool = True) -> list[Any]:
        """Return each output, or for each a list with the part of each replica that had samples."""
        group, deal = self._ran("get_outputs")
        return [deal.whole(p, deal.size) if merge_multi_context else p for p in group.outputs()]

    def _real_outputs(self) -> tuple[list[Tensor], list[int]]:
        group, deal = self._ran("get_outputs")
        by_output = group.outputs() if deal.real else []
        return [deal.whole(p, deal.real) for p in by_output], list(map(deal.axis_of, by_output))

    @checked
    def get_input_grads(self, merge_multi_context: bool = True) -> list[Any]:
        """Return the gradient of each data input, as `get_outputs` does outputs."""
        group, _ = self._ran("get_input_grads")
        if not self.inputs_need_grad or group.weighing is None:
            raise RuntimeError(
                "call bind(inputs_need_grad=True) and backward before get_input_grads"
            )
        return group.input_gradients(merged=merge_multi_context)

    @checked
    def get_states(self, merge_multi_context: bool = True) -> list[Any]:
        """Return each state, as `get_outputs` does outputs."""
        self._ready("get_states")
        size, axis = count_samples(self._data.descs)
        states = self._states.read(size)
        if merge_multi_context:
            return [tensor.clone() for _, tensor in states]
        places = list(
            zip(Deal.of(size, size, size, axis, self._loads).spans, self._devices, strict=True)
        )
        return [
            [part(t, d.batch_axis, s, t.dtype, device) for s, device in places if s.stop > s.start]
            for d, t in states
        ]

    def set_states(self, states: Sequence[Any] | None = None, value: float | None = None) -> None:
        """Set the states: from a tensor or a list of parts for each, or all to one `value`."""
        self._ready("set_states")
        self._states.set(states, value)

    def update_metric(self, eval_metric: EvalMetric, labels: Sequence[Any]) -> None:
        """Count the last batch, without its padding samples."""
        (_, deal), (outputs, _) = self._ran("update_metric"), self._real_outputs()
        if not isinstance(labels, list | tuple | None):
            raise TypeError(f"labels must be a list of arrays, got {type(labels).__name__}")
        provided = self._provided_labels if labels is self._given_labels else None
        real = [
            array
            if desc.batch_axis is None
            else array[samples_along(desc.batch_axis, slice(deal.real))]
            for desc, array in self._labels.read(labels, provided)
        ]
        if outputs:
            eval_metric.update(real or [label[: deal.real] for label in labels or ()], outputs)

    def install_monitor(self, mon: Monitor) -> None:
        """Have a monitor watch this module's batches."""
        self._bound("install_monitor")
        if not isinstance(mon, Monitor):
            raise TypeError(f"install_monitor takes a Monitor, got {mon!r}")
        self._monitor = mon
