"""A check for users' own tests: that their model and optimizer train alike in both modes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from dualopt.amp import GradScaler
from dualopt.eager import generator
from dualopt.eager.dispatch import EAGER, in_mode
from dualopt.eager.ops.creation import to_tensor
from dualopt.eager.tensor import Tensor
from dualopt.graph.executor import Executor
from dualopt.graph.program import Program
from dualopt.graph.recording import data, program_guard
from dualopt.kernels.device import HostArray
from dualopt.nn import Layer
from dualopt.optimizer import Optimizer

__all__ = ["assert_modes_agree"]

Build: TypeAlias = Callable[[], tuple[Layer, Optimizer] | tuple[Layer, Optimizer, GradScaler]]
Batch: TypeAlias = list[Tensor]

_MOST_LISTED = 8


def flattened(tree: Mapping[str, Any], path: str = "") -> dict[str, HostArray]:
    """Return a copy of each tensor, array and number of a nested state dict, by its path."""
    found = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            found.update(flattened(value, f"{path}{key}/"))
        elif isinstance(value, Tensor):
            found[f"{path}{key}"] = value.numpy()
        elif isinstance(value, np.ndarray | np.number | int | float):
            found[f"{path}{key}"] = np.array(value)
    return found


class _Run:
    """One model with its optimizer, and random numbers of its own."""

    def __init__(self, build: Build, loss_fn: Callable[..., Tensor], seed: int) -> None:
        self.loss_fn, self.random = loss_fn, {"seed": seed, "draws": 0}
        with self.drawing():
            generator.seed(seed)
            built: Any = build()
        if not (
            isinstance(built, tuple | list)
            and len(built) in (2, 3)
            and all(map(isinstance, built, (Layer, Optimizer, GradScaler)))
        ):
            raise TypeError(
                f"build must return (model, optimizer) or (model, optimizer, scaler), got {built!r}"
            )
        self.model: Layer = built[0]
        self.optimizer: Optimizer = built[1]
        self.scaler: GradScaler | None = built[2] if len(built) == 3 else None

    @contextmanager
    def drawing(self) -> Iterator[None]:
        with generator.replaying(self.random):
            yield
            self.random = generator.get_rng_state()

    def step(self, inputs: Sequence[Tensor]) -> Tensor:
        """Run or record one training step, and return its loss."""
        with self.drawing():
            loss = self.loss_fn(self.model, *inputs)
            if not isinstance(loss, Tensor):
                raise TypeError(f"loss_fn must return a tensor, got {loss!r}")
            if self.scaler is None:
                self.optimizer.minimize(loss)
            else:
                self.scaler.minimize(self.optimizer, self.scaler.scale(loss))
            self.optimizer.clear_grad()
            self.model.clear_gradients()
        return loss

    def arrays(self) -> dict[str, HostArray]:
        return {
            **flattened(dict(self.model.named_parameters()), "parameter "),
            **flattened(dict(self.model.named_buffers()), "buffer "),
            **flattened(self.optimizer.state_dict(), "optimizer "),
            **flattened({} if self.scaler is None else self.scaler.state_dict(), "scaler "),
        }


def _as_batches(batches: Iterable[Any]) -> list[Batch]:
    listed = [
        [to_tensor(x) for x in (batch if isinstance(batch, tuple | list) else [batch])]
        for batch in batches
    ]
    if not listed:
        raise ValueError("batches is empty, so there is nothing to compare")
    kinds = [[f"{x.dtype.name} of rank {len(x.shape)}" for x in batch] for batch in listed]
    for number, kind in enumerate(kinds, 1):
        if kind != kinds[0]:
            raise ValueError(
                f"one program must serve all batches, but batch 1 holds {kinds[0]} "
                f"and batch {number} holds {kind}"
            )
    return listed


def _declared(name: str, values: Sequence[Tensor]) -> Tensor:
    """Declare the input that takes each of these values: a size that varies is left free."""
    axes = zip(*(value.shape for value in values), strict=True)
    return data(
        name, [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes], values[0].dtype
    )


def _difference(eager: HostArray | None, static: HostArray | None) -> str | None:
    if eager is None or static is None:
        return f"only in {'static' if eager is None else 'eager'} mode"
    if (eager.dtype, eager.shape) != (static.dtype, static.shape):
        return f"eager {eager.dtype}{list(eager.shape)}, static {static.dtype}{list(static.shape)}"
    bits = f"u{eager.dtype.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = (eager != eager) & (static != static)
    differs = np.asarray((eager.view(bits) != static.view(bits)) & ~both_nan)
    if not differs.any():
        return None
    at = tuple(map(int, np.unravel_index(differs.argmax(), differs.shape)))
    values = f"eager {eager[at].item()!r}, static {static[at].item()!r}"
    return (
        f"{differs.sum()} of {differs.size} values, first at {list(at)}: {values}" if at else values
    )


def _differences(eager: Mapping[str, HostArray], static: Mapping[str, HostArray]) -> str:
    found = {name: _difference(eager.get(name), static.get(name)) for name in {**eager, **static}}
    lines = [f"\n  {name}: {text}" for name, text in found.items() if text is not None]
    more = f"\n  and {len(lines) - _MOST_LISTED} more" if len(lines) > _MOST_LISTED else ""
    return "".join(lines[:_MOST_LISTED]) + more


def assert_modes_agree(
    build: Build,
    loss_fn: Callable[..., Tensor],
    batches: Iterable[Any],
    *,
    seed: int = 0,
    after_step: Callable[[Layer, Optimizer], object] | None = None,
) -> None:
    """Train two copies from one seed, eagerly and as a program, and hold them to the same bits.

    After each step it compares the losses, parameters, buffers and the state of the optimizer and
    scaler. Any NaN equals any NaN. The caller's mode and random state stay as they were.

    Args:
        build: Returns a new `(model, optimizer)`, or `(model, optimizer, scaler)`.
        loss_fn: Called as `loss_fn(model, *batch)`, with the batch as tensors.
        batches: For each step, an array or a tuple of arrays. Their sizes may vary.
        after_step: Called as `after_step(model, optimizer)` for each copy, to change the rate, say.

    Raises:
        AssertionError: It names the first step that differs, counted from 1, and what differs.

    >>> def build():
    ...     model = nn.Linear(2, 1)
    ...     return model, optimizer.Adam(0.1, parameters=model.parameters())
    >>> batches = [np.ones((4, 2), "float32")] * 3
    >>> dualopt.testing.assert_modes_agree(build, lambda model, x: model(x).mean(), batches)
    """
    with in_mode(EAGER):
        listed = _as_batches(batches)
        eager, static = _Run(build, loss_fn, seed), _Run(build, loss_fn, seed)
        if set(eager.model.parameters()) & set(static.model.parameters()):
            raise ValueError("build must make a new model at each call, but two share a parameter")
        if found := _differences(eager.arrays(), static.arrays()):
            raise AssertionError(
                "two calls of build differ before any step. Draw its random numbers from dualopt, "
                f"or seed them inside it:{found}"
            )
        program, executor = Program(), Executor()
        names = [f"input{at}" for at in range(len(listed[0]))]
        with program_guard(program, Program()):
            loss = static.step(list(map(_declared, names, zip(*listed, strict=True))))
        for number, batch in enumerate(listed, 1):
            with static.drawing():
                (fetched,) = executor.run(program, dict(zip(names, batch, strict=True)), [loss])
            computed = eager.step(batch).numpy()
            if found := _differences(
                {"loss": computed, **eager.arrays()}, {"loss": fetched, **static.arrays()}
            ):
                raise AssertionError(f"the modes first differ at step {number}, in:{found}")
            if after_step is not None:
                for run in (eager, static):
                    with run.drawing():
                        after_step(run.model, run.optimizer)
