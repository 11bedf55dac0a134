"""`jit.load`, and the layer that it returns: a saved program whose tensors are its members."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self, cast

import numpy as np

from dualopt.checkpoint.files import load_onto
from dualopt.eager.dispatch import common_device
from dualopt.eager.ops.creation import constant
from dualopt.eager.tensor import Tensor
from dualopt.eager.tracking import is_grad_enabled
from dualopt.graph.program import Program
from dualopt.graph.recording import data, program_guard
from dualopt.graph.replay import replay
from dualopt.graph.spec import InputSpec
from dualopt.graph.stored import from_data
from dualopt.graph.variable import Variable
from dualopt.jit.calls import unused
from dualopt.jit.members import attach, in_order, member, restored
from dualopt.jit.templates import Template, filled, matched, numbers_in
from dualopt.kernels.places import device_at, making_on
from dualopt.nn.layer import Layer
from dualopt.static.forms import FORMS
from dualopt.static.inference import program_file


def _as_layer(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the "layer" part that a file of `save_inference_model` lacks."""
    members, taken = [], set[str]()
    for at in stored.get("trainable", ()):
        name = stored["tensors"][at][0]
        key, number = unused(name.replace(".", "_"), taken), len(stored["feeds"]) + at
        members.append({"key": key, "value": number, "name": name, "trainable": True})
    outputs = [("tensor", at) for at in range(len(stored["fetches"]))]
    return {
        "arguments": [(feed[0], ("tensor", at)) for at, feed in enumerate(stored["feeds"])],
        "positional": len(stored["feeds"]),
        "result": outputs[0] if len(outputs) == 1 else ("list", [*range(len(outputs))], outputs),
        "members": members,
        "orders": [None] * len(stored["tensors"]),
        "differentiable": False,
    }


class _Saved:
    """A file's program, and how it is called. It never changes, so copies of a layer share it."""

    def __init__(self, stored: Any, layer: Layer) -> None:
        """Read a file's contents, and give `layer` the tensors."""
        unnamed = stored  # for the names are to be those of the layer's own parameters
        with suppress(LookupError, TypeError, ValueError):  # `from_data` says what is wrong
            unnamed = stored | {"tensors": [(None, tensor) for _, tensor in stored["tensors"]]}
        self.program, self.outputs = from_data(unnamed, FORMS)
        self.feeds = list(self.program._feeds.values())
        self.keys: dict[Tensor, str] = {}
        """Where the layer keeps each of the program's tensors."""
        try:
            self._read(stored.get("layer") or _as_layer(stored), stored, layer)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"it is damaged, in its layer: {error}") from None
        self.forms = [(tensor._shape, tensor._dtype) for tensor in self.keys]

    def _read(self, part: dict[str, Any], stored: dict[str, Any], layer: Layer) -> None:
        self.arguments: dict[str, Template] = dict(part["arguments"])
        self.positional = list(self.arguments)[: part["positional"]]
        self.result, self.differentiable = part["result"], part["differentiable"] is True
        self.trainable = set() if "layer" in stored else {x["key"] for x in part["members"]}
        """The keys that get their gradients even if the program is not `differentiable`."""
        filled(self.result, self.outputs)
        self.described()
        fed = [number for template in self.arguments.values() for number in numbers_in(template)]
        if sorted(fed) != [*range(len(self.feeds))]:
            raise ValueError("its arguments do not match the program's inputs")
        named = list(self.arguments.values())[len(self.positional) :]
        self.needs_names = any(list(numbers_in(template)) for template in named)
        """Whether a tensor has no position, since the call left out an argument before it."""
        tensors = dict(enumerate((tensor for _, tensor in stored["tensors"]), len(self.feeds)))
        values = dict(zip(tensors, map(in_order, tensors.values(), part["orders"]), strict=True))
        members: dict[tuple[int, bool], Tensor] = {}
        for entry in part["members"]:
            tensor, identity = tensors[entry["value"]], (entry["value"], "name" in entry)
            if identity not in members:  # or else it is tied
                members[identity] = restored(entry, values[entry["value"]])
                if tensor not in self.keys or "name" in entry:  # a buffer may be its detach()
                    self.keys[tensor] = entry["key"]
            attach(layer, entry["key"], members[identity])
        for number, tensor in tensors.items():
            if tensor not in self.keys:
                self.keys[tensor] = unused(f"_constant_{number}", set(vars(layer)))
                attach(layer, self.keys[tensor], values[number].detach(), persistable=False)

    def described(self) -> tuple[dict[str, Any], int]:
        """Return the arguments with an `InputSpec` for each tensor, and how many are positional."""
        specs = [InputSpec(_declared(feed), feed._dtype, feed.name) for feed in self.feeds]
        arguments = {name: filled(template, specs) for name, template in self.arguments.items()}
        return arguments, len(self.positional)

    def fed(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, Any]:
        """Return what a call gives for each feed, by number."""
        flat = all(isinstance(x, Tensor | np.ndarray) for x in args)
        if flat and not kwargs and len(args) == len(self.feeds) and not self.needs_names:
            return dict(enumerate(args))
        given = dict(zip(self.positional, args, strict=False))
        if len(given) < len(args) or not kwargs.keys() <= self.arguments.keys() - given.keys():
            raise TypeError(
                f"the layer was saved with the arguments {list(self.arguments)}, "
                f"of which {len(self.positional)} may come by position, "
                f"got {len(args)} by position and {list(kwargs)} by name"
            )
        given |= kwargs
        found: dict[int, Any] = {}
        for name, template in self.arguments.items():
            if name in given:
                found.update(matched(template, given[name], name))
            elif list(numbers_in(template)):
                raise TypeError(f"the call lacks the argument {name!r}")
        return found

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def _declared(feed: Variable) -> list[int | None]:
    return [size if type(size) is int else None for size in feed._shape]


