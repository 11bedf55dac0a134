"""Saving a model as a program that runs without its source, and loading it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from dualopt.checkpoint.files import as_file_path, load_onto, save
from dualopt.eager.hooks import hooks_of
from dualopt.eager.ops.training import ALIAS, PY_LAYER
from dualopt.eager.parameter import Parameter
from dualopt.eager.tensor import Tensor
from dualopt.graph.executor import Executor
from dualopt.graph.instruction import Instruction, all_steps
from dualopt.graph.program import Program
from dualopt.graph.recording import default_main_program
from dualopt.graph.stored import as_data, from_data
from dualopt.graph.variable import Variable, source_of
from dualopt.kernels.dtypes import FLOATS
from dualopt.static.forms import FORMS

SUFFIX = ".program.safetensors"


def program_file(prefix: str | os.PathLike[str], what: str) -> Path:
    """Return the file that a prefix, given as the argument `what`, stands for."""
    path = as_file_path(prefix, what)
    return path if path.name.endswith(SUFFIX) else path.with_name(path.name + SUFFIX)


def _file(path_prefix: str | os.PathLike[str], executor: Executor) -> Path:
    if not isinstance(executor, Executor):
        raise TypeError(f"executor must be an Executor, got {type(executor).__name__}")
    return program_file(path_prefix, "path_prefix")


def _variables(name: str, given: Any, program: Program) -> list[Variable]:
    listed = [given] if isinstance(given, Tensor) else list(given)
    for item in listed:
        if not isinstance(item, Variable):
            raise TypeError(f"{name} must hold a program's variables, got {type(item).__name__}")
        if item._source not in program._variables:
            raise ValueError(
                f"{item!r} is not computed by the forward pass: either it is part of training, or "
                "it belongs to another program, which program= must name"
            )
    return cast(list[Variable], listed)


def needed_steps(steps: Sequence[Instruction], fetches: Sequence[Tensor]) -> list[Instruction]:
    """Return what the fetches need, with the writes that they can see, in this run or the next."""
    needed, kept = set(fetches), list[Instruction]()
    while True:
        seen, before, kept = {tensor._memory for tensor in needed}, len(kept), []
        for step in reversed(steps):
            if not needed.isdisjoint(step.results) or any(t._memory in seen for t in step.targets):
                kept.append(step)
                needed.update(step.needs)
                seen.update(tensor._memory for tensor in step.reads)
        if len(kept) == before:
            return kept[::-1]


def _refuse_python(step: Instruction) -> None:
    variables = (x for x in (*step.inputs, *step.results) if isinstance(x, Variable))
    if step.op is PY_LAYER or any(map(hooks_of, variables)):
        what = f"the PyLayer {step.attrs['name']}" if step.op is PY_LAYER else "a gradient hook"
        raise ValueError(
            f"the program holds {what} (at {step.line}), and cannot be saved, since our files run "
            "no code. Use plain ops in evaluation, or save the state dict."
        )


def check_storable(steps: Sequence[Instruction]) -> None:
    """Raise unless a file can hold these ops."""
    for step in all_steps(steps):
        _refuse_python(step)
    if refused := sorted({step.op.name for step in all_steps(steps)} - set(FORMS)):
        raise ValueError(f"the program has ops that cannot be saved: {refused}")
    written = {tensor._memory for step in steps for tensor in step.targets}
    outside = {t for step in steps for t in step.reads if t._device and t._memory in written}
    if len({tensor._memory for tensor in outside}) < len({id(tensor._data) for tensor in outside}):
        raise ValueError("the program writes a tensor that shares memory with another of its own")


def _trainable(steps: Sequence[Instruction], fetches: list[Variable]) -> list[Tensor]:
    """Return the parameters that a loaded layer can train: all that are not frozen, or none.

    Ops keep no trace of `detach()` or `no_grad()`, and those that stand in for training's have no
    gradient, or another. So there are none unless each op passed on all of its gradients.
    """
    read = dict.fromkeys(tensor for step in steps for tensor in step.reads)
    parameters: list[Tensor] = [x for x in read if isinstance(x, Parameter) and x.trainable]
    memories = {parameter._memory for parameter in parameters}
    live = {x for x in read if not isinstance(x, Variable) and x._memory in memories}
    for step in steps:
        if step.op is ALIAS:  # it may stand for a batch's statistics, which a gradient assumes
            return []
        if live.isdisjoint(step.reads) or not any(x._dtype in FLOATS for x in step.results):
            continue
        origin = next((x._origin for x in step.results if x._origin is not None), None)
        if origin is None or step.blocks or step.op is not origin.op:
            return []
        pairs = zip(step.inputs, origin.wanted, strict=True)
        if any(x in live and (x.stop_gradient or not wanted) for x, wanted in pairs):
            return []
        live.update(x for x in step.results if x._dtype in FLOATS)
    return [] if any(x.stop_gradient and x._source in live for x in fetches) else parameters


def save_inference_model(
    path_prefix: str | os.PathLike[str],
    feed_vars: Tensor | Sequence[Tensor],
    fetch_vars: Tensor | Sequence[Tensor],
    executor: Executor,
    *,
    program: Program | None = None,
) -> None:
    """Write the ops from the feeds to the fetches, with the current weights, to one file.

    What is saved is the program's `clone(for_test=True)`. The file is `path_prefix` plus
    ".program.safetensors", and replaces an earlier one whole or not at all.

    Args:
        program: By default, `default_main_program()`.

    >>> with static.program_guard(main := static.Program()):
    ...     x = static.data("x", [None])
    ...     y = x * dualopt.Parameter([2.0])
    >>> static.save_inference_model("models/double", x, y, static.Executor(), program=main)
    >>> program, feeds, fetches = static.load_inference_model("models/double", static.Executor())
    >>> static.Executor().run(program, {feeds[0]: [1.0, 4.0]}, fetches)
    [array([2., 8.], dtype=float32)]
    """
    file = _file(path_prefix, executor)
    if not isinstance(program, Program | None):
        raise TypeError(f"program must be a Program, got {type(program).__name__}")
    evaluation = (program or default_main_program()).clone(for_test=True)
    feeds = [x._source for x in _variables("feed_vars", feed_vars, evaluation)]
    given = _variables("fetch_vars", fetch_vars, evaluation)
    fetches = [x._source for x in given]
    steps = needed_steps(evaluation._instructions, fetches)
    if len(set(feeds)) < len(feeds) or not set(feeds) <= set(evaluation._feeds.values()):
        raise ValueError("feed_vars must be distinct variables that static.data declared")
    check_storable(steps)
    used = {*fetches, *(source_of(tensor) for step in steps for tensor in step.needs)}
    if missing := [name for name, x in evaluation._feeds.items() if x in used - set(feeds)]:
        raise ValueError(f"the fetches need the feeds {missing}, which feed_vars lacks")
    data = as_data(steps, feeds, fetches)
    trainable = set(_trainable(steps, given))
    data["trainable"] = [
        at for at, (_, tensor) in enumerate(data["tensors"]) if tensor in trainable
    ]
    from_data(data, FORMS)  # what could not be loaded is not written
    save(data, file)


def load_inference_model(path_prefix: str | os.PathLike[str], executor: Executor) -> list[Any]:
    """Return `[program, feed names, fetch variables]`, with the weights on the executor's place.

    No code in the file is ever run. One that is damaged, newer, or has an unknown op raises a
    ValueError that says so.
    """
    file = _file(path_prefix, executor)
    data = load_onto(file, executor._device)
    try:
        program, fetches = from_data(data, FORMS)
    except ValueError as error:
        raise ValueError(f"cannot load {str(file)!r}: {error}") from None
    return [program, list(program._feeds), fetches]
