"""`step_in_backward()` for torch: a hook on each parameter fills buckets, which are updated."""

from __future__ import annotations

import threading
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from dualopt.kernels.locks import fork_safe
from dualopt.optimizer.step import buckets
from dualopt.optimizer.step.buckets import Bucket, refusal
from dualopt.torch import gradients
from dualopt.torch.bridge import Bridge
from dualopt.torch.link import Link
from dualopt.torch.part import Part

if TYPE_CHECKING:
    from dualopt.torch.adapter import Optimizer

_REENTRANT = " If checkpointed segments share it, give checkpoint() use_reentrant=False."
_hooked = weakref.WeakValueDictionary[int, "InBackward"]()
"""Who takes each parameter's gradient, by the parameter's id."""


def scaler_error() -> RuntimeError:
    """Return the error for a `GradScaler`, which shows itself only after the backward pass."""
    return refusal(
        "GradScaler",
        "The last backward() has updated the parameters by scaled gradients, so load them again, "
        "and train in bfloat16 without a scaler.",
    )


def _on_gradient(owner: weakref.ref[InBackward], parameter: torch.Tensor) -> None:
    if (found := owner()) is not None:
        found.take(parameter)


def _address(parameter: torch.Tensor) -> int:
    return parameter.data_ptr() if parameter.layout == torch.strided else 0


def _unhook(hooks: dict[torch.Tensor, Any]) -> None:
    for parameter, hook in hooks.items():
        hook.remove()
        _hooked.pop(id(parameter), None)
    hooks.clear()


class InBackward:
    """Updates an optimizer's parameters during the backward pass, for as long as it lives."""

    def __init__(self, optimizer: Optimizer, bucket_bytes: int) -> None:
        self._optimizer: Optimizer = weakref.proxy(optimizer)
        self._bucket = Bucket[torch.Tensor](buckets.checked_limit(bucket_bytes))
        self._lock = fork_safe(threading.RLock())  # each GPU's hooks run on a thread of its own
        self._passes: set[int] = set()
        self._updated: set[torch.Tensor] = set()
        self._addresses: dict[torch.Tensor, int] = {}
        self._hooks: dict[torch.Tensor, Any] = {}
        self._checked: Bridge | None = None
        self.unhook = weakref.finalize(self, _unhook, self._hooks)
        self._bridge()

    def _bridge(self, *, anew: bool = False) -> Bridge:
        """Return a bridge that fits the optimizer as it is now, or raise what rules buckets out."""
        optimizer, ranks = self._optimizer, torch.distributed
        if ranks.is_available() and ranks.is_initialized():
            raise refusal("a process group, as under DDP or FSDP", "Turn it off to use ranks.")
        if torch.cuda._initialized and torch._C._cuda_isCurrentStreamCapturing():
            raise RuntimeError("step_in_backward() cannot be captured in a CUDA graph: turn it off")
        groups = optimizer.param_groups
        if any(optimizer._value(group, "max_grad_norm") is not None for group in groups):
            raise refusal("max_grad_norm", "Use percentile_clipping, which clips each tensor.")
        if (bridge := optimizer._fitting_bridge(anew=anew)) is not self._checked:
            members = [p for group in groups for p in group["params"]]
            if any(_hooked.get(id(p), self) is not self for p in members):
                raise buckets.already_on_error()
        for part in bridge.parts.values():
            part.engine.check_buckets()
        if bridge is not self._checked:
            self._addresses, self._checked = {p: _address(p) for p in members}, bridge
            self._hook()
        return bridge

    def _hook(self) -> None:
        """Hook the new parameters. Torch takes no hook on a frozen one, so `finish` sees to it."""
        for p in self._addresses:
            if p.requires_grad and p not in self._hooks:
                register: Any = p.register_post_accumulate_grad_hook
                self._hooks[p] = register(partial(_on_gradient, weakref.ref(self)))
                _hooked[id(p)] = self

    def take(self, parameter: torch.Tensor) -> None:
        """Put a parameter whose gradient is complete in the bucket."""
        with self._lock:
            # A reentrant checkpoint runs a pass of its own, inside the user's.
            if (current := torch._C._current_graph_task_id()) not in self._passes:
                self._optimizer._refuse_step()
                self._bridge()
                torch.autograd.Variable._execution_engine.queue_callback(self._end_pass)
                self._passes.add(current)
            if parameter in self._addresses:
                self._add(parameter)

    def _add(self, parameter: torch.Tensor) -> None:
        if (gradient := parameter.grad) is None:
            return
        if parameter in self._updated:
            key = self._bridge().part_for(parameter)[1].key
            raise buckets.second_gradient_error(repr(key), _REENTRANT)
        values = gradient._values() if gradient.is_sparse else gradient
        if self._bucket.add(parameter, values.numel() * values.element_size()):
            self._empty()

    def _empty(self) -> None:
        """Update the parameters in the bucket, and free their gradients."""
        if parameters := [p for p in self._bucket.take() if p.grad is not None]:
            for part, links in self._links(parameters).items():
                theirs = [link.theirs for link in links]
                found = gradients.read(links, [parameter.grad for parameter in theirs])
                torch._C._increment_version(theirs)  # so autograd sees the change
                part.step_bucket(links, found)
                for link in links:
                    self._updated.add(link.theirs)
                    link.theirs.grad = None

    def _end_pass(self) -> None:
        with self._lock:
            self._empty()
            if self._checked is not None:
                self._checked.watch_admitted(self._optimizer.state)

    def _links(self, parameters: list[torch.Tensor]) -> dict[Part, list[Link]]:
        """Return the parameters' links for each device, with their state taken in."""
        bridge, state = self._checked, self._optimizer.state
        moved = any(_address(p) != self._addresses.get(p) for p in parameters)  # by another's hook
        if bridge is None or moved or (found := bridge.admitted(parameters, state)) is None:
            found = self._bridge(anew=True).admitted(parameters, state)
        assert found is not None
        return found

    def finish(self) -> None:
        """End a step: update by the gradients that no hook has seen, such as those set by hand."""
        with self._lock:
            optimizer = self._optimizer
            try:
                if self._updated:
                    for seen, group in zip(optimizer._seen, optimizer.param_groups, strict=False):
                        for name in seen.changed(group):
                            buckets.warn_of_late_change(name)
                self._bridge()
                self._hook()
                for group in optimizer.param_groups:
                    for parameter in group["params"]:
                        self._add(parameter)
                self._end_pass()
            finally:
                self._bucket.take()
                self._updated, self._passes = set(), set()
