"""Custody: which engine an optimizer has, and who steps it.

An optimizer steps its own engine, until ranks, a store or a module's replicas take it over. They
wrap an engine of their own, and the optimizer keeps it only to save, load and explain it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from dualopt.eager.tensor import Revision, Tensor
from dualopt.kernels.calls import Call
from dualopt.kernels.device import Device
from dualopt.kernels.launch import Array
from dualopt.optimizer.step.buckets import refusal
from dualopt.optimizer.step.engine import Engine, is_frozen
from dualopt.optimizer.step.gate import Scaling
from dualopt.optimizer.step.gradients import SparseRows
from dualopt.optimizer.step.sparse import refuse_lazy


class Wrapper(Protocol):
    """What does an optimizer's own `step()` around an engine, such as across ranks."""

    def admit(self) -> None:
        """Take in the parameters that the optimizer has got since the last call."""

    def step(self, parameters: Sequence[Tensor], gradients: list[Array], scaling: Scaling) -> None:
        """Do a step, even one with no gradients."""


@dataclass(frozen=True, eq=False)
class Claim:
    """Who has taken over an optimizer.

    Attributes:
        holder: Its name, for errors.
        call: The call with which the user now steps.
        wrapper: What the optimizer's `step()` goes to. Without one, that is an error.
    """

    holder: str
    call: str
    wrapper: Wrapper | None = None


def _holder(claim: Claim | None) -> str:
    return "a Module" if claim is None else claim.holder


def _claim_error(claim: Claim | None) -> RuntimeError:
    return refusal(_holder(claim), "Data-parallel training sums all gradients before it updates.")


class Custody:
    """An optimizer's engine, and the claim on it. Recorded updates follow a change of either."""

    in_buckets = False
    """Whether `step_in_backward` is on."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.claim: Claim | None = None

    def hand_over(self, engine: Engine, claim: Claim | None) -> None:
        """Replace the engine with one that has its state, and say who steps that."""
        if self.in_buckets:
            raise _claim_error(claim)
        refuse_lazy(engine.groups, _holder(claim))
        self.engine, self.claim = engine, claim
        Revision.number += 1  # a recorded update may now write other tensors

    def engine_under(self, claim: Claim | None) -> Engine:
        """Return the engine to the holder of a claim, unless another has taken it since."""
        if self.in_buckets:
            raise _claim_error(claim)
        if self.claim is claim:
            return self.engine
        later = "a Module on one device" if self.claim is None else self.claim.holder
        raise RuntimeError(
            f"this optimizer was later passed to {later}, which now runs its updates. An optimizer "
            "cannot be shared: build a separate one for each."
        )

    def split_steps(self, *, into_buckets: bool) -> None:
        """Turn `step_in_backward` on, if nothing needs all gradients first, or off."""
        if into_buckets:
            self._unclaimed().check_buckets()
        self.in_buckets = into_buckets

    def _unclaimed(self) -> Engine:
        if self.claim is not None:
            raise _claim_error(self.claim)
        return self.engine

    def refuse_elsewhere(self, call: str) -> None:
        """Raise if the weights that are trained are not just the optimizer's own parameters."""
        if self.claim is not None and self.claim.wrapper is None:
            raise RuntimeError(
                f"{call} cannot reach the weights of {self.claim.holder}. Load this optimizer's "
                "state_dict() and the weights into a model and an optimizer of their own."
            )

    def written(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the parameters that a step with gradients for these may change."""
        groups = self.engine.groups
        if self.claim is not None or self.engine.definition.accumulate_steps > 1:
            return groups.parameters  # another rank or call may have had a gradient for any
        return [parameter for parameter in parameters if parameter in groups.members]

    def _moving(
        self, parameters: Sequence[Tensor], gradients: list[Array], rows: SparseRows
    ) -> tuple[Sequence[Tensor], list[Array], SparseRows]:
        """Return the parameters that are the optimizer's and not frozen, and their gradients."""
        members = self.engine.groups.members
        kept = [at for at, p in enumerate(parameters) if p in members and not p.stop_gradient]
        if len(kept) == len(parameters):
            return parameters, gradients, rows
        moving = [parameters[at] for at in kept]
        return moving, [gradients[at] for at in kept], {p: rows[p] for p in moving if p in rows}

    def prepare(
        self,
        device: Device,
        parameters: Sequence[Tensor],
        gradients: list[Array],
        scaling: Scaling,
        rows: SparseRows,
    ) -> Call | None:
        """Do the host's part of `step` ahead of time, and return the launches, if that can be."""
        engine = self.engine
        if parameters is not engine.groups.parameters or any(map(is_frozen, parameters)):
            parameters, gradients, rows = self._moving(parameters, gradients, rows)
        if self.claim is not None or not parameters:
            return None
        return engine.prepare_ahead(device, parameters, gradients, scaling, rows)

    def step(
        self,
        device: Device,
        parameters: Sequence[Tensor],
        gradients: list[Array],
        scaling: Scaling,
        rows: SparseRows,
    ) -> None:
        """Update those of the parameters that are the optimizer's and not frozen."""
        claim = self.claim
        if parameters is not self.engine.groups.parameters or any(map(is_frozen, parameters)):
            parameters, gradients, rows = self._moving(parameters, gradients, rows)
        if claim is None:
            if parameters:
                self.engine.step(device, parameters, gradients, scaling, rows)
        elif claim.wrapper is not None:
            if rows:
                refuse_lazy(self.engine.groups, claim.holder)
                pairs = zip(parameters, gradients, strict=True)
                gradients = [
                    rows[p].dense(device, p._data.shape) if p in rows else g for p, g in pairs
                ]
            claim.wrapper.step(parameters, gradients, scaling)
        else:
            raise RuntimeError(
                f"this optimizer updates {claim.holder}, so step it with {claim.call}. To use it "
                "separately, load its state_dict() into a new optimizer."
            )

    def prepare_bucket(
        self, device: Device, parameters: Sequence[Tensor], gradients: list[Array], rows: SparseRows
    ) -> Call | None:
        """Do as `prepare`, for `step_bucket`."""
        parameters, gradients, rows = self._moving(parameters, gradients, rows)
        engine = self._unclaimed()
        return engine.prepare_bucket(device, parameters, gradients, rows) if parameters else None

    def step_bucket(
        self, device: Device, parameters: Sequence[Tensor], gradients: list[Array], rows: SparseRows
    ) -> None:
        """Do as `step`, for a part of a step."""
        self._unclaimed().step_bucket(device, *self._moving(parameters, gradients, rows))

    def __reduce__(self) -> tuple[Any, ...]:
        if self.claim is not None:
            raise TypeError(
                "this optimizer cannot be copied or pickled while it is used by "
                f"{self.claim.holder}. Build another, and load this one's state_dict() into it."
            )
        return object.__new__, (Custody,), vars(self) | {"in_buckets": False}
