"""A module for each kind of batch, all with the same weights, optimizer and states."""

from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from typing import Any

from dualopt.eager.arguments import checked
from dualopt.eager.tensor import Tensor
from dualopt.io import DataBatch
from dualopt.kernels.places import PlaceLike
from dualopt.module.base import BaseModule
from dualopt.module.inputs import shapes_in
from dualopt.module.module import Module
from dualopt.nn.layer import Layer


def _on_default(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(self: "BucketingModule", *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self._default, *args, **kwargs)
        finally:
            self._share()

    return call


def _on_current(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(self: "BucketingModule", *args: Any, **kwargs: Any) -> Any:
        return method(self._current, *args, **kwargs)

    return call


class BucketingModule(BaseModule):
    """Has the calls of `Module`, and runs each batch on the network of its `bucket_key`.

    Args:
        sym_gen: Given a key, it returns `(network, data_names, label_names)`. It is called once for
            each key. The networks' tensors are replaced by the default bucket's of the same names,
            so that one must have them all.
        default_bucket_key: The key that `bind` describes, and that a batch without a key has.
        options: `loss`, and the other keyword arguments of `Module`.
    """

    def __init__(
        self,
        sym_gen: Callable[[Any], tuple[Layer, Sequence[str], Sequence[str] | None]],
        default_bucket_key: Hashable,
        context: PlaceLike | Sequence[PlaceLike] = "cpu",
        **options: Any,
    ) -> None:
        self._generate, self._options = sym_gen, {"context": context, **options}
        self.default_bucket_key = default_bucket_key
        self._default = self._current = self._made(default_bucket_key)
        self._buckets = {default_bucket_key: self._default}
        self.network = self._default.network
        self.data_names, self.label_names = self._default.data_names, self._default.label_names

    def _made(self, key: Hashable) -> Module:
        made = self._generate(key)
        if not isinstance(made, tuple) or len(made) != 3:
            raise TypeError(f"sym_gen must return (network, data_names, label_names), got {made!r}")
        return Module(made[0], data_names=made[1], label_names=made[2], **self._options)

    def _share(self) -> None:
        default = self._default
        self._updater = default._updater
        for module in self._buckets.values():
            module._states, module._monitor = default._states, default._monitor
            module._updater = default._updater

    @property
    def binded(self) -> bool:
        return self._default.binded

    @property
    def params_initialized(self) -> bool:
        return self._default.params_initialized

    @wraps(Module.bind)
    def bind(self, *args: Any, **kwargs: Any) -> None:
        before = getattr(self._default, "_data", None)
        self._default.bind(*args, **kwargs)
        if self._default._data is not before:  # the others would keep the earlier options
            self._current, self._buckets = self._default, {self.default_bucket_key: self._default}
            self._share()

    def switch_bucket(
        self,
        bucket_key: Hashable,
        data_shapes: Sequence[Any],
        label_shapes: Sequence[Any] | None = None,
    ) -> None:
        """Make a bucket the current one, binding it on first use. `forward` does so by itself."""
        self._switch(bucket_key, lambda module: (data_shapes, label_shapes))

    def _switch(self, key: Hashable, shapes: Callable[[Module], tuple[Any, Any]]) -> None:
        default = self._default
        default._bound("switch_bucket")
        if key not in self._buckets:
            module = self._made(key)
            flags = default.for_training, default.inputs_need_grad
            module.bind(*shapes(module), *flags, shared_module=default, grad_req=default._grad_req)
            self._buckets[key] = module
            self._share()
        self._current = self._buckets[key]

    @checked
    def forward(self, data_batch: DataBatch, is_train: bool | None = None) -> None:
        """Switch to the batch's bucket, and run its network."""
        self._default._ready("forward")
        key = getattr(data_batch, "bucket_key", None)
        self._switch(
            self.default_bucket_key if key is None else key,
            lambda module: shapes_in(
                data_batch, module, [*self._default.data_shapes, *self._default.label_shapes]
            ),
        )
        self._current.forward(data_batch, is_train)

    def _real_outputs(self) -> tuple[list[Tensor], list[int]]:
        return self._current._real_outputs()

    def _forward_without_samples(self) -> None:
        self._current._forward_without_samples()

    init_params = _on_default(Module.init_params)
    get_params = _on_default(Module.get_params)
    init_optimizer = _on_default(Module.init_optimizer)
    install_monitor = _on_default(Module.install_monitor)
    backward = _on_current(Module.backward)
    update = _on_current(Module.update)
    update_metric = _on_current(Module.update_metric)
    get_outputs = _on_current(Module.get_outputs)
    get_input_grads = _on_current(Module.get_input_grads)
    get_states = _on_current(Module.get_states)
    set_states = _on_current(Module.set_states)
