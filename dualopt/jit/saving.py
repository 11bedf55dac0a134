"""`jit.save`: a layer's forward pass and its state, in a file that needs none of its source."""

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from dualopt.checkpoint import files
from dualopt.eager.arguments import checked
from dualopt.eager.parameter import Parameter
from dualopt.eager.shapes import as_int, on_guess
from dualopt.eager.tensor import Scalar, Tensor
from dualopt.eager.tracking import is_grad_enabled, tracked
from dualopt.graph.instruction import all_steps
from dualopt.graph.nests import tensors_in
from dualopt.graph.stored import as_data
from dualopt.graph.variable import Variable
from dualopt.jit.calls import Call, call_to_save, unused
from dualopt.jit.exporting import Exporter
from dualopt.jit.function import StaticFunction
from dualopt.jit.members import axis_order, described
from dualopt.jit.templates import template_of
from dualopt.jit.translated import TranslatedLayer
from dualopt.kernels.caller import users_frame
from dualopt.kernels.settings import Scope
from dualopt.nn.layer import Layer
from dualopt.static.inference import check_storable, needed_steps, program_file


class _Recording(NamedTuple):
    exporter: Exporter
    arguments: dict[str, Any]
    positional: int
    result: Any
    differentiable: bool


def _record(function: Callable[..., Any], call: Call) -> _Recording:
    def called(fed: dict[str, Any]) -> Any:
        by_position = [name for name in list(fed)[: call.positional] if name not in call.keywords]
        return function(*[fed.pop(name) for name in by_position], **fed)

    def recorded(*, differentiable: bool) -> _Recording:
        with tracked(differentiable):
            fed, result = (exporter := Exporter()).record(called, call.arguments)
        return _Recording(exporter, fed, call.positional, result, differentiable)

    if is_grad_enabled():
        return recorded(differentiable=True)
    with suppress(RuntimeError):  # it may write in place, which only no_grad() allows
        return recorded(differentiable=True)
    return recorded(differentiable=False)


def _record_call(function: Callable[..., Any], call: Call) -> _Recording:
    """Record a call, for any batch size unless the user's Python looks at that size."""
    matters = False

    def note_guess(guessed_not: int | None) -> None:
        nonlocal matters
        matters |= guessed_not == call.batch or users_frame()[0] is sys._getframe(2)

    if call.batch is not None:
        with suppress(Exception), Scope((on_guess, note_guess)):
            recording = _record(function, call.with_any_batch())
            if not matters:
                return recording
    return _record(function, call)


def _chosen_outputs(result: Any, output_spec: Sequence[int]) -> Any:
    outputs = tensors_in(result)
    listed = isinstance(output_spec, list | tuple) and len(output_spec) > 0
    if not listed or any(isinstance(item, Tensor) for item in output_spec):
        raise TypeError("output_spec must list positions among the result's tensors, as in [0]")
    positions = [as_int(item, "each position in output_spec") for item in output_spec]
    if not all(-len(outputs) <= at < len(outputs) for at in positions):
        raise ValueError(f"output_spec is {positions}, but the result has {len(outputs)} tensors")
    return outputs[positions[0]] if len(positions) == 1 else [outputs[at] for at in positions]


def _pruned(recording: _Recording, names: Sequence[str]) -> _Recording:
    feeds = recording.exporter.main._feeds
    if isinstance(names, str) or not set(names) <= set(feeds):
        raise ValueError(f"input_names_after_prune must list some of {list(feeds)}, got {names!r}")
    kept = {name: feed for name, feed in feeds.items() if name in names}
    return recording._replace(arguments=kept, positional=len(kept))


def _check_repeatable(exporter: Exporter, used: set[Tensor], state: dict[str, Tensor]) -> None:
    """Raise if the loaded layer would not do what this one does, now or after training."""
    for attribute, held in exporter.dropped:
        if held in used:
            raise ValueError(
                f"each call replaces the tensor in {attribute}, which a saved layer would not do. "
                "Write to it with assign(), or pass it in and return it."
            )
    owners: dict[Any, tuple[str, Tensor]] = {}
    for key, tensor in sorted(state.items(), key=lambda item: not isinstance(item[1], Parameter)):
        owners.setdefault(tensor._memory, (key, tensor))
    for tensor in {*used, *state.values()}:
        if isinstance(tensor, Variable | Scalar) or tensor._memory not in owners:
            continue
        key, owner = owners[tensor._memory]
        is_twin = tensor._data is owner._data and not isinstance(tensor, Parameter)
        if isinstance(owner, Parameter) and tensor is not owner and not is_twin:
            raise ValueError(
                f"the layer keeps a view of {key!r}, and a file would keep a copy, which training "
                "leaves behind. Take the view in forward(), and tie weights by sharing a Parameter."
            )
    for tensor, guard in exporter.values.guards.items():
        if tensor._memory in owners:
            warnings.warn(
                f"{guard.what}, is fixed in the saved program, even if it is trained or loaded "
                "later. Use the tensor in ops alone to keep it live.",
                stacklevel=users_frame()[1],
            )


