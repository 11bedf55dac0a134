"""The base of layers: a tree of attributes that are parameters, buffers and other layers."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Self, TypeVar

from dualopt.eager import leaves
from dualopt.eager.arguments import checked
from dualopt.eager.capturing import attributes_of, watcher
from dualopt.eager.ops.creation import float_dtype
from dualopt.eager.ops.transfer import convert
from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Tensor
from dualopt.kernels.dtypes import DTypeLike
from dualopt.kernels.locks import fork_safe
from dualopt.kernels.places import PlaceLike, device_at
from dualopt.kernels.settings import Scope, Setting
from dualopt.nn import hooks, weights
from dualopt.nn.initializer import Initializer
from dualopt.nn.parameters import AttrLike, new_parameter, numbered

_Member = TypeVar("_Member")
_Child = TypeVar("_Child", bound="Layer")


_observer: Setting[Callable[[Layer, Any], None] | None] = Setting("observer", None)


def observing(observer: Callable[[Layer, Any], None]) -> Scope:
    """Show each layer that the body calls, with its result, to a function."""
    return Scope((_observer, observer))


def _watched_getattribute(layer: Layer, name: str) -> Any:
    if (capture := watcher.get()) is not None:
        if name in ("__dict__", "__reduce_ex__"):
            capture.exposes(layer)
        elif not name.startswith("__"):
            capture.reads(layer, name)
    return super(Layer, layer).__getattribute__(name)


_recordings: list[object] = []
_recordings_lock = fork_safe(threading.RLock())


@contextmanager
def watching_layers() -> Iterator[None]:
    """Tell the watcher of each attribute that the body reads of any layer.

    The hook is on the class only while some thread records, so that eager code pays nothing.
    """
    token = object()
    try:
        with _recordings_lock:
            _recordings.append(token)
            Layer.__getattribute__ = _watched_getattribute  # type: ignore[method-assign,assignment]
        yield
    finally:
        with _recordings_lock:
            _recordings[:] = [other for other in _recordings if other is not token]
            if not _recordings and "__getattribute__" in vars(Layer):
                del Layer.__getattribute__


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _first_of_each(named: Iterable[tuple[str, _Member]]) -> Iterator[tuple[str, _Member]]:
    seen = set()
    for name, member in named:
        if id(member) not in seen:
            seen.add(id(member))
            yield name, member


class Layer:
    """The base of models. Assign parameters and layers to attributes, and define `forward`.

    Any other tensor in an attribute is a buffer: `to` converts it, and the state dict holds it if
    it came through `register_buffer`.

    Args:
        name_scope: The start of `full_name()`; by default, the class's name in snake case.
        dtype: The dtype of the parameters that it creates; by default, the default dtype.

    >>> class Scale(nn.Layer):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.by = self.create_parameter([1], nn.initializer.Constant(2.0))
    ...     def forward(self, x):
    ...         return x * self.by
    >>> Scale()(dualopt.to_tensor([3.0])).tolist(), list(Scale().state_dict())
    ([6.0], ['by'])
    """

    training: bool = True
    """Whether dropout drops, and batch normalization uses the batch's statistics."""
    _keeps_float32: ClassVar[bool] = False  # whether `amp.decorate` spares its parameters
    _layer_hooks: tuple[hooks.Hook, ...] | None = None

    def __init__(self, name_scope: str | None = None, dtype: DTypeLike | None = None) -> None:
        scope = name_scope or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()
        self._full_name = numbered(scope)
        self._dtype = float_dtype(dtype)
        self._persistable: set[str] = set()
        self.training, self._layer_hooks = True, None

    def _check_initialized(self) -> None:
        if "_full_name" not in attributes_of(self):
            raise RuntimeError(
                f"{type(self).__name__}.__init__ must call super().__init__() "
                "before the layer is given parameters or sublayers, or is used"
            )

    # Members are plain attributes, so reading one in `forward` costs no call.
    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor | Layer):
            self._check_initialized()
        held = attributes_of(self).get(name)
        if isinstance(held, Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(
                f"{name!r} holds a parameter, and takes only a Parameter or None, got "
                f"{type(value).__name__}. To change its values, use {name}.set_value(...)."
            )
        if (capture := watcher.get()) is not None:
            capture.writes(self, name)
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        if (capture := watcher.get()) is not None:
            capture.reads(self, name)  # without it, the next call raises
            capture.writes(self, name, deletes=True)
        object.__delattr__(self, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the layer's output. Calling the layer calls this."""
        raise NotImplementedError(f"{type(self).__name__} must define forward()")

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        if self._layer_hooks is None:
            result = self.forward(*inputs, **kwargs)
        else:
            result = hooks.call_hooked(self, inputs, kwargs)
        if (observer := _observer.get()) is not None:
            observer(self, result)
        return result

    @checked
    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> hooks.HookHandle:
        """Have each call run `hook(layer, inputs)` first. Return a handle with `remove()`.

        `inputs` is the tuple of positional arguments. A result other than None replaces it.

        Args:
            prepend: Whether it runs before the hooks that are already there.
            with_kwargs: Call `hook(layer, inputs, kwargs)`, which returns None or those two.

        >>> layer = nn.Identity()
        >>> handle = layer.register_forward_pre_hook(lambda layer, inputs: inputs[0] + 1)
        >>> layer(1), handle.remove(), layer(1)
        (2, None, 1)
        """
        return hooks.register(self, hooks.Hook(hook, True, with_kwargs), prepend=prepend)

    @checked
    def register_forward_post_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> hooks.HookHandle:
        """Have each call run `hook(layer, inputs, output)` last. Return a handle with `remove()`.

        A result other than None replaces the output.

        Args:
            prepend: Whether it runs before the hooks that are already there.
            with_kwargs: Call `hook(layer, inputs, kwargs, output)`.
            always_call: Whether it also runs when the call raises. The output may then be None.

        >>> layer = nn.Identity()
        >>> with layer.register_forward_post_hook(lambda layer, inputs, output: output * 2):
        ...     layer(3)
        6
        """
        entry = hooks.Hook(hook, False, with_kwargs, always_call)
        return hooks.register(self, entry, prepend=prepend)

    register_forward_hook = register_forward_post_hook

    def full_name(self) -> str:
        """Return the name, such as `linear_0`, with which generated parameter names begin."""
        self._check_initialized()
        return self._full_name

    @checked
    def create_parameter(
        self,
        shape: Any,
        attr: AttrLike = None,
        dtype: DTypeLike | None = None,
        is_bias: bool = False,
        default_initializer: Initializer | None = None,
        device: PlaceLike | None = None,
    ) -> Any:
        """Return a parameter as `dualopt.create_parameter` does, or None if `attr` is False."""
        if attr is False:
            return None
        return new_parameter(
            self.full_name(),
            shape,
            self._dtype if dtype is None else dtype,
            attr,
            is_bias=is_bias,
            default_initializer=default_initializer,
            place=device,
        )

    def _add(self, name: str, member: Any, kind: type) -> None:
        self._check_initialized()
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(
                f"a member's name must be a non-empty string with no '.', got {name!r}"
            )
        if member is not None and not isinstance(member, kind):
            raise TypeError(
                f"{name!r} must be a {kind.__name__} or None, got {type(member).__name__}"
            )
        held = getattr(self, name, None)
        if held is not None and not isinstance(held, kind):
            raise ValueError(f"the layer already has an attribute {name!r}; choose another name")
        setattr(self, name, member)

    def add_parameter(self, name: str, parameter: Parameter | None) -> Parameter | None:
        """Keep a parameter under a name, and return it."""
        self._add(name, parameter, Parameter)
        return parameter

    def add_sublayer(self, name: str, sublayer: _Child) -> _Child:
        """Keep a layer under a name, and return it."""
        self._add(name, sublayer, Layer)
        return sublayer

    @checked
    def register_buffer(self, name: str, tensor: Tensor | None, persistable: bool = True) -> None:
        """Keep a tensor that is not trained. The state dict holds it if it is `persistable`."""
        if isinstance(tensor, Parameter):
            raise TypeError(f"buffer {name!r} is a Parameter; use add_parameter, or detach() it")
        self._add(name, tensor, Tensor)
        (self._persistable.add if persistable else self._persistable.discard)(name)

    def _members(self, kind: type[_Member]) -> list[tuple[str, _Member]]:
        self._check_initialized()
        if (capture := watcher.get()) is not None:
            capture.lists(self, kind)
        return [(name, x) for name, x in attributes_of(self).items() if isinstance(x, kind)]

    def _tree(self, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Layer]]:
        """Yield this layer and those below, once for each path that does not go round a cycle."""
        yield prefix, self
        above = (*above, id(self))
        for name, child in self._members(Layer):
            if id(child) not in above:
                yield from child._tree(_joined(prefix, name), above)

    def named_children(self) -> Iterator[tuple[str, Layer]]:
        """Yield each layer directly below this one, with its name."""
        return _first_of_each(self._members(Layer))

    def children(self) -> Iterator[Layer]:
        """Yield each layer directly below this one."""
        return (child for _, child in self.named_children())

    @checked
    def named_sublayers(
        self, prefix: str = "", include_self: bool = False, *, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Layer]]:
        """Yield each layer at any depth below this one, with its dotted path."""
        found = list(self._tree(prefix))[0 if include_self else 1 :]
        return _first_of_each(found) if remove_duplicate else iter(found)

    @checked
    def sublayers(self, include_self: bool = False) -> list[Layer]:
        """Return each layer at any depth below this one."""
        return [layer for _, layer in self.named_sublayers(include_self=include_self)]

    def _tensors(
        self, prefix: str, deep: bool, kind: type[Tensor] = Tensor
    ) -> Iterator[tuple[str, Tensor, bool]]:
        """Yield each tensor's path, the tensor, and whether the state dict holds it."""
        for path, layer in self._tree(prefix) if deep else [(prefix, self)]:
            for name, tensor in layer._members(kind):
                # An output that `forward` left in an attribute is no part of the model.
                saved = isinstance(tensor, Parameter) or name in layer._persistable
                if saved or (tensor.is_leaf and (tensor._device is not None or watcher.get())):
                    yield _joined(path, name), tensor, saved

    @checked
    def named_parameters(
        self, prefix: str = "", include_sublayers: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Yield each parameter with its dotted path. A tied one comes once, under its first."""
        tensors = self._tensors(prefix, include_sublayers, Parameter)
        found = [(name, t) for name, t, _ in tensors if isinstance(t, Parameter)]
        return _first_of_each(found) if remove_duplicate else iter(found)

    @checked
    def parameters(self, include_sublayers: bool = True) -> list[Parameter]:
        """Return each parameter once."""
        return [parameter for _, parameter in self.named_parameters("", include_sublayers)]

    @checked
    def named_buffers(
        self, prefix: str = "", include_sublayers: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield each buffer with its dotted path."""
        tensors = self._tensors(prefix, include_sublayers)
        found = [(name, t) for name, t, _ in tensors if not isinstance(t, Parameter)]
        return _first_of_each(found) if remove_duplicate else iter(found)

    @checked
    def buffers(self, include_sublayers: bool = True) -> list[Tensor]:
        """Return each buffer once."""
        return [buffer for _, buffer in self.named_buffers("", include_sublayers)]

    @checked
    def state_dict(
        self, *, include_sublayers: bool = True, structured_name_prefix: str = ""
    ) -> dict[str, Tensor]:
        """Return the parameters and persistable buffers by path, a tied one under each of its own.

        These are the layer's own tensors, which go on changing: `copy.deepcopy` makes a snapshot.
        """
        tensors = self._tensors("", include_sublayers)
        return {structured_name_prefix + name: tensor for name, tensor, saved in tensors if saved}

    @checked
    def set_state_dict(
        self,
        state_dict: Mapping[str, Any],
        use_structured_name: bool = True,
        *,
        strict: bool = True,
    ) -> tuple[list[str], list[str]]:
        """Copy tensors or arrays into the layer, and return the missing and the unexpected keys.

        Floats are converted to the layer's dtype. Narrow integers, in which files keep bfloat16
        bits and quantized weights, are refused. If it raises, it has changed nothing.

        Args:
            use_structured_name: Whether parameters are keyed by path, rather than by `p.name`.
            strict: If False, load what fits. A key whose value does not fit is in both lists.
        """
        targets = self.state_dict()
        if not use_structured_name:
            targets = {getattr(tensor, "name", path): tensor for path, tensor in targets.items()}
        return weights.load(targets, state_dict, strict=strict)

    set_dict = load_dict = set_state_dict

    @checked
    def train(self, mode: bool = True) -> Self:
        """Set `training` to `mode`, on this layer and on all below it."""
        return self.apply(lambda layer: setattr(layer, "training", bool(mode)))

    def eval(self) -> Self:
        """Clear `training` on this layer and on all below it. Gradients are still computed."""
        return self.apply(lambda layer: setattr(layer, "training", False))

    def apply(self, fn: Callable[[Layer], object]) -> Self:
        """Call `fn` once on each layer of the tree, children before their parent."""
        seen = set()

        def visit(layer: Layer) -> None:
            if id(layer) not in seen:
                seen.add(id(layer))
                for child in layer.children():
                    visit(child)
                fn(layer)

        visit(self)
        return self

    @checked
    def to(
        self,
        device: PlaceLike | None = None,
        dtype: DTypeLike | None = None,
        blocking: bool | None = None,
    ) -> Self:
        """Move parameters, buffers and gradients in place, so that optimizers still hold them.

        Args:
            dtype: A float type, for the tensors that hold floats.
            blocking: The copies are complete on return, whichever is given.

        >>> nn.Linear(2, 2).to(dtype="bfloat16").weight.dtype.name
        'bfloat16'
        """
        target = None if device is None else device_at(device)
        chosen = None if dtype is None else float_dtype(dtype)
        for tensor in [*self.parameters(), *self.buffers()]:
            convert(tensor, target, chosen)
        if chosen is not None:
            self.apply(lambda layer: setattr(layer, "_dtype", chosen))
        return self

    def astype(self, dtype: DTypeLike) -> Self:
        """Convert the layer's floats in place: short for `to(dtype=dtype)`."""
        return self.to(dtype=dtype)

    @checked
    def clear_gradients(self, set_to_zero: bool = True) -> None:
        """Take the parameters' gradients away. `.grad` then reads as zeros, or else as None."""
        leaves.clear_gradients(self.parameters(), set_to_zero)

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows beside the class's name."""
        return ""

    def _described(self, above: tuple[int, ...]) -> str:
        if id(self) in above:
            return f"{type(self).__name__}(...)"
        settings = self.extra_repr()
        below = (*above, id(self))
        lines = [f"({name}): {child._described(below)}" for name, child in self._members(Layer)]
        if not lines:
            return f"{type(self).__name__}({settings})"
        body = "\n".join([settings, *lines] if settings else lines).replace("\n", "\n  ")
        return f"{type(self).__name__}(\n  {body}\n)"

    def __repr__(self) -> str:
        return self._described(())