def _checked(given: Any, shape: Sequence[int | None], dtype: Any, what: str) -> Tensor:
    x = constant(given) if isinstance(given, np.ndarray) else given
    if not isinstance(x, Tensor):
        raise TypeError(f"{what} must be a tensor, got {type(x).__name__}")
    if x._dtype != dtype:
        raise TypeError(f"{what} has dtype {x.dtype}, but the layer was saved with {dtype}")
    if x.ndim != len(shape) or any(
        wanted is not None and (type(size) is not int or size != wanted)
        for size, wanted in zip(x._shape, shape, strict=True)
    ):
        raise ValueError(
            f"{what} has shape {x.shape}, but the layer was saved with {list(shape)}. "
            "A size may vary only if jit.save's input_spec has None for it."
        )
    return x


class TranslatedLayer(Layer):
    """A saved forward pass, with the parameters and state-dict keys of the layer that it came from.

    `jit.load` makes one. It takes the saved call's arguments, or just their tensors in order. It
    runs eagerly, under `to_static` or in a program, and can be trained. Its ops are those of
    evaluation, in the precision that they were recorded in, whatever `train()` and `auto_cast` say.
    """

    _saved: _Saved = cast(_Saved, None)  # here too, so that no member can take the name

    def __init__(self, stored: Any) -> None:
        super().__init__()
        self._saved = _Saved(stored, self)
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        saved = self._saved
        values: dict[Tensor, Tensor] = {}
        for (tensor, key), form in zip(saved.keys.items(), saved.forms, strict=True):
            values[tensor] = _checked(member(self, key), *form, repr(key))
        for number, given in saved.fed(args, kwargs).items():
            feed = saved.feeds[number]
            values[feed] = _checked(given, _declared(feed), feed._dtype, f"the input {feed.name!r}")
        if is_grad_enabled() and not saved.differentiable:
            others = (x for own, x in values.items() if saved.keys.get(own) not in saved.trainable)
            if not all(x.stop_gradient for x in others):
                raise RuntimeError(
                    "this layer was saved for inference, so no gradient flows through it. "
                    "Call it under no_grad(), or save it with jit.save, outside no_grad()."
                )
        with making_on(common_device("a loaded layer", list(values.values()))):
            return filled(saved.result, replay(saved.program, values, saved.outputs))

    def program(self, method_name: str = "forward") -> Program:
        """Return the forward pass as a program on this layer's tensors."""
        if method_name != "forward":
            raise ValueError(f"a file holds one method, 'forward', got {method_name!r}")
        with program_guard(program := Program()):
            self.forward(*(data(x.name, _declared(x), x._dtype) for x in self._saved.feeds))
        return program


def load(path: str | os.PathLike[str], **configs: Any) -> TranslatedLayer:
    """Return the layer that `jit.save` wrote to `path`, with its tensors on the current device.

    No code in the file is ever run. One that is damaged, newer, or has an unknown op raises a
    ValueError that says so. A file of `static.save_inference_model` gives a layer that passes no
    gradient to its inputs. It has parameters if the program was recorded in evaluation, without
    branches, loops, `detach()` or `no_grad()`.

    >>> dualopt.jit.save(lambda x: {"twice": 2 * x}, "models/twice", [static.InputSpec([None])])
    >>> dualopt.jit.load("models/twice")(dualopt.ones([2]))["twice"].tolist()
    [2.0, 2.0]
    """
    if configs:
        raise TypeError(f"jit.load has no options {list(configs)}: `path` names the one file")
    file = program_file(path, "path")
    stored = load_onto(file, device_at(None))
    try:
        return TranslatedLayer(stored)
    except ValueError as error:
        raise ValueError(f"cannot load {str(file)!r}: {error}") from None