def _as_data(recording: _Recording, owner: Layer | None) -> dict[str, Any]:
    exporter, program = recording.exporter, recording.exporter.main
    if any(step.op.trains for step in all_steps(program._instructions)) or exporter.outgoing():
        raise ValueError(
            "jit.save takes a forward pass, but this one trains: it calls backward(), steps an "
            "optimizer or a schedule, or has dropout or batch statistics even after eval()."
        )
    feeds = [feed for feed in tensors_in(recording.arguments) if isinstance(feed, Variable)]
    outputs = list(dict.fromkeys(tensors_in(recording.result)))
    state = {} if owner is None else owner.state_dict()
    steps = needed_steps(program._instructions, [*outputs, *feeds, *state.values()])
    check_storable(steps)
    used = dict.fromkeys([*(tensor for step in steps for tensor in step.needs), *outputs])
    if missing := [name for name, x in program._feeds.items() if x in used and x not in set(feeds)]:
        raise ValueError(f"the outputs need {missing}, which input_names_after_prune lacks")
    if owner is None:
        taken: set[str] = set()
        parameters = (tensor for tensor in used if isinstance(tensor, Parameter))
        state = {unused(p.name.replace(".", "_"), taken): p for p in parameters}
    _check_repeatable(exporter, set(used), state)

    data = as_data(steps, feeds, [*outputs, *state.values()])
    numbers, data["fetches"] = data["fetches"][len(outputs) :], data["fetches"][: len(outputs)]
    feed_at, output_at = ({x: at for at, x in enumerate(xs)} for xs in (feeds, outputs))
    data["layer"] = {
        "arguments": [
            (name, template_of(nest, feed_at.__getitem__, name))
            for name, nest in recording.arguments.items()
        ],
        "positional": recording.positional,
        "result": template_of(recording.result, output_at.__getitem__, "the result"),
        "members": [
            described(key, tensor) | {"value": number}
            for (key, tensor), number in zip(state.items(), numbers, strict=True)
        ],
        "orders": [axis_order(tensor) for _, tensor in data["tensors"]],
        "differentiable": recording.differentiable,
    }
    return data


@checked
def save(
    layer: Layer | Callable[..., Any],
    path: str | os.PathLike[str],
    input_spec: Sequence[Any] | None = None,
    *,
    output_spec: Sequence[int] | None = None,
    input_names_after_prune: Sequence[str] | None = None,
    with_hook: bool = True,
    **configs: Any,
) -> None:
    """Write a forward pass, recorded in evaluation, and the layer's state to one file.

    `jit.load` and `static.load_inference_model` open it. It is `path` plus ".program.safetensors",
    and replaces an earlier file whole or not at all. The layer is left as it was.

    Args:
        layer: A layer, a layer's method or a function, with or without `to_static`.
        input_spec: For each argument, an `InputSpec` or an example tensor, a value that is then
            fixed, or a nest of those. By default, the arguments of a `to_static` layer's last
            call, or its own `input_spec`. Without either `input_spec`, the batch size is left
            free, unless the code loops over it, compares it or squeezes it away. Code that formats
            that size or tests its type goes unnoticed, and needs an `input_spec`.
        output_spec: The positions, among the result's tensors, of those to keep.
        input_names_after_prune: The names of the input tensors to keep, where those need no more.
        with_hook: Whether the layer's own forward hooks are recorded, as its sublayers' are.

    >>> model = nn.Sequential(nn.Linear(4, 2), nn.Dropout())
    >>> dualopt.jit.save(model, "models/net", [static.InputSpec([None, 4])])
    >>> loaded = dualopt.jit.load("models/net")
    >>> loaded(dualopt.ones([3, 4])).shape, list(loaded.state_dict())
    ([3, 2], ['0.weight', '0.bias'])
    """
    if configs.get("combine_params"):  # there is always one file
        del configs["combine_params"]
    if configs:
        raise TypeError(
            f"jit.save has no options {list(configs)}: it writes one pruned program with its "
            "parameters. It takes output_spec, input_names_after_prune and with_hook."
        )
    if not callable(layer) or isinstance(layer, type):
        raise TypeError(f"jit.save takes a Layer or a function, got {layer!r:.80}")
    file = program_file(path, "path")
    forward = layer.forward if isinstance(layer, Layer) else layer
    plain = forward.dygraph_function if isinstance(forward, StaticFunction) else forward
    owner = layer if isinstance(layer, Layer) else getattr(plain, "__self__", None)
    if input_spec is None and isinstance(layer, TranslatedLayer):
        call = Call(*layer._saved.described())
    else:
        call = call_to_save(forward, input_spec)
    recording = _record_call(layer if with_hook else forward, call)
    if output_spec is not None:
        recording = recording._replace(result=_chosen_outputs(recording.result, output_spec))
    if input_names_after_prune is not None:
        recording = _pruned(recording, input_names_after_prune)
    data = _as_data(recording, owner if isinstance(owner, Layer) else None)
    try:
        TranslatedLayer(data)  # what could not be loaded is not written
    except ValueError as error:
        raise ValueError(f"cannot save {str(file)!r}, which would not load: {error}") from None
    files.save(data, file)
